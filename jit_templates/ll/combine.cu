// Low-latency combine. Each rank pushes its rows into records at their homes and signals; a home then sums them in the
// order of its columns. Nothing is summed before it gets home. A home with a small batch gets its records with tags.
#include "jit_templates/ll/jobs.cuh"
#include "jit_templates/ll/move.cuh"
#include "jit_templates/ll/outbox.cuh"
#include "jit_templates/rows/quantized.cuh"

namespace laneway::ll {
namespace {

// The rows that a reducer has in flight.
constexpr int kTerms = 8;

uint32_t recordNumber(const CombineCall& call, int sender, int token, int column) {
  return token * call.recordsPerToken + (call.recordPerColumn ? column : sender % call.recordsPerToken);
}
char* recordOn(const CombineCall& call, int home, int sender, int token, int column) {
  return regionOn(call, home, 0) + sender * call.senderBytes +
         uint64_t{recordNumber(call, sender, token, column)} * call.recordBytes;
}
char* taggedRecordOn(const CombineCall& call, int home, int sender, int token, int column) {
  return tagBankOn(call, home) + recordNumber(call, sender, token, column) * call.taggedRecordBytes;
}

bool staysInPlace(const CombineCall& call, int rank) {
  return call.readsOwnRows && rank == call.peers.rank && !isTagged(call.tokens);
}

// Opens a number of the row map that must be -1 or below `end`. Any other spoils the call, and counts as -1.
int32_t opened(const CombineCall& call, int32_t word, int32_t end) {
  const int32_t number = sealed(call.map, exchange().salt, word);
  if (isSound(number, end)) return number;
  spoil();
  return -1;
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
    const bool inInput = row >= call.input.data && row < call.input.denseRow(call.inputRows);
    if (!inInput && offset < span.bytes) hw::discardLine(row + span.offset + offset);
  });
}

// The two kinds of records. Each makes a span of a row's record, lists a record, and sums the listed ones.

template <class Summed>
struct PlainRecords {
  using Element = Summed;
  static constexpr bool kWhole = false;
  static void make(const CombineCall& call, int32_t row, Span span, char* record, hw::Use use) {
    moveOut(call.input, row, span, 1, [&](int /*copy*/) { return record + span.offset; }, use);
  }
  static Addend addendOf(const CombineCall& /*call*/, const char* record, float weight) { return {record, weight}; }
  template <class Store>
  static void sum(const CombineCall& call, const Addend* list, int count, Span span, Store store) {
    reduce<Element, kTerms>(span, store, PlainTerms<Element>{list, count});
    discardRecords(call, list, count, span);
  }
};

// One warp makes a whole record, since a row's scale needs all of it. Listing one reads that scale.
struct QuantizedRecords {
  using Element = Bf16;
  static constexpr bool kWhole = true;
  static void make(const CombineCall& call, int32_t row, Span span, char* record, hw::Use /*use*/) {
    const auto load = [&](uint32_t offset) {
      return hw::loadVector(call.input.denseRow(row) + offset, hw::Use::kAgain);
    };
    withQuantizer</*kCombining=*/true>(call.format, [&]<class Chosen>(Chosen) {
      float rowScale = call.rowScales != nullptr ? call.rowScales[row] : 1;
      if constexpr (Chosen::format().hasRowScale) {
        if (call.rowScales == nullptr || !isFinite(rowScale))
          rowScale = Chosen::rowScaleFor(Chosen::largestFinite(call.rowBytes / 2, load));
      }
      Chosen::template encodeRecord<4>(call.rowBytes, span, rowScale, load,
                                       storingAt(1, [&](int /*copy*/) { return record; }));
    });
  }
  static Addend addendOf(const CombineCall& call, const char* record, float weight) {
    Addend addend{};
    withQuantizer</*kCombining=*/true>(
        call.format, [&]<class Chosen>(Chosen) { addend = Chosen::addendOf(record, call.rowBytes, weight); });
    return addend;
  }
  template <class Store>
  static void sum(const CombineCall& call, const Addend* list, int count, Span span, Store store) {
    withQuantizer</*kCombining=*/true>(call.format, [&]<class Chosen>(Chosen) {
      reduce<Bf16, kTerms / 2>(span, store, typename Chosen::Terms{list, count, call.rowBytes});
    });
  }
};

struct Return {
  int32_t row;
  int32_t column;
};

// A row's number goes with its first bytes.
bool carriesNumber(const CombineCall& call, Span span) {
  return call.returnsNumbers && span.offset == 0 && span.bytes != 0;
}

void postTile(const CombineCall& call, int home, int token, Span span, const Return* returns, int count) {
  if (leadsWarp()) bookStores(call, home, count * (span.bytes + span.bytes / 4));
  paceTagged();
  LANEWAY_ROLLED
  for (int index = 0; index < count; ++index) {
    const auto [row, column] = returns[index];
    char* record = taggedRecordOn(call, home, call.peers.rank, token, column);
    postSpan(call.input, row, span, record);
    if (carriesNumber(call, span) && leadsWarp())
      postNumber(record, call.numberOffset / kVectorBytes, hw::bitCast<uint32_t>(call.rowNumbers[row]));
  }
}

template <class Records, bool kTagged>
void sendTile(const CombineCall& call, int home, int token, Span span) {
  if (staysInPlace(call, home) || !isActive(home) || call.inputRows == 0) return;
  auto* returns = warpList<Return>(call.map.topk);
  const int count = warpCollect(returns, call.map.topk, [&](int column, Return& found) {
    found = {opened(call, rowsOf(call.map, home, token)[column], call.inputRows), column};
    return found.row >= 0;
  });
  if (count == 0) return;
  if constexpr (kTagged) return postTile(call, home, token, span, returns, count);
  const uint32_t bytes = Records::kWhole ? combinedBytes(call.format, call.rowBytes) : span.bytes;
  if (leadsWarp()) bookStores(call, home, count * bytes);
  LANEWAY_ROLLED
  for (int index = 0; index < count; ++index) {
    const int32_t row = returns[index].row;
    const hw::Use use = isNear(call, home) ? hw::Use::kKept : hw::Use::kAgain;
    const auto make = [&](char* record) {
      Records::make(call, row, span, record, use);
      if (carriesNumber(call, span) && leadsWarp())
        hw::storePeer(reinterpret_cast<float*>(record + call.numberOffset), call.rowNumbers[row]);
    };
    char* record = recordOn(call, home, call.peers.rank, token, returns[index].column);
    if (isNear(call, home)) {
      make(record);
    } else if constexpr (kAcrossTeams) {
      sendThroughOutbox(call, home, record - exchange().inboxes[home],
                        call.returnsNumbers ? call.numberOffset + sizeof(float) : bytes, make);
    }
  }
}

template <class Records, bool kTagged>
void sendTiles(const CombineCall& call, const Longest& longest) {
  forEachTile<kTagged>(call.peers.rank, longest, call.allTiles, /*mayShare=*/!Records::kWhole,
                       [&](int home, const Share& share, int token, uint32_t tile) {
                         sendTile<Records, kTagged>(call, home, token,
                                                    share.partOf(tile, call.tileBytes, call.rowBytes));
                       });
}

// Who sends the row for a column of one of this rank's tokens, if anyone does, and as the row of which column.
struct Source {
  int maker;
  int column;
};

// With masks, a flag tells a home how many of its tokens the sender knows of. Unless that is all, the sender had masked
// it at the dispatch and has no rows for it.
Source sourceOf(const CombineCall& call, int token, int column) {
  const int32_t* makers = call.map.makers + token * call.map.topk;
  Source source{opened(call, makers[column], spec::kRanks + column), column};
  if (source.maker >= spec::kRanks) {
    source.column = source.maker - spec::kRanks;
    source.maker = opened(call, makers[source.column], spec::kRanks);
  }
  if (spec::kMasks && source.maker >= 0 && exchange().batches[source.maker] != call.tokens) source.maker = -1;
  return source;
}

// Collective over the warp. Lists the terms for which `describe(source, weight, term)` holds. Without weights, a row
// that several columns share counts once.
template <class Term, class Describe>
int listSources(const CombineCall& call, int token, Term* terms, Describe describe) {
  return warpCollect(terms, call.map.topk, [&](int column, Term& term) {
    const bool weighted = call.weights.data != nullptr;
    const float weight = weighted ? weightAt(call.weights, token * call.map.topk + column) : 1;
    const Source source = sourceOf(call, token, column);
    return source.maker >= 0 && (weighted || source.column == column) && describe(source, weight, term);
  });
}

template <class Records>
int listTerms(const CombineCall& call, int token, Addend* terms) {
  const int self = call.peers.rank;
  return listSources(call, token, terms, [&](Source source, float weight, Addend& term) {
    if (staysInPlace(call, source.maker)) {
      const int32_t ownRow = opened(call, rowsOf(call.map, self, token)[source.column], call.inputRows);
      term = {call.input.denseRow(greater(ownRow, 0)), weight};
      return ownRow >= 0;
    }
    term = Records::addendOf(call, recordOn(call, self, source.maker, token, source.column), weight);
    return true;
  });
}

// Collective over the warp. Gives each of a token's columns the number of its row, or 0.
LANEWAY_APART void returnNumbers(const CombineCall& call, int token) {
  const int self = call.peers.rank;
  warpFor(call.map.topk, [&](int column) {
    const auto [maker, first] = sourceOf(call, token, column);
    uint32_t bits = 0;
    if (maker >= 0 && isTagged(call.tokens)) {
      bits =
          takeNumber(call, maker, taggedRecordOn(call, self, maker, token, first), call.numberOffset / kVectorBytes, 0);
    } else if (maker >= 0) {
      bits = hw::loadPeer(
          reinterpret_cast<const uint32_t*>(recordOn(call, self, maker, token, first) + call.numberOffset));
    }
    call.columnNumbers[token * call.map.topk + column] = hw::bitCast<float>(bits);
  });
}

// This lane's part of the output, cut into what a warp sums in one pass.
template <uint32_t kSliceBytes>
class Slices {
 public:
  Slices(const CombineCall& call, bool mayShare)
      : call_(call),
        share_(shareOf(call.tokens, mayShare)),
        perTile_(divideUp(share_.shareBytes(call.tileBytes), kSliceBytes)),
        perToken_(perTile_ * call.tiles) {}

  int count() const { return share_.tokens * static_cast<int>(perToken_); }
  // The last records to come are the likeliest to be in L2 still, so they go first.
  int token(uint32_t slice) const { return share_.first + share_.tokens - 1 - static_cast<int>(slice / perToken_); }
  Span span(uint32_t slice) const {
    const Span share = share_.partOf(slice % perToken_ / perTile_, call_.tileBytes, call_.rowBytes);
    const uint32_t skipped = lesser(slice % perTile_ * kSliceBytes, share.bytes);
    return {share.offset + skipped, lesser(kSliceBytes, share.bytes - skipped)};
  }

 private:
  const CombineCall& call_;
  Share share_;
  uint32_t perTile_;
  uint32_t perToken_;
};

// Collective over the lane.
template <class Records>
void receive(const CombineCall& call) {
  // A warp lists its first terms while the flags are on their way, unless the list depends on what comes.
  bool awaited = spec::kMasks || Records::kWhole;
  if (awaited && !awaitFlags(call)) return;
  const Slices<kPassBytes> slices(call, !Records::kWhole);
  Addend* terms = warpList<Addend>(call.map.topk);
  LANEWAY_ROLLED
  for (int slice = Lane::warp(); slice < slices.count() || !awaited; slice = nextJob(Queue::kOwnTokens)) {
    const bool real = slice < slices.count();
    const int token = slices.token(slice);
    const Span span = slices.span(slice);
    const int count = real ? listTerms<Records>(call, token, terms) : 0;
    if (!awaited && !awaitFlags(call)) return;
    awaited = true;
    if (!real) continue;
    Records::sum(call, terms, count, span,
                 [&](uint32_t offset, const hw::Vector& sum) { storeResult(call, token, offset, sum); });
    if (carriesNumber(call, span)) returnNumbers(call, token);
  }
}

struct TaggedTerm {
  const char* record;
  float weight;
  int maker;
};

// For each thread on its own. It has the order and the rounding of `reduce`.
template <class Element>
hw::Vector sumTagged(const CombineCall& call, const TaggedTerm* terms, int count, uint32_t offset) {
  const uint32_t wanted = tag();
  VectorSum<Element> sum;
  LANEWAY_ROLLED
  for (int first = 0; first < count; first += kTerms) {
    Sighting found[kTerms];
    // A term beyond the last repeats that, which costs less than a branch around each load.
    const auto termAt = [&](int term) -> const TaggedTerm& { return terms[lesser(first + term, count - 1)]; };
    int missing = 0;
    const auto look = [&] {
      LANEWAY_UNROLL
      for (int term = 0; term < kTerms; ++term) found[term] = Sighting(Place::ofByte(termAt(term).record, offset));
      missing = -1;
      LANEWAY_UNROLL
      for (int term = 0; term < kTerms; ++term) missing = found[term].has(wanted) ? missing : term;
      return missing < 0;
    };
    const auto wait = [&] {
      return awaitVector(call, Place::ofByte(termAt(missing).record, offset), termAt(missing).maker);
    };
    if (!awaitTags(look, wait)) return {};
    LANEWAY_UNROLL
    for (int term = 0; term < kTerms; ++term) {
      if (first + term < count) sum.add(terms[first + term].weight, found[term].vector());
    }
  }
  return sum.rounded();
}

// Collective over the lane.
template <class Element>
void receiveTagged(const CombineCall& call) {
  checkFlags(call);
  const Slices<kThreadsPerWarp * kVectorBytes> slices(call, /*mayShare=*/true);
  auto* terms = warpList<TaggedTerm>(call.map.topk);
  hw::syncWarp();
  forEachJob(Queue::kOwnTokens, slices.count(), [&](int slice) {
    const int token = slices.token(slice);
    const Span span = slices.span(slice);
    const int count = listSources(call, token, terms, [&](Source source, float weight, TaggedTerm& term) {
      term = {taggedRecordOn(call, call.peers.rank, source.maker, token, source.column), weight, source.maker};
      return true;
    });
    warpFor(static_cast<int>(divideUp(span.bytes, kVectorBytes)), [&](uint32_t vector) {
      const uint32_t offset = span.offset + vector * kVectorBytes;
      storeResult(call, token, offset, sumTagged<Element>(call, terms, count, offset));
    });
    if (carriesNumber(call, span)) returnNumbers(call, token);
  });
}

// Most homes have as many tokens as this one, so this is probably the part of the map that the first jobs read.
void prefetchRows(const CombineCall& call) {
  if (Lane::warp() != 1) return;
  const Share share = shareOf(call.tokens);
  if (share.tokens == 0) return;
  warpFor(spec::kRanks, [&](int home) { hw::prefetchLine(rowsOf(call.map, home, share.first)); });
  hw::prefetchLine(call.map.makers + share.first * call.map.topk);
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

// Collective over the lane.
template <class Records>
void send(const CombineCall& call) {
  const Longest longest;
  const auto batchFor = [](int home) { return exchange().batches[home]; };
  const bool allTagged = kMayTag && longest.other < 0;
  if (allTagged && Lane::warp() == kWarps - 1) announce(call, batchFor);
  if constexpr (!Records::kWhole) sendTiles<Records, true>(call, longest);
  if (allTagged) return;
  sendTiles<Records, false>(call, longest);
  postFlags(call, batchFor, [] {});
}

template <class Records>
void combine(const CombineCall& call) {
  // All ranks must return the rows of the same dispatch.
  const RowMapHeader header = *call.map.header;
  clearExchange();
  prefetchRows(call);
  openExchange(call, header.dispatch);
  const bool begins = openRowMap(call, header);
  if (begins && call.sends) send<Records>(call);
  if (begins && call.receives)
    !Records::kWhole&& isTagged(call.tokens) ? receiveTagged<typename Records::Element>(call) : receive<Records>(call);
  // Nobody is to use a failed call unawares.
  closeExchange(call, /*writer=*/false, [&] {
    fillWithNan(call.output, int64_t{call.tokens} * call.rowBytes);
    fillWithNan(call.columnNumbers, int64_t{call.tokens} * call.map.topk * int64_t{sizeof(float)});
  });
}

}  // namespace

LANEWAY_KERNEL(combine_bf16, kWarps, CombineCall) { combine<PlainRecords<Bf16>>(call); }
LANEWAY_KERNEL(combine_fp16, kWarps, CombineCall) { combine<PlainRecords<Fp16>>(call); }
LANEWAY_KERNEL(combine_fp32, kWarps, CombineCall) { combine<PlainRecords<Fp32>>(call); }
LANEWAY_KERNEL(combine_quantized, kWarps, CombineCall) { combine<QuantizedRecords>(call); }

}  // namespace laneway::ll
