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

class Tray {
 public:
  Tray(const Tiling& tiling, const Trays& trays, char* start) : tiling_(tiling), trays_(trays), tile_(start) {}
  Tray(const PipePlan& plan, int index) : Tray(plan.tiling, plan.trays, Lane::room() + index * plan.trays.bytes) {}

  // The tray of a bundle's job, if this is that of its first.
  Tray of(int job) const { return {tiling_, trays_, tile_ + job * trays_.bytes}; }

  char* tile() const { return tile_; }
  char* spare() const { return tile_ + trays_.rowsBytes; }
  // A dispatch has the rest of the record in the spare room.
  char* scales() const { return spare(); }
  float* weights() const { return reinterpret_cast<float*>(spare() + (tiling_.weightsOffset - tiling_.tileBytes)); }
  int32_t* columns() const { return reinterpret_cast<int32_t*>(tile_ + trays_.listOffset); }
  WeightedRow* rows() const { return reinterpret_cast<WeightedRow*>(tile_ + trays_.listOffset); }

 private:
  const Tiling& tiling_;
  const Trays& trays_;
  char* tile_;
};

}  // namespace laneway::ht
