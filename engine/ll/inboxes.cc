#include "engine/ll/inboxes.h"

#include "engine/core/agreement.h"
#include "runtime/error.h"

namespace laneway::ll {

Inboxes::Inboxes(const GroupConfig& config, Communicator comm, Mailbox& mailbox)
    : config_(config), comm_(std::move(comm)), mailbox_(mailbox) {
  if (config.inboxBytes == 0) return;
  // Sizes that were chosen for NVIDIA's library are more than any handle needs.
  const uint64_t needed = regionBytesFor(config, {config.attentionRanks == 0, config.maxTopk, 1});
  add(std::clamp<uint64_t>(regionBytesIn(config, config.inboxBytes), kLineBytes, needed));
}

InboxLayout Inboxes::fitting(const HandleShape& shape) {
  const uint64_t needed = regionBytesFor(config_, shape);
  for (const Inbox& inbox : inboxes_) {
    if (inbox.regionBytes >= needed)
      return {inbox.window.handle(), inbox.regionBytes, outboxBytesFor(config_, inbox.regionBytes)};
  }
  requireUsage(config_.inboxBytes == 0, "rdma_buffer_size is {}, but this handle needs {}. Raise it, or pass 0.",
               config_.inboxBytes, inboxBytesFor(config_, needed));
  add(newRegionBytesFor(config_, shape));
  return fitting(shape);
}

void Inboxes::add(uint64_t regionBytes) {
  GroupConfig compared = config_;
  compared.inboxBytes = inboxBytesFor(config_, regionBytes);
  std::list<Inbox> added;
  try {
    agree(mailbox_, compared, [&] {
      requireUsage(compared.inboxBytes <= kMaxInboxBytes, "the handle needs buffers of {} bytes, but the limit is {}.",
                   compared.inboxBytes, kMaxInboxBytes);
      added.emplace_back(compared.inboxBytes, regionBytes);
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
