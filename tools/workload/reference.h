// What dispatch and combine must give, worked out in the plainest way. Every test and the benchmark check against it.
#pragma once

#include <map>
#include <vector>

#include "tools/workload/quantization.h"
#include "tools/workload/workload.h"

namespace laneway {

// A local expert that a token names, with its weight.
struct Choice {
  int expert;
  float weight;
  int column = 0;  // the first that names it
};

// A received row. Padding, and the place of a dropped token in a zone, have no home and read as zeros.
struct ReceivedRow {
  int home = -1;
  int token = 0;
  std::vector<Choice> choices{};  // high throughput: ascending; expert-major has one
  int maker = 0;                  // tells the token's rows apart
  bool written = true;            // low latency leaves gaps alone

  bool real() const { return home >= 0; }
  // What a flat row lists in a column, or null.
  const Choice* choiceIn(size_t column, const Shape& shape) const;
};

// What one rank receives.
struct Received {
  std::vector<ReceivedRow> rows;  // cut at the capacity
  int totalRows = 0;
  std::vector<int> expertTokens;       // without padding, before any are dropped
  std::vector<int> rowsAfterUpdate;    // `expert_counters`
  std::vector<int> rowsAfterDispatch;  // the same without dropped flat rows; rank-major: `src_rank_counters`
  std::vector<int> offsets;
  std::vector<int> unpaddedRows;
  std::vector<int> sourceTokens;  // packed
};

class Reference {
 public:
  explicit Reference(const Workload& workload);

  // It has slots in place of ids.
  const Workload& workload() const { return workload_; }
  const Received& received(int rank) const { return received_[rank]; }

  // A real row and its scales as a dispatch leaves them.
  Payload delivered(const ReceivedRow& row) const;

  // The gradient of a real row's weight, and the size of the numbers that it is summed from.
  struct Product {
    double value = 0;
    double size = 0;
  };
  Product rowWeightGradient(const ReceivedRow& row) const;

  // The experts' result that lies in a real row.
  RowData result(const ReceivedRow& row) const { return workload_.result(row.home, row.token, row.maker); }

  // `teams` has each rank's team, or is empty if there is only one.
  std::vector<float> combined(int home, int token, std::span<const int> teams) const;
  // For each element, the sum of the sizes of its terms. It bounds what another order of the sum can change.
  std::vector<float> combinedSizes(int home, int token) const;
  // What a plain combine multiplies a real row with.
  float weightInSum(int home, int token, int maker) const;
  // What a backward combine returns for a column.
  float weightGradient(int home, int token, int column) const;

 private:
  float weightOfRow(int home, int token, int maker) const;
  std::vector<float> sumByRank(int home, int token, std::span<const int> teams) const;
  std::vector<float> sumInTeam(int home, int token, const std::map<int, std::vector<int>>& makersByRank) const;
  std::vector<float> sumByExpert(int home, int token) const;
  std::vector<float> sumByColumn(int home, int token) const;

  Workload workload_;
  std::vector<Received> received_;
  // [home][token]: the makers of the rows that were kept.
  std::vector<std::vector<std::vector<int>>> makers_;
};

}  // namespace laneway
