// Low-latency combine. Each rank pushes its rows into records at their homes and signals; a home then sums them in the
// order of its columns. Nothing is summed before it gets home.
#include "jit_templates/ll/jobs.cuh"
#include "jit_templates/ll/move.cuh"
#include "jit_templates/ll/outbox.cuh"
#include "jit_templates/rows/nvfp4.cuh"

namespace laneway::ll {
namespace {

// The rows that a reducer has in flight.
constexpr int kTerms = 8;

char* recordOn(const CombineCall& call, int home, int sender, int token, int column) {
  const int place = call.recordPerColumn ? column : sender % call.recordsPerToken;
  return regionOn(call, home, 0) + sender * call.senderBytes +
         (static_cast<uint64_t>(token) * call.recordsPerToken + place) * call.recordBytes;
}

const char* inputRow(const CombineCall& call, int32_t row) {
  return call.input + static_cast<uint64_t>(row) * call.rowBytes;
}
Fp4Record fp4RecordOf(const CombineCall& call) { return {call.rowBytes / 2 / kFp4Block}; }

bool staysInPlace(const CombineCall& call, int rank) { return call.readsOwnRows && rank == call.peers.rank; }

// Opens a number of the row map that must be -1 or below `end`. Any other spoils the call, and counts as -1.
int32_t opened(const CombineCall& call, int32_t word, int32_t end) {
  const int32_t number = sealed(call.map, exchange().salt, word);
  if (isSound(number, end)) return number;
  spoil();
  return -1;
}

struct Return {
  int32_t row;
  int32_t column;
};

template <bool kFp4>
void sendTile(const CombineCall& call, int home, int token, Span span) {
  if (staysInPlace(call, home) || !isActive(home) || call.inputRows == 0) return;
  auto* returns = warpList<Return>(call.map.topk);
  const int count = warpCollect(returns, call.map.topk, [&](int column, Return& found) {
    found = {opened(call, rowsOf(call.map, home, token)[column], call.inputRows), column};
    return found.row >= 0;
  });
  LANEWAY_ROLLED
  for (int index = 0; index < count; ++index) {
    const int32_t row = returns[index].row;
    const auto make = [&](char* record) {
      if constexpr (kFp4) {
        quantizeFp4(inputRow(call, row), fp4RecordOf(call),
                    call.inputScales == nullptr ? nullptr : call.inputScales + row, record);
      } else {
        move(
            inputRow(call, row) + span.offset, hw::Use::kOnce, span.bytes, call.inputAligned, 1,
            [&](int /*copy*/) { return record + span.offset; }, isNear(call, home) ? hw::Use::kKept : hw::Use::kAgain);
      }
    };
    char* record = recordOn(call, home, call.peers.rank, token, returns[index].column);
    if (isNear(call, home)) {
      make(record);
    } else if constexpr (kAcrossTeams) {
      sendThroughOutbox(call, home, record - exchange().inboxes[home], kFp4 ? fp4RecordOf(call).bytes() : call.rowBytes,
                        make);
    }
  }
}

// With masks, a flag tells a home how many of its tokens the sender knows of. Unless that is all, the sender had masked
// it at the dispatch and has no rows for it.
template <bool kFp4>
int listTerms(const CombineCall& call, int token, Addend* terms) {
  const int self = call.peers.rank;
  return warpCollect(terms, call.map.topk, [&](int column, Addend& term) {
    const int index = token * call.map.topk + column;
    const int32_t makerWord = call.map.makers[index];
    const int32_t ownWord = rowsOf(call.map, self, token)[column];
    term.weight = call.weights.data == nullptr ? 1 : weightAt(call.weights, index);
    const int maker = opened(call, makerWord, spec::kRanks);
    if (maker < 0 || (spec::kMasks && exchange().batches[maker] != call.tokens)) return false;
    if (staysInPlace(call, maker)) {
      const int32_t ownRow = opened(call, ownWord, call.inputRows);
      term.row = inputRow(call, greater(ownRow, 0));
      return ownRow >= 0;
    }
    term.row = recordOn(call, self, maker, token, column);
    if constexpr (kFp4) {
      const float inverse = 1 / hw::loadPeer(reinterpret_cast<const float*>(term.row + fp4RecordOf(call).rowScale()));
      term.inverseScale = isFinite(inverse) ? inverse : 1;
    }
    return true;
  });
}

void storeResult(const CombineCall& call, int token, uint32_t offset, const hw::Vector& result) {
  char* at = call.output + static_cast<uint64_t>(token) * call.rowBytes + offset;
  if (call.outputAligned) return hw::storeVector(at, result, hw::Use::kOnce);
  LANEWAY_UNROLL
  for (uint32_t half = 0; half < kVectorBytes / 2; ++half) {
    const auto bits = static_cast<uint16_t>(result.words[half / 2] >> half % 2 * 16);
    if (offset + 2 * half < call.rowBytes) hw::storePeer(reinterpret_cast<uint16_t*>(at) + half, bits);
  }
}

// Collective over the warp, once it has summed a span. Records and spans start at lines, so no other warp needs these.
void discardRecords(const CombineCall& call, const Addend* terms, int count, Span span) {
  constexpr int kLines = kPassBytes / kLineBytes;
  hw::syncWarp();
  warpFor(count * kLines, [&](int index) {
    const char* row = terms[index / kLines].row;
    const uint32_t offset = index % kLines * kLineBytes;
    const bool inInput = row >= call.input && row < inputRow(call, call.inputRows);
    if (!inInput && offset < span.bytes) hw::discardLine(row + span.offset + offset);
  });
}

template <class Format, bool kFp4>
void reduceSlice(const CombineCall& call, const Addend* terms, int count, int token, Span span) {
  const auto load = [&](int term, uint32_t offset) {
    const char* row = terms[term].row;
    if constexpr (!kFp4) return hw::loadVector(row + offset, hw::Use::kOnce);
    const auto* scales = reinterpret_cast<const uint8_t*>(row + fp4RecordOf(call).blockScales());
    return hw::Vector{{hw::loadPeer(reinterpret_cast<const uint32_t*>(row) + offset / kVectorBytes),
                       hw::loadPeer(scales + offset / 2 / kFp4Block), 0, 0}};
  };
  const auto add = [&](VectorSum<Format>& sum, int term, const hw::Vector& loaded) {
    if constexpr (!kFp4) return sum.add(terms[term].weight, loaded);
    const float scale = hw::widenE4m3(static_cast<uint8_t>(loaded.words[1])) * terms[term].inverseScale;
    sum.add(scale * terms[term].weight, [&](int element) { return widenE2m1(loaded.words[0] >> 4 * element); });
  };
  reduce<Format, kFp4 ? kTerms / 2 : kTerms>(
      count, span.offset, span.offset + span.bytes, load, [](int term) { return term; },
      [&](uint32_t offset, const hw::Vector& result) { storeResult(call, token, offset, result); }, add);
  if constexpr (!kFp4) discardRecords(call, terms, count, span);
}

// This lane's part of the output, cut into what a warp sums in one pass.
class Slices {
 public:
  // The sender of an NVFP4 row needs all of it, so lanes cannot share it.
  Slices(const CombineCall& call, bool fp4)
      : call_(call),
        share_(shareOf(call.tokens, !fp4)),
        perTile_(divideUp(share_.shareBytes(call.tileBytes), kPassBytes)),
        perToken_(perTile_ * call.tiles) {}

  int count() const { return share_.tokens * static_cast<int>(perToken_); }
  // The last records to come are the likeliest to be in L2 still, so they go first.
  int token(uint32_t slice) const { return share_.first + share_.tokens - 1 - static_cast<int>(slice / perToken_); }
  Span span(uint32_t slice) const {
    const Span share = share_.partOf(slice % perToken_ / perTile_, call_.tileBytes, call_.rowBytes);
    const uint32_t skipped = lesser(slice % perTile_ * kPassBytes, share.bytes);
    return {share.offset + skipped, lesser(kPassBytes, share.bytes - skipped)};
  }

 private:
  const CombineCall& call_;
  Share share_;
  uint32_t perTile_;
  uint32_t perToken_;
};

// Collective over the lane.
template <class Format, bool kFp4>
void receive(const CombineCall& call) {
  // A warp lists its first terms while the flags are on their way, unless the list depends on what comes.
  bool awaited = spec::kMasks || kFp4;
  if (awaited && !awaitFlags(call)) return;
  const Slices slices(call, kFp4);
  Addend* terms = warpList<Addend>(call.map.topk);
  LANEWAY_ROLLED
  for (int slice = Lane::warp(); slice < slices.count() || !awaited; slice = nextJob(1)) {
    const bool real = slice < slices.count();
    const int token = slices.token(slice);
    const Span span = slices.span(slice);
    const int count = real ? listTerms<kFp4>(call, token, terms) : 0;
    if (!awaited && !awaitFlags(call)) return;
    awaited = true;
    if (real) reduceSlice<Format, kFp4>(call, terms, count, token, span);
  }
}

// Most homes have as many tokens as this one, so this is probably the part of the map that the first jobs read.
void prefetchRows(const CombineCall& call) {
  const Share share = shareOf(call.tokens);
  if (share.tokens != 0)
    Lane::deal(spec::kRanks, [&](int home) { hw::prefetchLine(rowsOf(call.map, home, share.first)); });
}

// Collective over the lane. Opens the row map's batches, and returns false if the call cannot begin.
bool openRowMap(const CombineCall& call, const RowMapHeader& header) {
  const RowMap& map = call.map;
  Lane::deal(spec::kRanks,
             [&](int home) { exchange().batches[home] = sealed(map, header.dispatch, map.batches[home]); });
  Lane::sync();
  bool sound = header.stamp == map.stamp;
  // Only the sending half uses them, and the other overwrites them.
  warpFor(call.sends ? spec::kRanks : 0,
          [&](int home) { sound = sound && isSound(exchange().batches[home], map.maxTokens + 1); });
  sound = warpAll(sound);
  if (sound && header.tokens == call.tokens) return !exchange().failedAtEntry;
  if (leadsWarp()) failCall(call, IncidentKind::kUnprepared, -1, call.tokens, sound ? header.tokens : -1);
  return false;
}

template <class Format, bool kFp4>
void combine(const CombineCall& call) {
  prefetchRows(call);
  // All ranks must return the rows of the same dispatch.
  const RowMapHeader header = *call.map.header;
  openExchange(call, header.dispatch);
  const bool begins = openRowMap(call, header);
  if (begins && call.sends) {
    forEachTile(0, call.peers.rank, static_cast<int>(call.tiles), /*mayShare=*/!kFp4,
                [&](int home, const Share& share, int token, uint32_t tile) {
                  sendTile<kFp4>(call, home, token, share.partOf(tile, call.tileBytes, call.rowBytes));
                });
    postFlags(call, [](int home) { return exchange().batches[home]; }, [] {});
  }
  if (begins && call.receives) receive<Format, kFp4>(call);
  // Nobody is to use a failed call unawares.
  closeExchange(call, /*writer=*/false, [&] { fillWithNan(call.output, int64_t{call.tokens} * call.rowBytes); });
}

}  // namespace

LANEWAY_KERNEL(combine_bf16, kWarps, CombineCall) { combine<Bf16, false>(call); }
LANEWAY_KERNEL(combine_fp16, kWarps, CombineCall) { combine<Fp16, false>(call); }
LANEWAY_KERNEL(combine_fp32, kWarps, CombineCall) { combine<Fp32, false>(call); }
LANEWAY_KERNEL(combine_quantized, kWarps, CombineCall) { combine<Bf16, true>(call); }

}  // namespace laneway::ll
