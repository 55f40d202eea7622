// What the host passes to the high-throughput kernels.
#pragma once

#include "jit_templates/group/placement.h"
#include "jit_templates/rows/format.h"

namespace laneway::ht {

// The workers fill a lane's ring and empty it. The other warps pass flags, and across teams records; see pipe.cuh.
enum class Role : uint8_t { kProducer, kConsumer, kProducersHerald, kConsumersHerald, kListener, kGateway };
constexpr int kFlagWarps = 3;

// The warps of a lane, in the order of their roles.
struct Crew {
  int producers;
  int consumers;
  int gateways = 0;  // 1 across teams
  constexpr int workers() const { return producers + consumers; }
  constexpr int warps() const { return workers() + kFlagWarps + gateways; }
  constexpr Role roleOf(int warp) const {
    if (warp < workers()) return warp < producers ? Role::kProducer : Role::kConsumer;
    return static_cast<Role>(static_cast<int>(Role::kProducersHerald) + warp - workers());
  }
};

// Words of the bitmap that says, for one token number, from which homes that token arrives.
constexpr int homeWords(int ranks) { return divideUp(ranks, kBitsPerWord); }

// What one token of one home means to this rank.
struct alignas(8) Arrival {
  int32_t row;   // its row, or the row of its first column here; -1 if it does not come here
  uint8_t term;  // this rank's position among the ranks of its team that the token visits
  bool several;  // it has more than one row here
  bool dropped;  // more tokens than the capacity arrive before it
};

// One of the ranks that a token of this rank goes to, in the flat layout.
struct Visit {
  uint32_t rank : 32 - kTokenBits;
  uint32_t earlier : kTokenBits;  // tokens of this rank that come there before it
};

// The rows that name one local expert. In the flat layout only `count` has a meaning.
struct Zone {
  int32_t start;
  int32_t count;
};

struct RowMapHeader {
  uint32_t stamp;   // of the handle that wrote the map
  uint32_t update;  // names the group and the call that did, and is the same on all ranks
  int32_t longestBatch;
  int32_t totalRows;  // with padding, before any are dropped
};

// Where the arriving tokens lie on this rank. The arrays are in the handle's memory and hold no addresses.
// Here and in all of high throughput a home is named by its seat; see teams.cuh.
struct RowMap {
  RowMapHeader* header;
  int32_t* batches;    // [home]: its token count
  int32_t* firstRows;  // [home]: the flat row of its first token here
  Zone* zones;         // [local expert]
  uint16_t* terms;     // [team][token]: how many ranks here a token of the home on this rail visits
  Visit* visits;       // [own token][term], in one team
  uint16_t* trips;     // [own token][1 + mostTrips]: how many other teams it visits, and which, ascending
  int32_t* origins;    // [own token][column]: its team times kMaxTopk plus its term, or -1; see each_row.cuh
  uint32_t* homes;     // [token][homeWords]: see row_map.cuh
  // These two are written only for the tokens that arrive, and for all tokens of the homes on this rail.
  uint64_t* arrivals;  // [token][home]: each an Arrival, kept as a word so that it moves in one access
  int32_t* columns;    // [home][token][column]: see row_map.cuh
  uint32_t stamp;      // a digest of all that the map depends on but the routing
  int32_t maxTokens;   // of any home
  int32_t topk;
  int32_t mostTerms;
  int32_t mostTrips;
  int32_t localExperts;
  int32_t capacity;
  int32_t alignment;
  bool expertMajor;
  bool sourceColumns;  // a flat row has its experts there, and not ascending
};

// An optional int32 or int64 output.
struct Counter {
  void* data;
  bool wide;
  int32_t entries;  // it may lack those of a rank's empty slots
};

struct Counters {
  Counter expertRows;
  Counter expertOffsets;
  Counter totalRows;
  Counter unpaddedRows;
  constexpr bool countExperts() const {
    return expertRows.data != nullptr || expertOffsets.data != nullptr || unpaddedRows.data != nullptr;
  }
};

// Those that only routing gives. Each may be null.
struct RouteCounters {
  int32_t* longestBatch;
  Counter expertEnds;
  int32_t* rankEnds;
};

// Offsets in the window. Flags, manifests and picks have two banks each. A manifest is what one lane of a home has
// for one rank; see picks.cuh.
struct RouteLayout {
  uint64_t calls;      // uint32_t[lane]
  uint64_t flags;      // uint64_t[bank][home][lane]
  uint64_t manifests;  // uint32_t[bank][lane][seat][manifestWords]
  uint64_t picks;      // uint64_t[team][bank][picksPerBatch], of the homes on this rail
  uint64_t picksPerBatch;
  // What the homes on this rail send from the other teams.
  uint64_t relayedFlags;      // uint64_t[bank][team][lane]
  uint64_t relayedManifests;  // uint32_t[bank][team][lane][place][manifestWords]
  uint64_t rails;             // RailWords[lane][team]
  int32_t manifestWords;
  // In a group with tables; see loads.cuh.
  uint64_t digests;     // uint64_t[seat]
  uint64_t loadCalls;   // uint32_t[lane]
  uint64_t runLoads;    // uint64_t[lane][expert]
  uint64_t homeLoads;   // uint64_t[seat][expert]
  uint64_t groupLoads;  // uint64_t[expert][2]
  uint64_t slots;       // int32_t[picksPerBatch]: the batch's ids as slots
};

// One end of a lane's channel; see rail.cuh. All of its counts start at kCallBeforeFirst.
struct RailWords {
  uint32_t sent;  // batches
  uint32_t taken;
  // On EFA, for each signal. The other end stores the last two.
  uint32_t puts[2];
  uint64_t totals[2];    // a batch that comes, and the count that it ends at
  uint64_t receipts[2];  // a batch that has been taken
};

// The shared memory of quotas; see quotas.cuh.
constexpr uint32_t quotaWords(const Placement& placement, int ranks) {
  return 2 * placement.experts + placement.slots + 2 * ranks + 1;
}

struct RouteCall {
  Peers peers;
  RouteLayout layout;
  RowMap map;
  Counters counters;
  RouteCounters more;
  Ids ids;
  Placement placement;
  Table table;
  bool trapOnOverflow;
  int32_t tokens;
  int32_t announcedTokens;  // the same, unless they are too many: then none is ordered
  int32_t bitmapWords;      // a lane orders 32 times this many tokens at once
  Divisor byTopk;
  Divisor byKeysPerRank;  // see picks.cuh
};

// What a lane tells the same lane of each rank at the start of a call; see greeting.cuh.
struct Greeting {
  uint64_t flag;
  uint64_t windowKey;
  uint64_t offset;  // in that window, of the first row of the reader's tokens
  int64_t rows;     // from there to the end of the tensor
};

// A ring that crosses the network is this many chunks of steps; see gateway.cuh.
constexpr uint32_t kChunks = 4;

// Of an invariant sum, a record on the network has this many bytes for a number of each column, and then the terms.
constexpr uint32_t columnNumbersBytes(int topk) { return roundUp<uint32_t>(topk * sizeof(float), kLineBytes); }

// Offsets in the window of a ring for each team and lane: char[team][lane][laneBytes].
struct Rings {
  uint64_t offset;
  uint64_t laneBytes;
};

// Offsets in the window.
struct PipeLayout {
  uint64_t calls;      // uint32_t[lane]
  uint64_t greetings;  // Greeting[lane][bank][seat]
  uint64_t produced;   // uint64_t[lane][seat]
  uint64_t consumed;   // uint64_t[lane][seat]
  Rings rings;         // of the homes on this rail
  uint64_t returns;    // combine: float[bank][team][picksPerBatch]; see returns.cuh
  // Across teams.
  uint64_t rails;    // as in RouteLayout
  uint64_t credits;  // uint64_t[lane][team][chunk]
  Rings outboxes;    // combine: this team's sums for the homes on this rail
  Rings inboxes;     // combine: the other teams' sums for this rank
};

// How one call lays out its records in a lane's ring.
struct Ring {
  uint32_t recordBytes;     // the distance between them
  uint32_t recordsPerStep;  // dispatch: 1; combine: the most terms that a sum can have
  uint32_t depth;           // steps that the ring holds
  Divisor byDepth;
};

// How one call cuts rows into tiles and lays them out. A lane moves one tile in each step. A record in the ring is a
// tile, its scales and, after a token's first tile, its weights.
struct Tiling {
  uint32_t rowBytes;  // as they travel in a dispatch, and as they are summed in a combine
  uint32_t tileBytes;
  uint32_t scaleRowBytes;
  uint32_t scaleTileBytes;
  uint32_t tiles;
  Divisor byTiles;
  uint32_t weightsOffset;
  uint32_t weightBytes;
  uint32_t recordBytes;
};

// The workers' shared memory. A tray holds the rows of one job, then spare room, and then a list.
struct Trays {
  uint32_t rowsBytes;
  uint32_t listOffset;
  uint32_t bytes;
  int32_t bundle;  // the trays of a puller or pusher, which takes that many jobs at once
};

// One row of a sum, as a tray lists it. A dispatch lists a token's columns there.
struct WeightedRow {
  int32_t row;
  float weight;
};

// Flags that a kernel of the caller's polls or sets.
struct Signal {
  int32_t* flags;  // null if there are none
  int32_t parts;
  int32_t partSize;  // rows in a dispatch, and bytes of each row in a combine
};

// What a record passes through.
struct Transit {
  Trays trays;
  Ring ring;
};

// How one call moves its rows. Ranks agree on the tiling and the rings, and need not on the rest.
struct PipePlan : Transit {
  Crew crew;
  // The producers' first round, which ends at about one time. A flag for less would only hold up the one for the rest.
  uint32_t firstSteps;  // from 1 to half of the ring
  Tiling tiling;
  Ring networkRing;  // of the records that cross to other teams
};

// What dispatch and combine have in common.
struct PipeCall : PipePlan {
  Peers peers;
  DevCommBytes devComm;
  PipeLayout layout;
  RowMap map;
  Signal signal;
  // If not null, a tensor lies at `windowOffset` in it, and peers may use it there. That is the tensor of received
  // rows, or in a dispatch by experts the input.
  void* window;
  uint64_t windowOffset;
  bool offersByExperts;
  const char* input;
  const float* inputWeights;  // null if the call has none, or no rows
  float* outputWeights;
  uint32_t signature;  // equal on all ranks if they are in the same call
  int32_t tokens;
  int32_t rows;  // of the tensors of received rows; at most the capacity
};

// A lane's part of the staging area: uint32_t[tokens][home] for the order of its jobs, and then the records.
struct Staging {
  int32_t tokens;  // of the lane, in one round
  uint32_t recordBytes;
  uint64_t recordsOffset;
};

// How a dispatch by experts moves its rows; see by_experts.cuh. Ranks agree on the staging.
struct ExpertsPlan {
  Rings area;
  Staging staged;
  Staging inPlace;  // its records lack their tiles
  Trays trays;
  int32_t workers;
};

struct DispatchCall : PipeCall {
  ExpertsPlan byExperts;
  int32_t counterBits;  // each counter of landed rows is for 2^this
  Transit direct;       // its records lack their tiles, and its trays lie within those of each puller
  Counters counters;
  Strided output;
  Strided inputScales;
  Strided outputScales;
  Quantization quantization;
  int64_t* outputIds;
  // The backward pass of a weighted combine: its input rows and their weights. See gradient.cuh.
  const char* forwardRows;
  const float* forwardWeights;
  bool weighsRows;
  Dtype dtype;
  bool markUnusedRows;
  bool zeroesPadding;
  bool zeroesTail;        // the rows after the last that was received
  int32_t firstExpertId;  // added to local expert numbers in `outputIds`
};

// What the weights of the received rows are to a combine.
enum class Weighing : uint8_t { kNone, kApply, kReturn };

// How the reducers share a tile.
struct Slicing {
  uint32_t bytes;
  uint32_t count;
  Divisor byCount;
};

// How one combine sums its rows at their home.
struct SumPlan {
  Slicing slices;
  uint32_t listsOffset;  // among the trays, of Addend[reducer][mostTerms + mostTrips]
  // For summing straight from the peers' windows.
  Tiling directTiling;
  Trays directTrays;
  int32_t directWorkers;
};

// One row of a list of sums; see sum_list.cuh.
struct alignas(8) ListedRow {
  uint32_t row : 30;
  uint32_t ends : 1;    // its sum
  uint32_t copies : 1;  // it is a whole sum, and keeps its bits
  float weight;
};
// Each thread loads its vectors of the listed rows in groups, of which the warp's tray has room for a few.
constexpr int kVectorsInGroup = 4;
constexpr int kGroupsInTray = 3;

struct CombineCall : PipeCall {
  int32_t tokensPerTurn;  // of a reducer by columns
  SumPlan sums;
  char* output;
  uint64_t picksPerBatch;
  Dtype dtype;
  Weighing weighing;
  FormatId format;
};

}  // namespace laneway::ht
