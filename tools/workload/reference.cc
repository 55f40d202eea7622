#include "tools/workload/reference.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace laneway {
namespace {

std::vector<Choice> choicesOn(const Workload& workload, int rank, int home, int token) {
  const int local = workload.shape().localExperts();
  std::map<int, Choice> named;
  int column = 0;
  for (const int64_t id : workload.ids(home, token)) {
    const auto expert = static_cast<int>(id % local);
    if (workload.shape().rankOf(id) == rank)
      named.try_emplace(expert, Choice{expert, 0, column}).first->second.weight += workload.weight(home, token, column);
    ++column;
  }
  std::vector<Choice> choices;
  choices.reserve(named.size());
  for (const auto& [expert, choice] : named) choices.push_back(choice);
  return choices;
}

// The tokens that come to a rank, by home and then by token.
std::vector<ReceivedRow> arrivalsOn(const Workload& workload, int rank) {
  std::vector<ReceivedRow> rows;
  for (int home = 0; home < workload.shape().ranks; ++home) {
    for (int token = 0; token < workload.batch(home) && !workload.lost(home) && !workload.lost(rank); ++token) {
      if (auto choices = choicesOn(workload, rank, home, token); !choices.empty()) {
        rows.push_back({home, token, std::move(choices), rank});
      }
    }
  }
  return rows;
}

std::vector<int> rowsPerExpert(const std::vector<ReceivedRow>& rows, const Shape& shape) {
  std::vector<int> counts(shape.localExperts());
  for (const ReceivedRow& row : rows) {
    for (const Choice& choice : row.choices) ++counts[choice.expert];
  }
  return counts;
}

Received layOutFlat(std::vector<ReceivedRow> arrivals, const Shape& shape) {
  Received received;
  received.totalRows = static_cast<int>(arrivals.size());
  received.rowsAfterUpdate = rowsPerExpert(arrivals, shape);
  arrivals.resize(std::min(received.totalRows, shape.rowCapacity()));
  received.rowsAfterDispatch = rowsPerExpert(arrivals, shape);
  received.rows = std::move(arrivals);
  return received;
}

Received layOutByExpert(const std::vector<ReceivedRow>& arrivals, const Shape& shape) {
  const size_t capacity = shape.rowCapacity();
  std::vector<std::vector<ReceivedRow>> zones(shape.localExperts());
  for (size_t place = 0; place < arrivals.size(); ++place) {
    const ReceivedRow& arrival = arrivals[place];
    for (const Choice& choice : arrival.choices) {
      const int expert = arrival.maker * shape.localExperts() + choice.expert;
      zones[choice.expert].push_back(place < capacity ? ReceivedRow{arrival.home, arrival.token, {choice}, expert}
                                                      : ReceivedRow{});
    }
  }
  Received received;
  for (std::vector<ReceivedRow>& zone : zones) {
    const size_t unpadded = zone.size();
    while (zone.size() % shape.alignment != 0)
      zone.push_back({.written = shape.unusedRows != LANEWAY_UNUSED_ROWS_UNTOUCHED && !shape.packed});
    received.totalRows += static_cast<int>(zone.size());
    zone.resize(std::min(zone.size(), capacity - received.rows.size()));
    received.unpaddedRows.push_back(static_cast<int>(std::min(unpadded, zone.size())));
    received.offsets.push_back(static_cast<int>(received.rows.size()));
    received.rowsAfterUpdate.push_back(static_cast<int>(zone.size()));
    received.rows.insert(received.rows.end(), zone.begin(), zone.end());
  }
  received.rowsAfterDispatch = received.rowsAfterUpdate;
  return received;
}

// Low latency, expert-major: a column has a row of its own, unless the batch names its expert more often than it has
// room. All of a token's columns with that expert then share the row of the first.
int columnWithRow(const Workload& workload, int home, int token, int column) {
  const std::span ids = workload.ids(home, token);
  const auto first = static_cast<int>(std::ranges::find(ids, ids[column]) - ids.begin());
  return first != column && std::ranges::count(workload.ids(home), ids[column]) > workload.shape().tokens ? first
                                                                                                          : column;
}

// For low latency. A row's maker is its column.
Received layOutInBlocks(const Workload& workload, int rank) {
  const Shape& shape = workload.shape();
  Received received;
  received.rows.resize(shape.rowCapacity(), {.written = false});
  std::vector<int>& counts = received.rowsAfterDispatch;
  counts.resize(shape.expertMajor ? shape.localExperts() : shape.ranks);
  received.expertTokens = rowsPerExpert(arrivalsOn(workload, rank), shape);
  for (int home = 0; home < shape.ranks; ++home) {
    for (int token = 0; token < workload.batch(home) && !workload.lost(home) && !workload.lost(rank); ++token) {
      for (int column = 0; column < shape.topk; ++column) {
        const int64_t id = workload.ids(home, token)[column];
        if (shape.rankOf(id) != rank) continue;
        const int block = shape.expertMajor ? static_cast<int>(id) % shape.localExperts() : home;
        if (!shape.expertMajor || columnWithRow(workload, home, token, column) == column)
          received.rows[block * shape.blockRows() + counts[block]++] = {home, token, {}, column};
        if (!shape.expertMajor) break;
      }
    }
  }
  return received;
}

Received layOut(const Workload& workload, int rank) {
  const Shape& shape = workload.shape();
  if (shape.hasBlocks()) return layOutInBlocks(workload, rank);
  const std::vector<ReceivedRow> arrivals = arrivalsOn(workload, rank);
  Received received = shape.expertMajor ? layOutByExpert(arrivals, shape) : layOutFlat(arrivals, shape);
  received.expertTokens = rowsPerExpert(arrivals, shape);
  if (!shape.packed) return received;
  received.rowsAfterDispatch = received.unpaddedRows;
  received.sourceTokens.resize(shape.ranks);
  for (const ReceivedRow& arrival : arrivals) ++received.sourceTokens[arrival.home];
  return received;
}

void round(std::vector<float>& sum, const Shape& shape) {
  const ElementType type(shape.dtype);
  for (float& value : sum) value = type.round(value, shape.clip);
}

}  // namespace

const Choice* ReceivedRow::choiceIn(size_t column, const Shape& shape) const {
  if (!shape.sourceColumns || shape.expertMajor) return column < choices.size() ? &choices[column] : nullptr;
  const auto found = std::ranges::find(choices, static_cast<int>(column), &Choice::column);
  return found == choices.end() ? nullptr : &*found;
}

Reference::Reference(const Workload& workload) : workload_(workload.inSlots()) {
  const Shape& shape = workload_.shape();
  for (int home = 0; home < shape.ranks; ++home) makers_.emplace_back(workload.batch(home));
  for (int rank = 0; rank < shape.ranks; ++rank) {
    received_.push_back(layOut(workload_, rank));
    for (const ReceivedRow& row : received_.back().rows) {
      if (row.real()) makers_[row.home][row.token].push_back(row.maker);
    }
  }
}

Payload Reference::delivered(const ReceivedRow& row) const {
  const Shape& shape = workload_.shape();
  const RowData token = workload_.token(row.home, row.token);
  if (shape.quantizes()) return quantized(token.values, shape.dispatchedAs(), shape.roundScales);
  const std::span scales = workload_.scales(row.home, row.token);
  Payload payload{{token.bytes.begin(), token.bytes.end()}, {scales.begin(), scales.end()}};
  if (!shape.backward || !shape.weighsRows()) return payload;
  const ElementType type(shape.dtype);
  const float weight = workload_.rowWeight(row.home, row.token, row.maker);
  for (int index = 0; index < shape.hidden; ++index) {
    type.write(type.round(std::fma(token.values[index], weight, 0.0F)), &payload.token[index * type.bytes()]);
  }
  return payload;
}

Reference::Product Reference::rowWeightGradient(const ReceivedRow& row) const {
  const std::span gradient = workload_.token(row.home, row.token).values;
  const std::span forward = result(row).values;
  Product product;
  for (size_t index = 0; index < forward.size(); ++index) {
    const double term = double{gradient[index]} * forward[index];
    product = {product.value + term, product.size + std::abs(term)};
  }
  return product;
}

float Reference::weightGradient(int home, int token, int column) const {
  const Shape& shape = workload_.shape();
  const int64_t id = workload_.ids(home, token)[column];
  const std::vector<int>& kept = makers_[home][token];
  if (std::ranges::find(kept, shape.expertMajor ? id : shape.rankOf(id)) == kept.end()) return 0;
  return workload_.rowWeight(home, token, static_cast<int>(id));
}

std::vector<float> Reference::combined(int home, int token, std::span<const int> teams) const {
  const Shape& shape = workload_.shape();
  const auto withoutBlocks = [&] {
    return shape.sumsAtHome() ? sumByExpert(home, token) : sumByRank(home, token, teams);
  };
  std::vector<float> sum = shape.hasBlocks() || shape.weighsAtHome() ? sumByColumn(home, token) : withoutBlocks();
  round(sum, shape);
  return sum;
}

std::vector<float> Reference::combinedSizes(int home, int token) const {
  std::vector<float> sizes(workload_.shape().hidden);
  for (const int maker : makers_[home][token]) {
    const float weight = weightInSum(home, token, maker);
    std::ranges::transform(sizes, workload_.result(home, token, maker).values, sizes.begin(),
                           [&](float size, float term) { return size + std::abs(term * weight); });
  }
  return sizes;
}

float Reference::weightInSum(int home, int token, int maker) const {
  return workload_.shape().weighsAtHome() ? workload_.weight(home, token, maker) : 1;
}

std::vector<float> Reference::sumByColumn(int home, int token) const {
  const Shape& shape = workload_.shape();
  const std::vector<int>& kept = makers_[home][token];
  std::vector<float> sum(shape.hidden);
  for (int column = 0; column < shape.topk; ++column) {
    int maker = shape.expertMajor ? columnWithRow(workload_, home, token, column) : column;
    if (shape.packed) maker = static_cast<int>(workload_.ids(home, token)[column]);
    if (std::ranges::find(kept, maker) == kept.end()) continue;
    const std::span row = workload_.result(home, token, maker).values;
    const float weight = weightInSum(home, token, column);
    addThrough(shape.combinedAs, sum, row, weight);
  }
  return sum;
}

// An expert has one row, which stands at the first column that names it.
std::vector<float> Reference::sumByExpert(int home, int token) const {
  const Shape& shape = workload_.shape();
  std::vector<int> left = makers_[home][token];
  std::vector<float> sum(shape.hidden);
  for (const int64_t id : workload_.ids(home, token)) {
    const auto maker = static_cast<int>(id);
    if (std::erase(left, maker) != 0)
      addThrough(shape.combinedAs, sum, workload_.result(home, token, maker).values, weightOfRow(home, token, maker));
  }
  return sum;
}

float Reference::weightOfRow(int home, int token, int maker) const {
  return workload_.shape().weighted && !workload_.shape().backward ? workload_.rowWeight(home, token, maker) : 1;
}

std::vector<float> Reference::sumByRank(int home, int token, std::span<const int> teams) const {
  const auto teamOf = [&](int rank) { return teams.empty() ? 0 : teams[rank]; };
  const Shape& shape = workload_.shape();
  const auto ids = workload_.ids(home, token);
  std::vector<int> makers = makers_[home][token];
  if (shape.expertMajor) std::ranges::sort(makers, {}, [&](int expert) { return std::ranges::find(ids, expert); });
  std::map<int, std::map<int, std::vector<int>>> makersByTeamAndRank;
  for (const int maker : makers) {
    const int rank = shape.expertMajor ? maker / shape.localExperts() : maker;
    makersByTeamAndRank[teamOf(rank)][rank].push_back(maker);
  }
  std::vector<float> sum = sumInTeam(home, token, makersByTeamAndRank[teamOf(home)]);
  for (const auto& [team, makersByRank] : makersByTeamAndRank) {
    if (team == teamOf(home)) continue;
    std::vector<float> partial = sumInTeam(home, token, makersByRank);
    round(partial, shape);
    addThrough(LANEWAY_QUANT_NONE, sum, partial, 1);
  }
  return sum;
}

std::vector<float> Reference::sumInTeam(int home, int token,
                                        const std::map<int, std::vector<int>>& makersByRank) const {
  const Shape& shape = workload_.shape();
  std::vector<float> sum(shape.hidden);
  const auto addTerm = [&](std::span<const float> term, float weight) {
    addThrough(shape.combinedAs, sum, term, weight);
  };
  const auto weightOf = [&](int maker) { return weightOfRow(home, token, maker); };
  for (const auto& [rank, own] : makersByRank) {
    if (!shape.expertMajor || choicesOn(workload_, rank, home, token).size() == 1) {
      addTerm(workload_.result(home, token, own[0]).values, weightOf(own[0]));
      continue;
    }
    std::vector<float> partial(shape.hidden);
    for (const int maker : own)
      addThrough(LANEWAY_QUANT_NONE, partial, workload_.result(home, token, maker).values, weightOf(maker));
    round(partial, shape);
    addTerm(partial, 1);
  }
  return sum;
}

}  // namespace laneway
