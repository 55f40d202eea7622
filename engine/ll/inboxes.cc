#include "engine/ll/inboxes.h"

#include "engine/core/agreement.h"
#include "runtime/error.h"

namespace laneway::ll {

Inboxes::Inboxes(const GroupConfig& config, Communicator comm, Mailbox& mailbox)
    : config_(config), comm_(std::move(comm)), mailbox_(mailbox) {
  if (config.inboxBytes == 0) return;
  // Sizes that were chosen for NVIDIA's library are more than any handle needs.
  const bool expertMajor = config.attentionRanks == 0;
  const uint64_t needed = regionBytesFor(config, {expertMajor, config.maxTopk, 1, /*packed=*/expertMajor});
  // To hold a handle's rows comes before a second call in flight. It may have any top-k that the group allows.
  const uint32_t banks = regionBytesIn(config, config.inboxBytes, kCallBanks) >= needed ? kCallBanks : kCallBanks / 2;
  add(std::clamp<uint64_t>(regionBytesIn(config, config.inboxBytes, banks), kLineBytes, needed), banks);
}

InboxLayout Inboxes::fitting(const HandleShape& shape) {
  const uint64_t needed = regionBytesFor(config_, shape);
  for (const Inbox& inbox : inboxes_) {
    if (inbox.regionBytes >= needed)
      return {inbox.window.handle(), inbox.regionBytes, outboxBytesFor(config_, inbox.regionBytes), inbox.banks};
  }
  requireUsage(config_.inboxBytes == 0, "rdma_buffer_size is {}, but this handle needs {}. Raise it, or pass 0.",
               config_.inboxBytes, inboxBytesFor(config_, needed, kCallBanks / 2));
  const uint64_t regionBytes = newRegionBytesFor(config_, shape);
  add(regionBytes, inboxBytesFor(config_, regionBytes) <= kMaxInboxBytes ? kCallBanks : kCallBanks / 2);
  return fitting(shape);
}

void Inboxes::add(uint64_t regionBytes, uint32_t banks) {
  GroupConfig compared = config_;
  compared.inboxBytes = inboxBytesFor(config_, regionBytes, banks);
  std::list<Inbox> added;
  try {
    agree(mailbox_, compared, [&] {
      requireUsage(compared.inboxBytes <= kMaxInboxBytes, "the handle needs buffers of {} bytes, but the limit is {}.",
                   compared.inboxBytes, kMaxInboxBytes);
      added.emplace_back(compared.inboxBytes, regionBytes, banks);
    });
    agree(mailbox_, compared, [&] { added.back().window.share(comm_); });
  } catch (const Error&) {
    // A collective may still be spinning on the GPU, and any free would wait for it.
    if (comm_.stuck()) std::ignore = std::make_unique<std::list<Inbox>>(std::move(added)).release();
    throw;
  }
  inboxes_.splice(inboxes_.end(), added);
}

size_t Inboxes::bytes() const {
  size_t total = 0;
  for (const Inbox& inbox : inboxes_) total += inbox.window.bytes();
  return total;
}

}  // namespace laneway::ll
