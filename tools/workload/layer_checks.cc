// The half of Layer that compares its tensors with the reference.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "jit_templates/parameters.h"
#include "tools/workload/layer.h"

namespace laneway {
namespace {

constexpr double kUntouchedWeight = std::numeric_limits<double>::quiet_NaN();

// Equal bits, or both NaN.
bool same(double a, double b) {
  return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b) || (std::isnan(a) && std::isnan(b));
}

template <class Number>
void expectNumbers(const char* name, const DeviceTensor& tensor, const std::vector<Number>& wanted) {
  const std::vector<double> found = tensor.readNumbers();
  expect(found.size() == wanted.size(), "{} has {} entries, not {}", name, found.size(), wanted.size());
  for (size_t index = 0; index < found.size(); ++index) {
    expect(same(found[index], wanted[index]), "entry {} of {} is {}, not {}", index, name, found[index], wanted[index]);
  }
  expect(tensor.guardsIntact(), "memory beside {} was written", name);
}

}  // namespace

void OwnedSignal::expectSet(size_t parts) const {
  std::vector<int> wanted(flags.rows(), -1);
  std::iota(wanted.begin(), wanted.begin() + static_cast<ptrdiff_t>(parts), 0);
  expectNumbers("a signal's flags", flags, wanted);
}

void Layer::checkCounters(const CounterTensors& counters, const std::vector<int>& expertRows) const {
  const Shape& shape = workload().shape();
  expectNumbers("the row counters", counters.expertRows, expertRows);
  if (shape.hasBlocks()) return;
  expectNumbers("expert_offsets", counters.offsets,
                shape.expertMajor ? received().offsets : std::vector(shape.localExperts(), -1));
  expectNumbers("recv_total_counter", counters.total, std::vector{received().totalRows});
  if (!shape.packed) return;
  std::vector<int> ends = received().offsets;
  std::ranges::transform(ends, expertRows, ends.begin(), std::plus());
  expectNumbers("expert_ends", counters.ends, ends);
  expectNumbers("src_rank_counters", counters.sourceTokens, received().sourceTokens);
}

void Layer::checkUpdate() const {
  rank_.stream().synchronize();
  if (!workload().shape().lowLatency) checkCounters(updateCounters, received().rowsAfterUpdate);
}

// A row that is longer than its payload ends with zeros.
void Layer::checkRow(const char* name, size_t index, std::span<const char> bytes,
                     std::vector<char> Payload::* part) const {
  const ReceivedRow unused{.written = workload().shape().unusedRows == LANEWAY_UNUSED_ROWS_ALL};
  const ReceivedRow& row = index < received().rows.size() ? received().rows[index] : unused;
  if (!row.written) return expect(isPoison(bytes), "unused row {} of the {} was written", index, name);
  auto wanted = row.real() ? reference_->delivered(row).*part : std::vector<char>();
  wanted.resize(bytes.size());
  expect(std::memcmp(bytes.data(), wanted.data(), bytes.size()) == 0, "row {} of the {} is not token {} of rank {}",
         index, name, row.token, row.home);
}

void Layer::checkReceivedTokens() const {
  receivedTokens.readRows(
      [&](size_t index, std::span<const char> bytes) { checkRow("received tokens", index, bytes, &Payload::token); });
  expect(receivedTokens.guardsIntact(), "memory beside the received tokens was written");
}

void Layer::checkReceivedScales() const {
  const Shape& shape = workload().shape();
  std::vector<char> all;
  receivedScales.readRows(
      [&](size_t /*index*/, std::span<const char> bytes) { all.insert(all.end(), bytes.begin(), bytes.end()); });
  const size_t rows = all.empty() ? 0 : receivedScales.rows();
  const size_t element = elementBytesOf(receivedScales.get()->datatype);
  // Each block of column-major scales is transposed. Row-major ones are blocks of one row.
  size_t blockRows = shape.hasBlocks() ? shape.blockRows() : rows;
  if (!shape.columnMajorScales) blockRows = 1;
  for (size_t index = 0; index < rows; ++index) {
    std::vector<char> row(all.size() / rows);
    const char* first = &all[index / blockRows * blockRows * row.size() + index % blockRows * element];
    for (size_t at = 0; at < row.size(); at += element) std::memcpy(&row[at], first + at * blockRows, element);
    checkRow("received scales", index, row, &Payload::scales);
  }
  expect(receivedScales.guardsIntact(), "memory beside the received scales was written");
}

// What the received ids add to a slot's number on this rank.
int Layer::firstId() const {
  const Shape& shape = workload().shape();
  int first = 0;
  for (int rank = shape.attentionRanks; style_.globalIds && rank < rank_.index(); ++rank)
    first += shape.takesTables() ? shape.localExperts() : shape.expertsOn(rank);
  return first;
}

void Layer::checkRankMajorMetadata() const {
  const Shape& shape = workload().shape();
  std::vector<double> wantedIds;
  std::vector<double> wantedWeights;
  for (const ReceivedRow& row : received().rows) {
    for (int column = 0; column < shape.topk; ++column) {
      const int slot = row.real() ? static_cast<int>(reference_->workload().ids(row.home, row.token)[column]) : -1;
      wantedIds.push_back(shape.rankOf(slot) == rank_.index() ? firstId() + slot % shape.localExperts() : -1);
      wantedWeights.push_back(row.real() ? workload().weight(row.home, row.token, column) : kUntouchedWeight);
    }
  }
  expectNumbers("the received ids", receivedIds, wantedIds);
  expectNumbers("the received weights", receivedWeights, wantedWeights);
}

void Layer::checkReceivedMetadata() const {
  const Shape& shape = workload().shape();
  const size_t columns = shape.expertMajor ? 1 : shape.topk;
  std::vector<double> wantedIds;
  std::vector<double> wantedWeights;
  for (const ReceivedRow& row : received().rows) {
    for (size_t column = 0; column < columns; ++column) {
      const Choice* choice = row.choiceIn(column, shape);
      const double otherwise = row.written ? 0 : kUntouchedWeight;
      wantedIds.push_back(choice != nullptr ? firstId() + choice->expert : -1);
      wantedWeights.push_back(choice != nullptr ? choice->weight : otherwise);
    }
  }
  const bool marked = style_.unusedRowsMarked || shape.unusedRows == LANEWAY_UNUSED_ROWS_ALL;
  wantedIds.resize(receivedWeights.rows() * columns, marked ? -1 : kUntouchedId);
  wantedWeights.resize(wantedIds.size(), marked ? 0 : kUntouchedWeight);
  expectNumbers("the received weights", receivedWeights, wantedWeights);
  if (!shape.expertMajor) expectNumbers("the received ids", receivedIds, wantedIds);
}

// The order of the sum is the library's own, so this allows for its roundings.
void Layer::checkRowWeightGradients() const {
  const std::vector<double> found = receivedWeights.readNumbers();
  for (size_t index = 0; index < found.size(); ++index) {
    const bool used = index < received().rows.size();
    const auto wanted = used && received().rows[index].real() ? reference_->rowWeightGradient(received().rows[index])
                                                              : Reference::Product{};
    expect(used ? std::abs(found[index] - wanted.value) <= 1e-5 * wanted.size : std::isnan(found[index]),
           "the weight of row {} has the gradient {}, not {}", index, found[index], wanted.value);
  }
  expect(receivedWeights.guardsIntact(), "memory beside the weights' gradients was written");
}

void Layer::checkDispatch() const {
  rank_.stream().synchronize();
  checkReceivedTokens();
  checkReceivedScales();
  if (const size_t rows = style_.signalRows; rows != 0)
    dispatchSignal.expectSet(divideUp(received().rows.size(), rows));
  if (!hasExperts()) return;
  if (workload().shape().dispatchesBackward()) {
    if (workload().shape().weighted) checkRowWeightGradients();
    return expectNumbers("a backward dispatch's recv_total_counter", dispatchCounters.total, std::vector{-1});
  }
  if (!workload().shape().hasBlocks()) checkReceivedMetadata();
  if (workload().shape().layout() == NCCL_EP_LAYOUT_RANK_MAJOR) checkRankMajorMetadata();
  checkCounters(dispatchCounters, received().rowsAfterDispatch);
  if (style_.countsUnpadded) expectNumbers("unpadded_counters", dispatchCounters.unpadded, received().unpaddedRows);
}

void Layer::checkResultsUnchanged() const {
  results.readRows([&](size_t index, std::span<const char> bytes) {
    const bool real = index < received().rows.size() && received().rows[index].real();
    expect(real ? std::ranges::equal(bytes, reference_->result(received().rows[index]).bytes) : isPoison(bytes),
           "row {} of a combine's input was changed", index);
  });
}

void Layer::checkCombine() const {
  rank_.stream().synchronize();
  const ElementType type(workload().shape().dtype);
  combined.readRows([&](size_t token, std::span<const char> bytes) {
    const std::vector<float> wanted = reference_->combined(rank_.index(), static_cast<int>(token), rank_.teams);
    for (size_t index = 0; index < wanted.size(); ++index) {
      const float found = type.read(&bytes[index * type.bytes()]);
      expect(same(found, wanted[index]), "element {} of combined token {} is {}, not {}", index, token, found,
             wanted[index]);
    }
  });
  expect(combined.guardsIntact(), "memory beside the combined tokens was written");
  if (style_.resultsInWindow) checkResultsUnchanged();
  if (!workload().shape().backward) return;
  const int topk = workload().shape().topk;
  std::vector<float> wanted(weightGradients.rows() * topk);
  for (int index = 0; index < std::ssize(wanted); ++index)
    wanted[index] = reference_->weightGradient(rank_.index(), index / topk, index % topk);
  expectNumbers("the weights' gradients", weightGradients, wanted);
}

void Layer::checkAll() const {
  checkUpdate();
  checkDispatch();
  checkCombine();
}

void Layer::run(const OwnedHandle& handle) const {
  rank_.meet();
  queueAll(handle);
  checkAll();
}

}  // namespace laneway
