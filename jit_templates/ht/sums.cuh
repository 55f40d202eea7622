// The reducers of a combine. They sum, for each home on this rank's rail, the terms that this team has left in its
// ring.
//
// The sum for a home in another team is rounded and goes there as one record. This rank's own sums take its team's
// terms first, in the order of ranks, and then such records, in the order of teams. For an invariant sum the record
// holds the team's terms instead; see each_row.cuh.
#pragma once

#include "jit_templates/ht/gateway.cuh"
#include "jit_templates/ht/returns.cuh"
#include "jit_templates/ht/tray.cuh"
#include "jit_templates/rows/quantized.cuh"

namespace laneway::ht {

// The rows that a reducer has in flight: as many as 80 registers a thread hold, before and beside the sums.
constexpr int kFirstTerms = 5;
constexpr int kLaterTerms = 2;

// The gradients of a token's weights cross the network behind its first tile.
inline bool carriesGradients(const CombineCall& call, const Tile& tile) {
  return call.weighing == Weighing::kReturn && tile.index == 0;
}

inline bool relaysTerms(const CombineCall& call) { return kAcrossTeams && hasTermPerColumn(call.map); }

// A team's own tokens are summed this many steps after those of the others, while their sums are on the way.
inline uint32_t lagOf(const CombineCall& call) { return kAcrossTeams ? 2 * chunkSteps(call) : 0; }

// What crosses the network: this team's sums for the homes on this rail.
struct TeamSums {
  static constexpr Side kMakers = kConsumed;
  const CombineCall& call;

  Parcel parcel(int team, uint32_t step) const {
    const Tile tile = tileAt(call.tiling, step);
    const int terms = termsOf(call.map, team, tile.token);
    uint32_t bytes = tile.bytes + (carriesGradients(call, tile) ? call.map.topk * sizeof(float) : 0);
    if (relaysTerms(call)) bytes = columnNumbersBytes(call.map.topk) + terms * call.ring.recordBytes;
    return {recordAt(call.layout.inboxes, call.networkRing, ownTeam(call.peers), step),
            recordAt(call.layout.outboxes, call.networkRing, team, step), terms != 0 ? bytes : 0};
  }
  uint32_t stepsTo(int team) const { return stepsOfTeam(call, team); }
  uint32_t stepsFrom(int /*team*/) const { return stepsOfTeam(call, ownTeam(call.peers)); }
  uint32_t stepsUsed() const {
    return greater(hw::observe(&pipe().heard[kConsumed][ownSeat(call.peers)]), lagOf(call)) - lagOf(call);
  }
};

// One tile of one token of the home on this rail in `team`. Sums are numbered by the pipe's step and then by team.
struct Sum {
  Sum(const CombineCall& call, uint32_t number)
      : team(nthTeam(call.peers, static_cast<int>(number % kTeams))),
        leaves(kAcrossTeams && team != ownTeam(call.peers)),
        begun(leaves || number / kTeams >= lagOf(call)),
        tileStep(number / kTeams - (leaves ? 0 : lagOf(call))) {}

  int team;
  bool leaves;  // for another team
  bool begun;   // the lag has passed
  uint32_t tileStep;
};

// What the row map says of a sum. It is loaded one turn ahead, and registers are short, so it holds nothing else.
struct Sources {
  uint64_t ownArrival;
  uint32_t terms;
  bool exist;
};

inline Sources sourcesOf(const CombineCall& call, const Sum& sum) {
  const int token = tileAt(call.tiling, sum.tileStep).token;
  const int home = railSeat(call.peers, sum.team);
  if (!sum.begun || token >= (sum.leaves ? lesser(call.map.batches[home], call.map.maxTokens) : call.tokens)) return {};
  return {arrivalEntry(call.map, home, token), termsWord(call.map, sum.team, token), true};
}

// With few ranks, this rank's own row is most of what a reducer waits for, since it alone comes from DRAM.
inline void prefetchOwnRow(const CombineCall& call, const Sources& sources, const Tile& tile, uint32_t begin) {
  const auto own = hw::bitCast<Arrival>(sources.ownArrival);
  if (!leadsWarp() || !sources.exist || own.several || !within(own.row, call.rows) || begin >= tile.bytes) return;
  hw::prefetch(tileIn(call.input, call.tiling, own.row, tile) + begin,
               lesser(call.sums.slices.bytes, tile.bytes - begin), hw::Use::kOnce);
}

// One warp's part of one sum: a span of the tile. All calls are collective over the warp.
class Slice {
 public:
  Slice(const CombineCall& call, const Sum& sum, const Sources& sources, const char* records, uint32_t slice)
      : call_(call),
        sum_(sum),
        own_(hw::bitCast<Arrival>(sources.ownArrival)),
        tile_(tileAt(call.tiling, sum.tileStep)),
        records_(records),
        span_(cut(slice, call.sums.slices.bytes, tile_.bytes)),
        terms_(static_cast<int>(lesser(sources.terms, call.ring.recordsPerStep))),
        trips_(call.map, tile_.token),
        tripCount_(sum_.leaves ? 0 : trips_.count()),
        output_(sum_.leaves
                    ? call.peers.localWindow + recordAt(call.layout.outboxes, call.networkRing, sum.team, sum.tileStep)
                    : tileIn(call.output, call.tiling, tile_.token, tile_)) {}

  auto storer() const {
    return [this](uint32_t offset, const hw::Vector& sum) {
      hw::storeVector(output_ + offset, sum, sum_.leaves ? hw::Use::kAgain : hw::Use::kOnce);
    };
  }
  bool needed() const { return !sum_.leaves || terms_ != 0; }

  // Waits for room in the outbox, or for the other teams' sums. Returns false if the group has failed.
  bool awaitNetwork() const {
    bool came = !sum_.leaves || awaitCredit(call_, sum_.team, sum_.tileStep);
    warpFor(tripCount_, [&](int trip) {
      came = came && awaitWord(call_, &pipe().channels[trips_.team(trip)].landed, sum_.tileStep + 1);
    });
    return warpAll(came);
  }

  // `pushTerms` leaves a single row of this rank's own to be read where it lies, or left out if it was dropped.
  template <class Element>
  void reducePlain(Addend* list) const {
    const int addends = warpCollect(list, places(), [&](int term, Addend& addend) {
      if (relaysTerms(call_)) return findColumn(term, addend);
      addend = addendOf(term);
      if (spec::kInvariant || own_.row < 0 || own_.several || term != own_.term) return true;
      addend.row = tileIn(call_.input, call_.tiling, own_.row, tile_);
      return own_.row < call_.rows && !own_.dropped;
    });
    reduce<Element, kLaterTerms, kFirstTerms>(span_, storer(), PlainTerms<Element>{list, addends});
  }

  // This rank's own terms are quantized records too. The other teams' sums are BF16.
  template <class Quantizer>
  void reduceQuantized(Addend* list) const {
    const int addends = warpCollect(list, places(), [&](int term, Addend& addend) {
      if (!relaysTerms(call_)) {
        addend = addendOf(term);
        if (fromOtherTeam(term)) return true;
      } else if (!findColumn(term, addend)) {
        return false;
      }
      addend = Quantizer::addendOf(addend.row, tile_.bytes, addend.weight);
      return true;
    });
    const int records = relaysTerms(call_) ? addends : terms_;
    reduce<Bf16, kLaterTerms, kFirstTerms>(span_, storer(), typename Quantizer::Terms{list, records, tile_.bytes},
                                           PlainTerms<Bf16>{list + records, relaysTerms(call_) ? 0 : tripCount_});
  }

  // Copies its span of each term into the outbox, and their weights. A quantized record is shorter than its tile.
  void relayTerms() const {
    constexpr int kInFlight = 4;
    const uint32_t recordBytes = call_.ring.recordBytes;
    const uint32_t end = lesser(roundUp(span_.offset + span_.bytes, kLineBytes), recordBytes);
    char* to = output_ + columnNumbersBytes(call_.map.topk);
    const int vectors = span_.bytes == 0 ? 0 : static_cast<int>((end - lesser(span_.offset, end)) / kVectorBytes);
    LANEWAY_ROLLED
    for (int first = hw::thread(); first < terms_ * vectors; first += kInFlight * hw::kWarpWidth) {
      uint32_t offsets[kInFlight];
      hw::Vector loaded[kInFlight];
      LANEWAY_UNROLL
      for (int next = 0; next < kInFlight; ++next) {
        const int index = first + next * hw::kWarpWidth < terms_ * vectors ? first + next * hw::kWarpWidth : first;
        offsets[next] = index / vectors * recordBytes + span_.offset + index % vectors * kVectorBytes;
        loaded[next] = hw::loadVector(records_ + offsets[next], hw::Use::kOnce);
      }
      LANEWAY_UNROLL
      for (int next = 0; next < kInFlight; ++next) hw::storeVector(to + offsets[next], loaded[next], hw::Use::kAgain);
    }
    warpFor(span_.offset == 0 && call_.weighing == Weighing::kApply ? terms_ : 0, [&](int term) {
      hw::storePeer(reinterpret_cast<float*>(output_) + term, weightOfTerm(call_, sum_.team, tile_.token, term));
    });
  }

  // Each team sends home the gradients of its own columns and zeros for the rest, so the home can merge their bits.
  void passGradients() const {
    if (span_.offset != 0 || !carriesGradients(call_, tile_)) return;
    const int home = railSeat(call_.peers, sum_.team);
    auto* returns = reinterpret_cast<uint32_t*>(returnsOf(call_, home, tile_.token));
    const uint32_t offset = relaysTerms(call_) ? 0 : tile_.bytes;
    warpFor(call_.map.topk, [&](int column) {
      const int32_t where = columnsOf(call_.map, home, tile_.token)[column];
      const bool inTeam = where != kOtherTeam && where != kNowhere;
      uint32_t bits = sum_.leaves && inTeam ? hw::loadPeer(returns + column) : 0;
      if (sum_.leaves) return hw::storePeer(reinterpret_cast<uint32_t*>(output_ + offset) + column, bits);
      LANEWAY_ROLLED
      for (int trip = 0; trip < tripCount_; ++trip)
        bits |= hw::loadPeer(reinterpret_cast<const uint32_t*>(termAt(terms_ + trip) + offset) + column);
      if (!inTeam) hw::storePeer(returns + column, bits);
    });
  }

 private:
  bool fromOtherTeam(int term) const { return kAcrossTeams && term >= terms_; }
  const char* termAt(int term) const {
    if (!fromOtherTeam(term)) return records_ + term * call_.ring.recordBytes;
    return recordFrom(trips_.team(term - terms_));
  }
  const char* recordFrom(int team) const {
    return call_.peers.localWindow + recordAt(call_.layout.inboxes, call_.networkRing, team, sum_.tileStep);
  }
  // Where the addends are looked for: among the terms and trips, or the columns.
  int places() const { return relaysTerms(call_) ? call_.map.topk : terms_ + tripCount_; }
  // Whether a column of one of this rank's own tokens has a term.
  bool findColumn(int column, Addend& addend) const {
    const int32_t origin = hw::loadEntry(call_.map.origins + tile_.token * call_.map.topk + column);
    if (origin < 0) return false;
    const int team = origin / kMaxTopk % kTeams;
    const int term = lesser(origin % kMaxTopk, call_.map.topk - 1);
    if (team == sum_.team) {
      addend = {records_ + term * call_.ring.recordBytes, weightOfTerm(call_, team, tile_.token, term)};
    } else {
      const auto* weights = reinterpret_cast<const float*>(recordFrom(team));
      addend = {recordFrom(team) + columnNumbersBytes(call_.map.topk) + term * call_.ring.recordBytes,
                call_.weighing == Weighing::kApply ? hw::loadPeer(weights + term) : 1};
    }
    return true;
  }
  Addend addendOf(int term) const {
    return {termAt(term), fromOtherTeam(term) ? 1 : weightOfTerm(call_, sum_.team, tile_.token, term)};
  }

  const CombineCall& call_;
  Sum sum_;
  Arrival own_;
  Tile tile_;
  const char* records_;
  Span span_;
  int terms_;
  Trips trips_;
  int tripCount_;
  char* output_;
};

// The reducers take the slices of all tiles in turn, as `reduceSlice(slice, list)`.
template <class ReduceSlice>
void reduceTokens(const CombineCall& call, ReduceSlice reduceSlice) {
  const uint32_t reducer = Lane::warp() - call.crew.producers;
  // Across teams it has also written the outbox.
  const auto doneUpTo = [](uint32_t step) { kAcrossTeams ? writtenUpTo(step) : readUpTo(step); };
  const uint32_t steps = stepsFor(call.tiling, kAcrossTeams ? longestBatch(call.map) : call.tokens) + lagOf(call);
  const Slicing& slices = call.sums.slices;
  const auto sumOf = [&](uint32_t index) { return slices.byCount.divide(index); };
  Addend* list = reinterpret_cast<Addend*>(Lane::room() + call.sums.listsOffset) +
                 reducer * (call.map.mostTerms + call.map.mostTrips);
  Sources ahead = sourcesOf(call, Sum(call, sumOf(reducer)));
  for (uint32_t index = reducer; sumOf(index) / kTeams < steps; index += call.crew.consumers) {
    const uint32_t step = sumOf(index) / kTeams;
    const Sources sources = ahead;
    doneUpTo(step);
    ahead = sourcesOf(call, Sum(call, sumOf(index + call.crew.consumers)));
    const uint32_t part = index - sumOf(index) * slices.count;
    if constexpr (spec::kRanks <= 2 && !kAcrossTeams && !spec::kInvariant)
      prefetchOwnRow(call, sources, tileAt(call.tiling, step), part * slices.bytes);
    if (!awaitTeam(call, kProduced, step + 1)) return;
    if (kAcrossTeams && !sources.exist) continue;
    const Sum sum(call, sumOf(index));
    const Slice slice(call, sum, sources, recordOf(call, call.ring, railSeat(call.peers, sum.team), step), part);
    if constexpr (kAcrossTeams) {
      // Even a step without a record needs its credit, since its chunk's next credit takes the same word.
      if (!slice.awaitNetwork()) return;
      if (!slice.needed()) continue;
      slice.passGradients();
    }
    relaysTerms(call) && sum.leaves ? slice.relayTerms() : reduceSlice(slice, list);
  }
  doneUpTo(kFinished);
}

}  // namespace laneway::ht
