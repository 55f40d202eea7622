// What a group asks of high throughput or low latency. Their calls are those of the handles that they make.
#pragma once

#include <memory>

#include "engine/core/group_plan.h"
#include "runtime/mailbox.h"

namespace laneway {

class Group;
class Handle;

// A handle's options, checked.
struct HandleShape {
  bool expertMajor;  // otherwise flat in high throughput, and rank-major in low latency
  int topk;
  int alignment;
  bool packed = false;  // low latency, expert-major
  // In high throughput.
  int maxTokens = 0;  // 0 takes the group's
  bool sourceColumns = false;
};

// One algorithm's plan and buffers, for one group. Making it allocates nothing and needs no GPU.
class Algorithm {
 public:
  virtual ~Algorithm() = default;

  virtual const GroupPlan& plan() const = 0;
  virtual size_t handleBytes(const HandleShape& shape) const = 0;

  // The last step of making the group. It may be collective.
  virtual void connect(const Communicator& /*comm*/, Mailbox& /*mailbox*/) {}
  // `memory` is the caller's, or null to take it from the group's pool. It may be collective.
  virtual std::unique_ptr<Handle> makeHandle(Group& group, const HandleShape& shape, const ncclEpTensor_t* memory) = 0;
  // The device memory that it holds beside the group's.
  virtual size_t bufferBytes() const { return 0; }
};

}  // namespace laneway
