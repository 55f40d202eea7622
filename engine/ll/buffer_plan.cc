#include "engine/ll/buffer_plan.h"

#include <algorithm>
#include <cmath>

#include "engine/core/digest.h"
#include "engine/core/offsets.h"
#include "runtime/error.h"

namespace laneway::ll {
namespace {

int countWordsOf(const GroupConfig& config, const HandleShape& shape) {
  return countWords(shape.expertMajor ? config.localExperts() : 1, shape.packed, config.tables);
}

// Room for the batches that gain by tags, of the longest rows at the usual top-k, up to a limit for large teams.
uint32_t tagBankBytesFor(const GroupConfig& config) {
  constexpr int kMostTokens = 16;
  constexpr int kUsualTopk = 8;
  constexpr uint64_t kLargestBank = 5 << 19;
  if (config.masks || config.acrossTeams()) return 0;
  const uint64_t tokens = std::min(config.maxTokens, kMostTokens);
  const uint32_t topk = config.topkGiven ? config.maxTopk : kUsualTopk;
  const uint64_t batchBytes = tokens * (taggedBytes(divideUp(config.maxRowBytes, kVectorBytes)) + kTagBlockBytes);
  const uint64_t homeBytes = taggedBytes(config.localExperts() + 2) + taggedBytes(tokens * topk) + batchBytes;
  return roundDown(std::min(std::max(config.ranks * homeBytes, topk * batchBytes), kLargestBank), kTagBlockBytes);
}

// Tags add a quarter to a token's bytes, and save the round trip of a fence. `fitting` tokens have room, and the SMs
// keep up with `most`.
int taggedTokensFor(const GroupConfig& config, int64_t fitting, double bytesPerToken, int most = kMaxLowLatencyTokens) {
  const LinkModel& link = config.link;
  const double gaining = link.sharedGpu ? kMaxLowLatencyTokens : link.bytesIn(link.roundTripUs) / (bytesPerToken / 4);
  const double wanted = config.taggedTokens ? *config.taggedTokens : std::min<double>(gaining, most);
  const int64_t tokens = std::min(fitting, static_cast<int64_t>(wanted));
  return tokens < 1 ? -1 : static_cast<int>(tokens);
}

// The ranks that a token visits, if the routing is even.
double visitsOf(const GroupConfig& config, int topk) {
  return config.expertRanks() * (1 - std::pow(1 - 1.0 / config.expertRanks(), topk));
}

Cut cut(uint32_t rowBytes, uint32_t largest, uint32_t recordOffset = 0) {
  const uint32_t tiles = divideUp(rowBytes, largest);
  return {rowBytes, tiles, tiles == 0 ? 0 : roundUp(divideUp(rowBytes, tiles), kThreadsPerWarp * kVectorBytes),
          recordOffset};
}

RegionLayout planRegion(const GroupConfig& config, const HandleShape& shape, uint32_t recordBytes) {
  Offsets offsets;
  offsets.take<int32_t>(std::max<uint64_t>(config.sms.dispatch, config.teamSize) * countWordsOf(config, shape));
  return {.picks = offsets.take<uint64_t>(static_cast<uint64_t>(std::max(config.maxTokens, config.sms.dispatch)) *
                                          shape.topk),
          .records = offsets.end(),
          .recordBytes = recordBytes};
}

// Without masks the senders share the records of a combine, since each has one writer. With masks that writer may wake
// up late, so it gets records of its own.
int recordsPerToken(const GroupConfig& config, bool expertMajor, int topk) {
  if (expertMajor) return topk;
  return config.masks ? 1 : std::min(topk, config.ranks);
}

// Scales start at a vector, so a row with them may be that much longer.
uint64_t batchBytesFor(const GroupConfig& config) {
  return uint64_t{roundUp(config.maxRowBytes + kVectorBytes, kLineBytes)} * config.maxTokens;
}

size_t dispatchSharedBytes(const GroupConfig& config, const HandleShape& shape) {
  const int keys = config.ranks * (shape.expertMajor ? config.localExperts() : 1);
  return sharedStateBytes(config.ranks) + listsBytes(shape.topk) +
         sizeof(int32_t) * (2 * keys + config.ranks + 1 + (config.tables ? replicaWords(config.placement()) : 0));
}

// Returns their bytes.
uint64_t placeArrays(RowMap& map, char* memory, const GroupConfig& config, int topk) {
  const uint64_t columns = static_cast<uint64_t>(config.maxTokens) * topk;
  Offsets offsets;
  offsets.place(map.header, memory, 1);
  offsets.place(map.batches, memory, config.ranks);
  offsets.place(map.rows, memory, config.ranks * columns);
  offsets.place(map.makers, memory, columns);
  return offsets.end();
}

}  // namespace

ControlPlan planControl(const GroupConfig& config) {
  const size_t sharedBytes = dispatchSharedBytes(config, {.expertMajor = true, .topk = config.maxTopk, .alignment = 1});
  requireUsage(sharedBytes <= static_cast<size_t>(config.device.sharedBytes),
               "{} {} at top-{} need {} bytes of shared memory, but the limit on this GPU is {}.",
               config.tables ? config.slots() : config.experts, config.tables ? "slots with a table" : "experts",
               config.maxTopk, sharedBytes, config.device.sharedBytes);
  const int lanes = std::max(config.sms.dispatch, config.sms.combine);
  Offsets offsets;
  offsets.take<char>(WindowHead{config.ranks}.bytes());
  return {.layout = {.clocks = offsets.take<Clock>(lanes),
                     .earlierCalls = offsets.take<uint32_t>(lanes),
                     .flags = offsets.take<uint64_t>(kCallBanks * config.ranks * lanes),
                     .pulses = offsets.take<uint64_t>(config.ranks),
                     .verdicts = offsets.take<uint64_t>(config.ranks),
                     .cleaning = offsets.take<uint64_t>(config.ranks),
                     .eras = offsets.take<uint64_t>(config.ranks),
                     .batches = {.sent = offsets.take<uint32_t>(kCallBanks * config.ranks),
                                 .totals = offsets.take<uint64_t>(kCallBanks * config.ranks),
                                 .flags = offsets.take<uint64_t>(kCallBanks * config.ranks)},
                     .tags = offsets.take<char>(kTagBanks * tagBankBytesFor(config)),
                     .tagBankBytes = tagBankBytesFor(config),
                     .lanes = lanes},
          .bytes = offsets.end()};
}

uint64_t regionBytesFor(const GroupConfig& config, const HandleShape& shape) {
  const uint64_t batchBytes = batchBytesFor(config);
  const uint64_t dispatch = planRegion(config, shape, 0).records + batchBytes;
  const uint64_t numbersBytes = shape.packed ? uint64_t{kLineBytes} * config.maxTokens : 0;
  const uint64_t combine = (batchBytes + numbersBytes) * recordsPerToken(config, shape.expertMajor, shape.topk);
  return roundUp(std::max(dispatch, config.masks ? combine : divideUp<uint64_t>(combine, config.ranks)), kLineBytes);
}

uint64_t newRegionBytesFor(const GroupConfig& config, const HandleShape& shape) {
  return regionBytesFor(config, {shape.expertMajor, config.topkGiven ? config.maxTopk : shape.topk, 1, shape.packed});
}

// A dispatch makes its counts there, and a combine its rows; see outbox.cuh.
uint64_t outboxBytesFor(const GroupConfig& config, uint64_t regionBytes) {
  constexpr uint64_t kBatches = 12;  // half as much again as an even routing sends at top-8
  if (!config.acrossTeams()) return 0;
  const int keys = config.attentionRanks == 0 ? config.localExperts() : 1;
  const uint64_t counts =
      roundUp(sizeof(int32_t) * config.ranks * countWords(keys, /*packed=*/true, config.tables), kLineBytes);
  return counts + (config.masks ? (config.ranks - config.teamSize) * regionBytes : kBatches * batchBytesFor(config));
}

uint64_t inboxBytesFor(const GroupConfig& config, uint64_t regionBytes, uint32_t banks) {
  return banks * (config.ranks * regionBytes + outboxBytesFor(config, regionBytes));
}

uint64_t regionBytesIn(const GroupConfig& config, uint64_t inboxBytes, uint32_t banks) {
  const uint64_t fixed = inboxBytesFor(config, 0, banks);
  return roundDown((std::max(inboxBytes, fixed) - fixed) / (inboxBytesFor(config, 1, banks) - fixed), kLineBytes);
}

DispatchPlan planDispatch(const GroupConfig& config, const HandleShape& shape, RowSizes rows) {
  const uint32_t scalesOffset = roundUp(rows.bytes, kVectorBytes);
  const uint32_t valueBytes = taggedBytes(divideUp(rows.bytes, kVectorBytes));
  TaggedRegion tagged{.bytes = roundDown(tagBankBytesFor(config) / config.ranks, kTagBlockBytes),
                      .picks = taggedBytes(countWordsOf(config, shape)),
                      .records = 0,
                      .recordBytes = valueBytes + taggedBytes(rows.scaleBytes),
                      .scales = valueBytes};
  // The picks end with a block that may be nearly empty. A unit of NVFP4 is half of a vector.
  const int64_t room = int64_t{tagged.bytes} - tagged.picks - (kTagBlockBytes - 1);
  const int64_t fitting =
      rows.format == FormatId::kNvFp4 ? 0 : room / (tagged.recordBytes + shape.topk * kTagBlockBytes / kHeadsInBlock);
  const int tokens =
      taggedTokensFor(config, fitting, visitsOf(config, shape.topk) * (rows.bytes + 12.0 * rows.scaleBytes));
  tagged.records = tagged.picks + taggedBytes(std::max(tokens, 0) * shape.topk);
  // It is a tile's input that a warp must hold.
  return {.tokens = cut(rows.bytes, formatOf(rows.format).valueBytes(kLargestTile / 2)),
          .scales = rows.quantizes() ? Cut{rows.scaleBytes, 0, 0, scalesOffset}
                                     : cut(rows.scaleBytes, kLargestTile, scalesOffset),
          .region = planRegion(config, shape, roundUp(scalesOffset + rows.scaleBytes, kLineBytes)),
          .tagged = tagged,
          .taggedTokens = tokens,
          .sharedBytes = dispatchSharedBytes(config, shape)};
}

CombinePlan planCombine(const GroupConfig& config, const HandleShape& shape, const InboxLayout& inbox,
                        uint32_t rowBytes, FormatId format, bool returnsNumbers) {
  // One warp quantizes a row, and across teams a row is one put.
  const bool whole = format != FormatId::kPlain || config.acrossTeams();
  const int records = recordsPerToken(config, shape.expertMajor, shape.topk);
  // The number has a line of its own, since those of the row are discarded once they are summed.
  const uint32_t linesBytes = roundUp(combinedBytes(format, rowBytes), kLineBytes);
  return {whole ? Cut{rowBytes, 1, rowBytes, 0} : cut(rowBytes, kLargestTile),
          linesBytes + (returnsNumbers ? kLineBytes : 0),
          taggedBytes(linesBytes / kVectorBytes + (returnsNumbers ? 1 : 0)),
          linesBytes,
          config.masks ? inbox.regionBytes : 0,
          records,
          records == shape.topk};
}

int taggedTokensOf(const GroupConfig& config, const HandleShape& shape, const CombinePlan& plan, FormatId format) {
  // A sum of tagged terms has one vector in flight for each, which only few tokens for an SM can afford.
  constexpr int kTokensPerLane = 4;
  if (format != FormatId::kPlain) return -1;
  const auto fitting = tagBankBytesFor(config) / (int64_t{plan.taggedRecordBytes} * plan.recordsPerToken);
  return taggedTokensFor(config, fitting,
                         (shape.expertMajor ? shape.topk : visitsOf(config, shape.topk)) * plan.rowBytes,
                         kTokensPerLane * config.sms.combine);
}

size_t rowMapBytes(const GroupConfig& config, int topk) {
  RowMap map{};
  return placeArrays(map, nullptr, config, topk);
}

RowMap rowMapIn(char* memory, const GroupConfig& config, uint32_t owner, const HandleShape& shape) {
  RowMap map{{},
             {},
             {},
             {},
             digestOf(owner, shape.topk, shape.expertMajor, shape.packed) | 1,
             config.maxTokens,
             shape.topk,
             shape.expertMajor,
             shape.packed};
  placeArrays(map, memory, config, shape.topk);
  return map;
}

}  // namespace laneway::ll
