// Where rows go when a framework moves them with an all-to-all.
#pragma once

#include <cstddef>
#include <vector>

#include "tools/workload/reference.h"

namespace laneway {

// The rows that one rank sends to another, and where they lie on each.
struct Run {
  size_t from = 0;
  size_t to = 0;
  size_t rows = 0;
};

// [sender][receiver]
using Runs = std::vector<std::vector<Run>>;

Runs reversed(const Runs& runs);

// One rank's part. It sorts its rows by receiver, sends them, and in the expert-major layouts sorts what has come.
struct Permutation {
  Permutation(const Reference& reference, int rank);

  Runs runs;
  size_t mostRows = 0;  // that any rank sends or receives
  std::vector<ReceivedRow> sent;
  std::vector<size_t> finalRows;  // of each row that has come; empty if it already lies there
};

}  // namespace laneway
