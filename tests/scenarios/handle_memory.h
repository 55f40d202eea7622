// A caller's memory for one handle.
#pragma once

#include <random>

#include "tests/scenarios/common.h"

namespace laneway {

// It starts with random bytes, as a framework's allocator leaves it.
class HandleMemory : public DeviceTensor {
 public:
  HandleMemory(const Trial& trial, const OwnedGroup& group, const Shape& shape, ncclComm_t windowOf = nullptr)
      : DeviceTensor(trial.rank.stream(), ncclUint8, {bytesFor(group, shape)}, windowOf),
        trial_(trial),
        random_(trial.seed) {
    scramble();
  }

  void scramble() {
    writeRows([&](size_t /*row*/, std::span<char> bytes) { bytes[0] = static_cast<char>(random_()); });
  }

  // Collective.
  void moveTo(const HandleMemory& other) {
    trial_.rank.meet();
    trial_.rank.stream().copy(other.data(), data(), rows());
    scramble();
  }

  std::vector<char> bytes() const {
    std::vector<char> all;
    readRows([&](size_t /*row*/, std::span<const char> bytes) { all.push_back(bytes[0]); });
    return all;
  }

 private:
  static size_t bytesFor(const OwnedGroup& group, const Shape& shape) {
    size_t bytes = 0;
    expectSuccess(ncclEpHandleMemSize(group.get(), shape.layout(), nullptr, &bytes, shape.topk));
    return bytes;
  }

  const Trial& trial_;
  std::mt19937_64 random_;
};

}  // namespace laneway
