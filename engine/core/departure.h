// How a rank leaves its group, and hears on the host that a peer has left.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "jit_templates/parameters.h"
#include "runtime/communicator.h"
#include "runtime/device.h"
#include "runtime/roommates.h"
#include "runtime/stream.h"

namespace laneway {

class Group;

class Departure {
 public:
  explicit Departure(const Group& group);

  void noteLaunch(const Kernel& kernel, bool captured);
  // The peers hear of it if this rank leaves before its next launch.
  void noteRefusal(Operation operation) { refused_ = operation; }

  // Waits for the GPU, says farewell, and waits for the peers that are writing this rank's tensors. Fails if any of
  // that times out, and nothing of the group may be freed then.
  void leave(const Communicator& comm, Roommates& roommates);

  // A clause that says why some peer makes no more calls, if there is one.
  std::optional<std::string> peerThatLeft();

 private:
  bool ownKernelsEnd(const Deadline& deadline);
  void sayFarewell(const Deadline& deadline);
  void awaitWriters();
  std::span<const uint64_t> read(const void* words, size_t count, const Deadline& deadline);
  void finish(const Deadline& deadline);
  const Stream& stream();

  const Group& group_;
  HostMemory words_;
  std::optional<Stream> stream_;  // made when needed, since streams share few hardware queues
  uint64_t launchedLanes_ = 0;
  bool captured_ = false;
  Operation refused_ = Operation::kNone;
};

}  // namespace laneway
