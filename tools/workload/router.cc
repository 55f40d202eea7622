#include "tools/workload/router.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace laneway {

Router::Router(const Shape& shape, std::mt19937_64& random) : shape_(shape), random_(random), experts_(shape.experts) {
  std::iota(experts_.begin(), experts_.end(), 0);
  if (shape.skew == 0) return;
  constexpr double kLargestWeight = 0x1p40;
  starts_.push_back(0);
  for (int place = 0; place < shape.experts; ++place) {
    std::swap(experts_[place], experts_[place + random_() % (shape.experts - place)]);
    starts_.push_back(starts_.back() +
                      static_cast<uint64_t>(std::ceil(kLargestWeight / std::pow(place + 1, shape.skew))));
  }
}

std::vector<int64_t> Router::nextBatch() {
  std::vector<int64_t> ids;
  for (int token = 0; token < shape_.tokens; ++token) starts_.empty() ? drawEvenly(ids) : drawSkewed(ids);
  return ids;
}

void Router::drawEvenly(std::vector<int64_t>& ids) {
  for (int column = 0; column < shape_.topk; ++column) {
    std::swap(experts_[column], experts_[column + random_() % (shape_.experts - column)]);
    ids.push_back(experts_[column]);
  }
}

// A number is drawn among those that are left, and then steps over the ones of the experts that have been taken.
void Router::drawSkewed(std::vector<int64_t>& ids) {
  const auto weightAt = [&](size_t place) { return starts_[place + 1] - starts_[place]; };
  std::vector<size_t> taken;
  uint64_t left = starts_.back();
  for (int column = 0; column < shape_.topk; ++column) {
    uint64_t number = random_() % left;
    for (const size_t place : taken) number += starts_[place] <= number ? weightAt(place) : 0;
    const size_t place = std::ranges::upper_bound(starts_, number) - starts_.begin() - 1;
    taken.insert(std::ranges::upper_bound(taken, place), place);
    left -= weightAt(place);
    ids.push_back(experts_[place]);
  }
}

}  // namespace laneway
