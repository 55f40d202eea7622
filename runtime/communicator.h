// An NCCL communicator whose calls end by a timeout, whether it is blocking or not.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "runtime/deadline.h"
#include "runtime/nccl_api.h"

namespace laneway {

// A call that times out stays inside NCCL, which may go on using whatever it was given. The communicator is then
// stuck: it refuses further calls, and all that it knows of must be leaked. Copies are stuck together.
class Communicator {
 public:
  // A peer may be writing a checkpoint or compiling its model.
  static constexpr Duration kUsualTimeout = std::chrono::minutes(30);

  explicit Communicator(ncclComm_t comm, Duration timeout = kUsualTimeout) : comm_(comm), timeout_(timeout) {}

  ncclComm_t get() const { return comm_; }
  Duration timeout() const { return timeout_; }
  bool stuck() const { return *stuck_; }
  // The same timeout and fate for a communicator that was split from this one.
  Communicator child(ncclComm_t split) const;

  // It must own all that it gives NCCL a pointer to, which is then kept for as long as NCCL may use it.
  using Call = std::function<ncclResult_t(ncclComm_t)>;

  // Makes the call, and waits until NCCL has finished it. `action` completes "cannot ...".
  void run(std::string_view action, const Call& call) const;
  // The same for a destructor. It logs a failure, and returns false.
  bool tryRun(std::string_view action, const Call& call) const noexcept;
  // Waits for what a non-blocking communicator is still doing.
  void settle(std::string_view action) const;
  void destroy() const noexcept;

  // Makes it stuck, and fails. `why` is a clause.
  [[noreturn]] void abandon(std::string_view action, std::string_view why) const;

 private:
  void requireFree(std::string_view action) const;
  ncclResult_t callBy(const Deadline& deadline, std::string_view action, const Call& call) const;
  ncclResult_t settleBy(const Deadline& deadline, std::string_view action) const;
  [[noreturn]] void timeOut(std::string_view action) const;

  ncclComm_t comm_;
  Duration timeout_;
  std::shared_ptr<bool> stuck_ = std::make_shared<bool>(false);
};

}  // namespace laneway
