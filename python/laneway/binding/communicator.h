// An NCCL communicator of the binding's own, whose making and freeing end by a deadline.
#pragma once

#include <nccl.h>

#include <functional>
#include <memory>

#include "runtime/deadline.h"
#include "runtime/device.h"

namespace laneway::python {

class OwnCommunicator {
 public:
  OwnCommunicator(int device, Duration timeout) : device_(device), timeout_(timeout) {}

  ncclUniqueId makeId() const;
  // Collective.
  void connect(const ncclUniqueId& id, int ranks, int rank);
  // Waits for no other rank. ncclCommDestroy would, and in vain for one that has failed or died.
  void close();

  ncclComm_t get() const { return comm_; }
  CUcontext context() const { return device_.context(); }
  int ranks() const { return ranks_; }

 private:
  // `call` must own all that it touches, since one that is late goes on.
  void run(const char* verb, std::function<ncclResult_t()> call) const;

  Device device_;
  Duration timeout_;
  ncclComm_t comm_ = nullptr;
  int ranks_ = 0;
};

}  // namespace laneway::python
