// A group's kernels, loaded.
#pragma once

#include <array>

#include "engine/cubins.h"
#include "runtime/device.h"

namespace laneway {

// All loading happens in the constructor: later it would use up a peer's timeout, or deadlock on its spinning kernel.
class Kernels {
 public:
  Kernels(const KernelSpec& spec, const DeviceLimits& device, const Cubins& cubins);

  const Kernel& route() const { return route_; }
  // A dispatch `computes` if it quantizes or weighs.
  const Kernel& dispatch(bool computes, Pass pass = kForward) const { return dispatch_[pass][computes ? 1 : 0]; }
  const Kernel& combine(FormatId format, Pass pass = kForward) const {
    return combine_[pass][static_cast<int>(format)];
  }
  const Kernel& maskUpdate() const { return maskUpdate_; }
  const Kernel& maskClean() const { return maskClean_; }
  const Kernel& leave() const { return leave_; }

  // The programs that were not in the cache.
  int compiledPrograms() const { return compiledPrograms_; }

 private:
  Kernel route_;
  PerPass<std::array<Kernel, 2>> dispatch_;
  PerPass<std::array<Kernel, kPlainFormats + 1>> combine_;
  Kernel maskUpdate_;
  Kernel maskClean_;
  Kernel leave_;
  int compiledPrograms_ = 0;
};

}  // namespace laneway
