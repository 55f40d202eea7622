// The link of the scale model, in which all ranks share one GPU. It is compiled in only on request.
//
// Each rank has a clock for its way in and one for its way out. A copy between two ranks takes time on one of each, so
// a hot rank queues. The copy is issued at once, and the wait for it lasts until the link would have carried it.
#pragma once

#include "jit_templates/group/threads.cuh"
#include "spec.h"

namespace laneway {

// The rank that makes a copy, and the rank whose memory it reaches. They are equal if it crosses no link.
struct Hop {
  LinkClocks* near = nullptr;
  LinkClocks* far = nullptr;
};

inline Hop hopBetween(char* nearWindow, char* farWindow) {
  constexpr uint64_t kClocks = WindowHead{spec::kRanks}.clocks();
  return {reinterpret_cast<LinkClocks*>(nearWindow + kClocks), reinterpret_cast<LinkClocks*>(farWindow + kClocks)};
}

inline int64_t pacersTime() { return spec::kPaced ? static_cast<int64_t>(hw::nanoseconds()) : 0; }

inline void idleUntil(int64_t ns) {
  // A pause may last this long.
  constexpr int64_t kLongestPauseNs = 700;
  for (int64_t left = ns - pacersTime(); left > 0; left = ns - pacersTime()) {
    if (left > kLongestPauseNs) hw::pause();
  }
}

// Comes before a flag or a credit for a teammate, which takes half of a round trip.
inline void paceFlag() {
  if constexpr (spec::kPaced) idleUntil(pacersTime() + (kPeerLoadNs + spec::kAddedLatencyNs) / 2);
}

// One thread's loads, or its stores. `issuedNs` is the `pacersTime` before the copy was issued.
class Pacer {
 public:
  void bookStore(Hop hop, uint32_t bytes, int64_t issuedNs) {
    if (spec::kPaced && hop.near != hop.far) book(*hop.near, *hop.far, bytes, issuedNs);
  }
  void bookLoad(Hop hop, uint32_t bytes, int64_t issuedNs) {
    if (!spec::kPaced || hop.near == hop.far) return;
    const auto requestBytes = static_cast<float>(bytes) * static_cast<float>(1 / kLoadsShare - 1);
    take(&hop.near->outNs, requestBytes, issuedNs);
    take(&hop.far->inNs, requestBytes, issuedNs);
    book(*hop.far, *hop.near, bytes, issuedNs);
  }

  // Follows the real wait. The added latency comes on top of whichever is later, the GPU or the link.
  void await() {
    if (!spec::kPaced || dueNs_ == 0) return;
    idleUntil(greater(dueNs_, pacersTime()) + spec::kAddedLatencyNs);
    dueNs_ = 0;
  }

  // When the link will have carried and acknowledged all that has been booked, before any added latency, or 0.
  int64_t dueNs() const { return dueNs_; }

 private:
  // Takes one way for the time of that many bytes, and returns the end of that time.
  static int64_t take(int64_t* clock, float bytes, int64_t nowNs) {
    const auto ns = static_cast<uint32_t>(hw::multiplyAdd(bytes, spec::kLinkNsPerByte, 0.5F));
    hw::raiseTo(clock, nowNs);
    return static_cast<int64_t>(hw::add(reinterpret_cast<uint64_t*>(clock), ns) + ns);
  }

  void book(LinkClocks& sender, LinkClocks& receiver, uint32_t bytes, int64_t issuedNs) {
    const int64_t sent = take(&sender.outNs, static_cast<float>(bytes), issuedNs);
    const int64_t received = take(&receiver.inNs, static_cast<float>(bytes), issuedNs);
    // What reading the clock and leaving the wait take, which a chain of loads shows.
    constexpr int64_t kOwnDelayNs = 130;
    dueNs_ = greater(dueNs_, greater(sent, received) + kPeerLoadNs - kOwnDelayNs);
  }

  int64_t dueNs_ = 0;
};

}  // namespace laneway
