// Seeded routing.
#pragma once

#include <random>
#include <vector>

#include "tools/workload/workload.h"

namespace laneway {

// Draws the ids of one rank's batch after the other. Each token has distinct experts. With a skew, all ranks favour the
// same ones, which lie anywhere.
class Router {
 public:
  Router(const Shape& shape, std::mt19937_64& random);
  std::vector<int64_t> nextBatch();

 private:
  void drawEvenly(std::vector<int64_t>& ids);
  void drawSkewed(std::vector<int64_t>& ids);

  const Shape& shape_;
  std::mt19937_64& random_;
  std::vector<int64_t> experts_;
  std::vector<uint64_t> starts_;  // with a skew, each of `experts_` owns the numbers from its start to the next
};

}  // namespace laneway
