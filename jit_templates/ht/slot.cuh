// The piece of shared memory through which a worker moves one job.
#pragma once

#include "jit_templates/ht/lane.cuh"

namespace laneway::ht {

inline char* firstSlot() { return hw::sharedMemory() + kSharedStateBytes; }

class Slot {
 public:
  Slot(const Tiling& tiling, const Slots& slots, int index)
      : tiling_(tiling), slots_(slots), tile_(firstSlot() + index * slots.bytes) {}
  Slot(const PipePlan& plan, int index) : Slot(plan.tiling, plan.slots, index) {}

  char* tile() const { return tile_; }
  char* scales() const { return tile_ + tiling_.tileBytes; }
  float* weights() const { return reinterpret_cast<float*>(tile_ + tiling_.weightsOffset); }
  char* spare() const { return tile_ + slots_.rowsBytes; }
  int32_t* columns() const { return reinterpret_cast<int32_t*>(tile_ + slots_.listOffset); }
  Term* terms() const { return reinterpret_cast<Term*>(tile_ + slots_.listOffset); }

 private:
  const Tiling& tiling_;
  const Slots& slots_;
  char* tile_;
};

}  // namespace laneway::ht
