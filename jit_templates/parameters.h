// What the host passes to every kernel. Both sides compile this file, so it uses no library but <stdint.h>.
#pragma once

#include <stdint.h>

#include "jit_templates/incident.h"

namespace laneway {

template <class Number>
constexpr Number divideUp(Number a, Number b) {
  return (a + b - 1) / b;
}

template <class Number>
constexpr Number roundUp(Number value, uint32_t unit) {
  return (value + unit - 1) / unit * unit;
}

// Divides by a number from 1 to 2^31, with two multiplications. A few divisions in a row are a good part of a warp's
// round.
struct Divisor {
  uint64_t reciprocal;
  static constexpr Divisor of(uint32_t value) { return {divideUp<uint64_t>(uint64_t{1} << 63, value)}; }
  template <class Number>
  constexpr Number divide(Number dividend) const {
    const uint64_t wide = static_cast<uint32_t>(dividend);
    return static_cast<Number>((wide * (reciprocal >> 32) + (wide * static_cast<uint32_t>(reciprocal) >> 32)) >> 31);
  }
};

constexpr int kThreadsPerWarp = 32;
constexpr int kMaxWarps = 32;
constexpr int kMaxRanks = 1024;
constexpr int kMaxTopk = 256;
constexpr int kMaxExperts = 16384;
constexpr int kMaxSlots = 24576;
constexpr int kTokenBits = 18;
constexpr int kMaxTokens = 1 << kTokenBits;
constexpr int kMaxLowLatencyTokens = 1 << 16;

// Bulk copies and vector accesses need addresses and sizes that are multiples of this.
constexpr uint32_t kVectorBytes = 16;
constexpr uint32_t kLineBytes = 128;

// The start of each kernel's shared memory is reserved for its fixed state.
constexpr uint32_t sharedStateBytes(uint32_t ranks) { return 512 + (ranks + 3) / 4 * kLineBytes; }

// Of a bitmap.
constexpr int kBitsPerWord = 32;

// The bytes of a row that a full warp sums in one pass.
constexpr int kVectorsPerThread = 2;
constexpr uint32_t kPassBytes = kVectorsPerThread * kThreadsPerWarp * kVectorBytes;

// Call counts and both halves of every flag start at this value. They wrap on a group's third call, so a comparison
// that cannot cope with the wrap fails in every test instead of after weeks of training.
constexpr uint32_t kCallBeforeFirst = 0xFFFFFFFD;
constexpr uint64_t kUnwritten = uint64_t{kCallBeforeFirst} << 32 | kCallBeforeFirst;

// A flag holds the number of a call above the progress made in it. Flags only grow, modulo 2^64.
constexpr uint64_t flagValue(uint32_t call, uint32_t progress) { return uint64_t{call} << 32 | progress; }

// Negative while the flag still speaks of an earlier call.
constexpr int64_t progressIn(uint32_t call, uint64_t flag) { return static_cast<int64_t>(flag - flagValue(call, 0)); }

// In the scale model, the times until which a rank's ways in and out are taken; see pacer.cuh.
struct LinkClocks {
  int64_t inNs;
  int64_t outNs;
};

// The public figures of an H100's NVLink that do not follow from its bandwidth: the time of a load from a peer, and the
// share of the bandwidth that loads get when both ways are busy, since their requests go the other way.
constexpr int64_t kPeerLoadNs = 830;
constexpr double kLoadsShare = 0.92;

// Offsets of the 64-bit words with which a group's window starts. All are kUnwritten at first.
struct WindowHead {
  int ranks;
  static constexpr uint64_t notice(int seat) { return sizeof(uint64_t) * seat; }  // see incident.h
  constexpr uint64_t stalled(int seat) const { return notice(ranks + seat); }     // see ht/wait.cuh
  constexpr uint64_t writers() const { return notice(2 * ranks); }                // see writers.cuh
  constexpr uint64_t clocks() const { return writers() + sizeof(uint64_t); }      // LinkClocks
  constexpr uint64_t bytes() const { return clocks() + sizeof(LinkClocks); }
};

// RankState::lanes counts the lanes that have ended from this bit up. The bits below are 0 unless some are running.
constexpr int kEndedLanesShift = 40;

// NCCL's ncclDevComm. Only the calls that meet on a barrier carry it, since a launch takes longer with it.
struct DevCommBytes {
  alignas(8) unsigned char bytes[512];
};

// RankState::failed is 0, or 1 once the failure has been reported. A kernel of the caller's that gives up on a tile
// stores this plus the tile's number; see laneway/device.cuh.
constexpr uint32_t kFirstLateTile = 2;

// See ht/signal.cuh.
constexpr int kRowCounters = 4096;

// A place in one of GIN's queues. It is NCCL's ncclGinRequest_t.
struct QueueMark {
  uint64_t words[2];
};

// All are 0 at first; see send_queue.cuh. The counts are of entries.
struct QueueWords {
  QueueMark mark;
  int32_t used;         // reserved, and not known to be free again
  int32_t marked;       // of those, the ones before the mark
  int32_t posted;       // and the ones that have been posted since
  uint32_t reclaiming;  // a lock on `mark` and `marked`
  uint32_t shut;        // see channel.cuh
};

// A rank's own device state. A count of tokens for each local expert follows it, and then `queues`.
struct RankState {
  DevCommBytes devComm;
  QueueWords* queues;
  char* windows[kMaxRanks];   // [place]: where each teammate's window lies in this rank's address space
  uint16_t seats[kMaxRanks];  // [rank]; see teams.cuh
  uint16_t ranks[kMaxRanks];  // [seat]
  int32_t active[kMaxRanks];  // the mask: 1 or 0
  uint64_t waitedNs[kMaxRanks];
  uint64_t droppedRows;
  uint64_t lanes;  // see call.cuh
  uint32_t failed;
  uint32_t one = 1;                  // for NCCL to take as an abort flag; see gin.cuh
  uint32_t call = kCallBeforeFirst;  // the latest that this rank has begun
  uint32_t clearing;                 // the launch of which a lane is clearing the outputs, or 0
  uint32_t noticesReadAt;            // in beats; see incidents.cuh
  uint32_t finishedLanes;            // see Lane::finishesLast
  uint32_t finishedReaders;          // the same in a direct combine
  uint32_t stalled;                  // as the other teams were last told
  int32_t outboxTaken;               // rows; see ll/outbox.cuh
  uint32_t outboxSent;
  uint32_t landedRows[kRowCounters];

  uint64_t* expertTokens() { return reinterpret_cast<uint64_t*>(this + 1); }
};

// The ranks of a group, as one of them sees them.
struct Peers {
  void* window;  // NCCL's ncclWindow_t
  char* localWindow;
  RankState* state;
  IncidentRecord* records;  // the failure, and then the masking of each rank
  uint64_t timeoutNs;
  uint32_t groupId;  // random, and the same on all ranks
  int32_t rank;
  int32_t seat;
  int32_t contexts;  // of GIN
};

// Low latency's calls take turns on this many banks of flags, which lets two be in flight; see ll/inbox.cuh.
constexpr uint32_t kCallBanks = 4;

// Offsets in the group's window; see OpenBatch.
struct BatchWords {
  uint64_t sent;    // uint32_t[bank][receiver]
  uint64_t totals;  // uint64_t[bank][sender]
  uint64_t flags;   // uint64_t[bank][sender]
};

struct LeaveCall {
  Peers peers;
  uint64_t* drained;  // on the host
  Operation refused;  // the rank's last call, if the host refused it
  bool again;         // the farewell has been sent
};

// Of a wait for one of the rank's own calls, which is to report a late peer first.
constexpr uint64_t deadlineOf(const Peers& peers) {
  constexpr uint64_t kLongestNs = uint64_t{1} << 61;
  return 2 * (peers.timeoutNs < kLongestNs ? peers.timeoutNs : kLongestNs);
}

// The time that a rank gives its messages to leave. Those for a dead peer never do.
constexpr uint64_t drainingNs(const Peers& peers) {
  constexpr uint64_t kLongestNs = 2'000'000'000;
  return peers.timeoutNs < kLongestNs ? peers.timeoutNs : kLongestNs;
}

// The time that a healthy peer's queue is given to make room, and the most that a failed rank gives its last messages.
constexpr uint64_t sendingNs(const Peers& peers) { return peers.timeoutNs / 16; }
constexpr uint64_t kLastWordsNs = 200'000'000;

// The signals of a lane's channel along a rail; see ht/rail.cuh.
constexpr int railSignals(bool ordered) { return ordered ? 1 : 2; }

// The most messages that a lane has under way along a rail: a ring of 64 rows with their signals, the credits for the
// other direction, a greeting or routing's few, and the words of a rank that is stalled or has failed.
constexpr int kRailMessages = 128;

// Backends count signals in at least this many bits.
constexpr int kSignalBits = 31;

}  // namespace laneway
