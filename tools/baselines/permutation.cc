#include "tools/baselines/permutation.h"

#include <algorithm>

namespace laneway {
namespace {

// The indices of a rank's real rows, by home.
std::vector<std::vector<size_t>> rowsByHome(const Reference& reference, int rank) {
  std::vector<std::vector<size_t>> byHome(reference.workload().shape().ranks);
  const std::vector<ReceivedRow>& rows = reference.received(rank).rows;
  for (size_t index = 0; index < rows.size(); ++index) {
    if (rows[index].real()) byHome[rows[index].home].push_back(index);
  }
  return byHome;
}

}  // namespace

Runs reversed(const Runs& runs) {
  Runs back = runs;
  for (size_t sender = 0; sender < runs.size(); ++sender) {
    for (size_t receiver = 0; receiver < runs.size(); ++receiver) {
      const Run& run = runs[sender][receiver];
      back[receiver][sender] = {.from = run.to, .to = run.from, .rows = run.rows};
    }
  }
  return back;
}

Permutation::Permutation(const Reference& reference, int rank) {
  const Shape& shape = reference.workload().shape();
  runs.assign(shape.ranks, std::vector<Run>(shape.ranks));
  std::vector<size_t> sentRows(shape.ranks);
  for (int receiver = 0; receiver < shape.ranks; ++receiver) {
    const auto byHome = rowsByHome(reference, receiver);
    size_t end = 0;
    for (int home = 0; home < shape.ranks; ++home) {
      const std::vector<size_t>& rows = byHome[home];
      const size_t to = shape.expertMajor || rows.empty() ? end : rows[0];
      runs[home][receiver] = {.from = sentRows[home], .to = to, .rows = rows.size()};
      end = to + rows.size();
      sentRows[home] += rows.size();
      mostRows = std::max({mostRows, end, sentRows[home]});
      if (receiver == rank && shape.expertMajor) finalRows.insert(finalRows.end(), rows.begin(), rows.end());
    }
    for (const size_t row : byHome[rank]) sent.push_back(reference.received(receiver).rows[row]);
  }
}

}  // namespace laneway
