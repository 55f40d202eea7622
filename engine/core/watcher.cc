#include "engine/core/watcher.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "engine/core/incident_text.h"
#include "runtime/error.h"
#include "runtime/log.h"

namespace laneway {

Watcher::Watcher(int rank, int ranks, uint64_t timeoutNs)
    : rank_(rank),
      recordCount_(maskRecord(ranks)),
      timeoutNs_(timeoutNs),
      memory_(allocateHost(recordCount_ * sizeof(IncidentRecord))),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

bool Watcher::posted(int index) const {
  return std::atomic_ref(records()[index].posted).load(std::memory_order_acquire) != 0;
}

std::optional<Incident> Watcher::firstPosted(int from) const {
  for (int index = from; index < recordCount_; ++index) {
    if (!posted(index)) continue;
    logNews();
    return records()[index].incident;
  }
  return std::nullopt;
}

std::optional<Incident> Watcher::gravest() const { return firstPosted(kFailureRecord); }

bool Watcher::hasMasked() const { return firstPosted(maskRecord(0)).has_value(); }

void Watcher::forgetMasked() const {
  const std::scoped_lock lock(logging_);
  for (int index = maskRecord(0); index < recordCount_; ++index) {
    if (!posted(index)) continue;
    logIfNew(index);
    std::atomic_ref(records()[index].logged).store(0);
    std::atomic_ref(records()[index].posted).store(0);
  }
}

std::string Watcher::describe(const Incident& incident) const {
  return laneway::describe(incident, rank_, static_cast<double>(timeoutNs_) * 1e-9);
}

void Watcher::requireHealthy() const {
  if (!failed()) return;
  logNews();
  const Incident& incident = records()[kFailureRecord].incident;
  const bool remote =
      incident.kind == IncidentKind::kTimeout || (incident.origin >= 0 && incident.kind != IncidentKind::kMismatch);
  fail(remote ? ncclRemoteError : ncclInvalidUsage, "the group has failed and must be destroyed. {}",
       describe(incident));
}

void Watcher::logNews() const {
  const std::scoped_lock lock(logging_);
  for (int index = 0; index < recordCount_; ++index) logIfNew(index);
}

void Watcher::watch(const std::stop_token& stop) const {
  constexpr std::chrono::milliseconds kInterval(50);
  std::mutex mutex;
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex);
  for (bool last = false; !last;) {
    last = stopped.wait_for(lock, stop, kInterval, [&] { return stop.stop_requested(); });
    logNews();
  }
}

void Watcher::logIfNew(int index) const {
  IncidentRecord& record = records()[index];
  const std::atomic_ref logged(record.logged);
  if (!posted(index) || logged.load() != 0) return;
  (index == kFailureRecord ? logError : logWarning)(describe(record.incident));
  logged.store(1);
}

}  // namespace laneway
