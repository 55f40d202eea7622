// The windows through which a low-latency group's rows pass. Their size depends on the handles.
#pragma once

#include <list>

#include "engine/ll/buffer_plan.h"
#include "runtime/mailbox.h"

namespace laneway::ll {

// An inbox is never freed or laid out anew, and a shape always gets the first that fits. So growth leaves older handles
// and graphs valid, and they agree with the peers' newer ones.
class Inboxes {
 public:
  // Collective and blocking if `rdma_buffer_size` is set.
  Inboxes(const GroupConfig& config, Communicator comm, Mailbox& mailbox);

  // Collective and blocking if no inbox fits yet.
  InboxLayout fitting(const HandleShape& shape);

  size_t bytes() const;

 private:
  struct Inbox {
    Inbox(size_t bytes, uint64_t region, uint32_t banksHeld) : window(bytes), regionBytes(region), banks(banksHeld) {}
    Window window;
    uint64_t regionBytes;
    uint32_t banks;
  };

  void add(uint64_t regionBytes, uint32_t banks);

  const GroupConfig& config_;
  Communicator comm_;
  Mailbox& mailbox_;
  std::list<Inbox> inboxes_;
};

}  // namespace laneway::ll
