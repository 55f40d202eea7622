#include "engine/ll/buffer_plan.h"

#include <algorithm>

#include "engine/core/digest.h"
#include "engine/core/offsets.h"
#include "runtime/error.h"

namespace laneway::ll {
namespace {

constexpr uint64_t kBanks = 2;

Cut cut(uint32_t rowBytes, uint32_t largest, uint32_t recordOffset = 0) {
  const uint32_t tiles = divideUp(rowBytes, largest);
  return {rowBytes, tiles, tiles == 0 ? 0 : roundUp(divideUp(rowBytes, tiles), kThreadsPerWarp * kVectorBytes),
          recordOffset};
}

RegionLayout planRegion(const GroupConfig& config, const HandleShape& shape, uint32_t recordBytes) {
  Offsets offsets;
  offsets.take<int32_t>(std::max<uint64_t>(config.sms.dispatch, config.teamSize) *
                        countWords(shape.expertMajor ? config.localExperts() : 1, config.tables));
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
         sizeof(int32_t) * (2 * keys + 1 + (config.tables ? replicaWords(config.placement()) : 0));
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
                     .flags = offsets.take<uint64_t>(kBanks * config.ranks * lanes),
                     .pulses = offsets.take<uint64_t>(config.ranks),
                     .verdicts = offsets.take<uint64_t>(config.ranks),
                     .cleaning = offsets.take<uint64_t>(config.ranks),
                     .eras = offsets.take<uint64_t>(config.ranks),
                     .batches = {.sent = offsets.take<uint32_t>(kBanks * config.ranks),
                                 .totals = offsets.take<uint64_t>(kBanks * config.ranks),
                                 .flags = offsets.take<uint64_t>(kBanks * config.ranks)},
                     .lanes = lanes},
          .bytes = offsets.end()};
}

uint64_t regionBytesFor(const GroupConfig& config, const HandleShape& shape) {
  const uint64_t batchBytes = batchBytesFor(config);
  const uint64_t dispatch = planRegion(config, shape, 0).records + batchBytes;
  const uint64_t combine = batchBytes * recordsPerToken(config, shape.expertMajor, shape.topk);
  return roundUp(std::max(dispatch, config.masks ? combine : divideUp<uint64_t>(combine, config.ranks)), kLineBytes);
}

uint64_t newRegionBytesFor(const GroupConfig& config, const HandleShape& shape) {
  return regionBytesFor(config, {shape.expertMajor, config.topkGiven ? config.maxTopk : shape.topk, 1});
}

// A dispatch makes its counts there, and a combine its rows; see outbox.cuh.
uint64_t outboxBytesFor(const GroupConfig& config, uint64_t regionBytes) {
  constexpr uint64_t kBatches = 12;  // half as much again as an even routing sends at top-8
  if (!config.acrossTeams()) return 0;
  const int keys = config.attentionRanks == 0 ? config.localExperts() : 1;
  const uint64_t counts = roundUp(sizeof(int32_t) * config.ranks * countWords(keys, config.tables), kLineBytes);
  return counts + (config.masks ? (config.ranks - config.teamSize) * regionBytes : kBatches * batchBytesFor(config));
}

uint64_t inboxBytesFor(const GroupConfig& config, uint64_t regionBytes) {
  return kBanks * (config.ranks * regionBytes + outboxBytesFor(config, regionBytes));
}

uint64_t regionBytesIn(const GroupConfig& config, uint64_t inboxBytes) {
  const uint64_t fixed = inboxBytesFor(config, 0);
  return roundDown((std::max(inboxBytes, fixed) - fixed) / (inboxBytesFor(config, 1) - fixed), kLineBytes);
}

DispatchPlan planDispatch(const GroupConfig& config, const HandleShape& shape, RowSizes rows) {
  const uint32_t scalesOffset = roundUp(rows.bytes, kVectorBytes);
  // It is a tile's input that a warp must hold.
  return {.tokens = cut(rows.bytes, formatOf(rows.format).valueBytes(kLargestTile / 2)),
          .scales = rows.quantizes() ? Cut{rows.scaleBytes, 0, 0, scalesOffset}
                                     : cut(rows.scaleBytes, kLargestTile, scalesOffset),
          .region = planRegion(config, shape, roundUp(scalesOffset + rows.scaleBytes, kLineBytes)),
          .sharedBytes = dispatchSharedBytes(config, shape)};
}

CombinePlan planCombine(const GroupConfig& config, const HandleShape& shape, const InboxLayout& inbox,
                        uint32_t rowBytes, FormatId format) {
  // One warp quantizes a row, and across teams a row is one put.
  const bool whole = format != FormatId::kPlain || config.acrossTeams();
  const int records = recordsPerToken(config, shape.expertMajor, shape.topk);
  return {whole ? Cut{rowBytes, 1, rowBytes, 0} : cut(rowBytes, kLargestTile),
          roundUp(combinedBytes(format, rowBytes), kLineBytes), config.masks ? inbox.regionBytes : 0, records,
          records == shape.topk};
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
             digestOf(owner, shape.topk, shape.expertMajor) | 1,
             config.maxTokens,
             shape.topk,
             shape.expertMajor};
  placeArrays(map, memory, config, shape.topk);
  return map;
}

}  // namespace laneway::ll
