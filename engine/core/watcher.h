// The host's side of what kernels report.
#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "jit_templates/parameters.h"
#include "runtime/device.h"

namespace laneway {

// Owns the incident records, and a thread that logs each one soon after it is posted: a program that only replays
// graphs makes no call that could.
class Watcher {
 public:
  Watcher(int rank, int ranks, uint64_t timeoutNs);

  IncidentRecord* records() const { return reinterpret_cast<IncidentRecord*>(memory_.get()); }

  // The failure, or else the masking of the lowest rank. It has been logged when this returns.
  std::optional<Incident> gravest() const;
  std::string describe(const Incident& incident) const;

  bool failed() const { return posted(kFailureRecord); }
  // Fails if an incident has failed the group.
  void requireHealthy() const;

  // Whether a peer has been masked for being late since `forgetMasked`.
  bool hasMasked() const;
  void forgetMasked() const;

 private:
  bool posted(int index) const;
  std::optional<Incident> firstPosted(int from) const;
  void logNews() const;
  void watch(const std::stop_token& stop) const;
  void logIfNew(int index) const;

  int rank_;
  int recordCount_;
  uint64_t timeoutNs_;
  mutable std::mutex logging_;
  HostMemory memory_;
  std::jthread thread_;
};

}  // namespace laneway
