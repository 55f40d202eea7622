#include "engine/watcher.h"

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "runtime/error.h"
#include "runtime/format.h"
#include "runtime/log.h"

namespace laneway {
namespace {

const char* callName(Operation operation) {
  constexpr std::array kNames{"ncclEpUpdateHandle", "ncclEpDispatch", "ncclEpCombine", "ncclEpMaskClean"};
  return kNames[static_cast<int>(operation)];
}

}  // namespace

Watcher::Watcher(int rank, int ranks, uint64_t timeoutNs)
    : rank_(rank),
      recordCount_(kFirstMaskedRecord + ranks),
      timeoutNs_(timeoutNs),
      memory_(allocateHost(kRecords * sizeof(IncidentRecord))),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

bool Watcher::posted(int index) const {
  return std::atomic_ref(records()[index].posted).load(std::memory_order_acquire) != 0;
}

std::optional<Incident> Watcher::gravest() const {
  for (int index = 0; index < recordCount_; ++index) {
    if (posted(index)) return records()[index].incident;
  }
  return std::nullopt;
}

bool Watcher::hasMasked() const {
  for (int index = kFirstMaskedRecord; index < recordCount_; ++index) {
    if (posted(index)) return true;
  }
  return false;
}

void Watcher::forgetMasked() const {
  const std::scoped_lock lock(logging_);
  for (int index = kFirstMaskedRecord; index < recordCount_; ++index) {
    if (!posted(index)) continue;
    logIfNew(index);
    std::atomic_ref(records()[index].logged).store(0);
    std::atomic_ref(records()[index].posted).store(0);
  }
}

std::string Watcher::describe(const Incident& incident) const {
  std::string subject = formatted("{}: rank {}", callName(incident.operation), rank_);
  const uint32_t call = incident.call - kCallBeforeFirst;
  switch (incident.kind) {
    case IncidentKind::kOverflow:
      return formatted(
          "{} receives {} rows, but max_recv_tokens_per_rank is {} (call {}). Raise it, or use NCCL_EP_OVERFLOW_DROP.",
          subject, incident.found, incident.limit, call);
    case IncidentKind::kUnprepared:
      if (incident.limit >= 0) {
        return formatted("{} has {} tokens, but the routing in handle_mem has {} (call {}).", subject, incident.found,
                         incident.limit, call);
      }
      return formatted(
          "{} found no routing of this group, layout, top-k and alignment in handle_mem (call {}). Call "
          "ncclEpUpdateHandle first, and keep the memory unchanged.",
          subject, call);
    case IncidentKind::kNoSignal:
      return formatted("{} waited {:g} s for flag {} of combine_signal (call {}).", subject,
                       static_cast<double>(timeoutNs_) * 1e-9, incident.found, call);
    case IncidentKind::kMismatch:
      if (incident.operation != Operation::kRoute) {
        return formatted(
            "{} and rank {} are in different calls (call {}). They must agree on the operation, the handle, the row "
            "sizes, the recipe, the weights and, in low latency, send_only and which outputs are windows.",
            subject, incident.peer, call);
      }
      return formatted("{} has top-k {}, but rank {} has {} (call {}). All ranks must update the same handle.", subject,
                       incident.limit, incident.peer, incident.found, call);
    case IncidentKind::kTimeout:
      return formatted("{} waited {:g} s for {} (lane {}, call {}), which has stopped or is in another call.", subject,
                       static_cast<double>(timeoutNs_) * 1e-9,
                       incident.peer < 0 ? "a peer" : formatted("rank {}", incident.peer), incident.lane, call);
    case IncidentKind::kBadExpert:
      return formatted("{} skipped expert id {}, since num_experts is {} (call {}). Use -1 for no expert.", subject,
                       incident.found, incident.limit, call);
    case IncidentKind::kShortTensor:
      return formatted("{} received {} rows, but a tensor for them has only {} (call {}). The rest were left out.",
                       subject, incident.limit, incident.found, call);
    case IncidentKind::kRepeats:
      return formatted("{} named expert {} more than {} times in one batch (call {}), and skipped the rest.", subject,
                       incident.found, incident.limit, call);
    case IncidentKind::kMasked:
      return formatted("{} masked rank {}, which is in another call or did not come within {:g} s.", subject,
                       incident.peer, static_cast<double>(timeoutNs_) * 1e-9);
  }
  return subject;
}

void Watcher::requireHealthy() const {
  // This runs in every call, so it reads only the records that matter.
  bool failed = false;
  for (int kind = 0; failsGroup(static_cast<IncidentKind>(kind)); ++kind) failed = failed || posted(kind);
  if (!failed) return;
  const auto incident = gravest();
  fail(incident->kind == IncidentKind::kTimeout ? ncclRemoteError : ncclInvalidUsage,
       "the group has failed and must be destroyed. {}", describe(*incident));
}

void Watcher::watch(const std::stop_token& stop) const {
  constexpr std::chrono::milliseconds kInterval(50);
  std::mutex mutex;
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex);
  for (bool last = false; !last;) {
    last = stopped.wait_for(lock, stop, kInterval, [&] { return stop.stop_requested(); });
    const std::scoped_lock logLock(logging_);
    for (int index = 0; index < recordCount_; ++index) logIfNew(index);
  }
}

void Watcher::logIfNew(int index) const {
  IncidentRecord& record = records()[index];
  const std::atomic_ref logged(record.logged);
  if (!posted(index) || logged.load() != 0) return;
  (failsGroup(record.incident.kind) ? logError : logWarning)(describe(record.incident));
  logged.store(1);
}

}  // namespace laneway
