// The piece of shared memory through which a worker moves one job.
#pragma once

#include "jit_templates/ht/pipe.cuh"

namespace laneway::ht {

// For `gather` and the quantizers, to and from shared memory.
inline auto storingAt(char* start) {
  return [start]<class Word>(uint32_t offset, const Word& word) { *reinterpret_cast<Word*>(start + offset) = word; };
}
inline auto loadingAt(const char* start) {
  return [start](uint32_t offset) { return *reinterpret_cast<const hw::Vector*>(start + offset); };
}

class Slot {
 public:
  Slot(const Tiling& tiling, const Slots& slots, char* start) : tiling_(tiling), slots_(slots), tile_(start) {}
  Slot(const PipePlan& plan, int index) : Slot(plan.tiling, plan.slots, Lane::room() + index * plan.slots.bytes) {}

  // The slot of a bundle's job, if this is that of its first.
  Slot of(int job) const { return {tiling_, slots_, tile_ + job * slots_.bytes}; }

  char* tile() const { return tile_; }
  char* spare() const { return tile_ + slots_.rowsBytes; }
  // A dispatch has the rest of the record in the spare room.
  char* scales() const { return spare(); }
  float* weights() const { return reinterpret_cast<float*>(spare() + (tiling_.weightsOffset - tiling_.tileBytes)); }
  int32_t* columns() const { return reinterpret_cast<int32_t*>(tile_ + slots_.listOffset); }
  WeightedRow* rows() const { return reinterpret_cast<WeightedRow*>(tile_ + slots_.listOffset); }

 private:
  const Tiling& tiling_;
  const Slots& slots_;
  char* tile_;
};

}  // namespace laneway::ht
