#include "tools/baselines/permuting.h"

#include <optional>

#include "tools/baselines/loose_checks.h"
#include "tools/baselines/row_kernels.h"
#include "tools/workload/layer.h"

namespace laneway {
namespace {

DeviceTensor rowTensor(const Rank& rank, const Shape& shape, size_t rows) {
  return {rank.stream(), shape.dtype, {rows, static_cast<size_t>(shape.hidden)}};
}

std::vector<Fan::Tie> tiesOfTokens(const Reference& reference, const std::vector<ReceivedRow>& sent) {
  std::vector<Fan::Tie> ties;
  ties.reserve(sent.size());
  for (const ReceivedRow& row : sent)
    ties.push_back(
        {static_cast<size_t>(row.token), ties.size(), reference.weightInSum(row.home, row.token, row.maker)});
  return ties;
}

// A rank's own tokens, on their way to rows that are sorted by receiver and back.
class Permuting : public Contender {
 protected:
  Permuting(const Rank& ownRank, const Reference& ownReference, int dispatchSms, int combineSms)
      : rank(ownRank),
        reference(ownReference),
        shape(reference.workload().shape()),
        permutation(reference, rank.index()),
        spread(BaselineKernel::copying(rank.device(), "spread", dispatchSms)),
        sum(BaselineKernel::summing(rank.device(), shape.dtype, combineSms)),
        tokens_(rowTensor(rank, shape, reference.workload().batch(rank.index()))),
        combined_(rowTensor(rank, shape, tokens_.rows())),
        fan_(rank.stream(), tokens_.rows(), shape.rowBytes(), tiesOfTokens(reference, permutation.sent)) {
    writeTokens(tokens_, reference.workload(), rank.index());
  }

  void permute(const DeviceTensor& sorted) const { fan_.run(spread, tokens_.data(), sorted.data()); }
  void unpermute(const DeviceTensor& sorted) const { fan_.run(sum, sorted.data(), combined_.data()); }
  void checkSums() const { checkSumsLoosely(combined_, reference, rank.index()); }

  const Rank& rank;
  const Reference& reference;
  const Shape& shape;
  const Permutation permutation;
  const BaselineKernel spread;
  const BaselineKernel sum;

 private:
  DeviceTensor tokens_;
  DeviceTensor combined_;
  Fan fan_;
};

class CopyFloor : public Permuting {
 public:
  CopyFloor(const Rank& ownRank, const Reference& ownReference, int dispatchSms, int combineSms)
      : Permuting(ownRank, ownReference, dispatchSms, combineSms),
        rows_(rowTensor(rank, shape, permutation.sent.size())) {}

  void queue(Step step) override { step == kDispatchStep ? permute(rows_) : unpermute(rows_); }

  void check(Step step) override {
    if (step == kCombineStep) return checkSums();
    writeResults(rows_, reference, checkRowsLoosely(rows_, reference.workload(), permutation.sent));
  }

 private:
  DeviceTensor rows_;
};

class Exchanging : public Permuting {
 public:
  Exchanging(const Rank& ownRank, const Reference& ownReference, int sms, const MakeAllToAll& makeAllToAll)
      : Permuting(ownRank, ownReference, sms, sms),
        allToAll_(makeAllToAll(permutation.mostRows, shape.rowBytes())),
        sendOut_(allToAll_->prepare(permutation.runs)),
        sendBack_(allToAll_->prepare(reversed(permutation.runs))) {
    if (shape.expertMajor) byExpert_ = std::make_unique<ByExpert>(*this);
  }

  void queue(Step step) override {
    if (step == kDispatchStep) {
      permute(allToAll_->send);
      sendOut_();
      if (byExpert_) byExpert_->fan.run(spread, allToAll_->receive.data(), byExpert_->rows.data());
    } else {
      if (byExpert_) byExpert_->fan.run(sum, byExpert_->rows.data(), allToAll_->send.data());
      sendBack_();
      unpermute(allToAll_->receive);
    }
  }

  void check(Step step) override {
    allToAll_->checkCompleted();
    if (step == kCombineStep) return checkSums();
    // Frameworks pad in another kernel, so padding stays as it was.
    std::vector<ReceivedRow> wanted = reference.received(rank.index()).rows;
    for (ReceivedRow& row : wanted) row.written = row.real();
    const auto found = checkRowsLoosely(byExpert_ ? byExpert_->rows : allToAll_->receive, reference.workload(), wanted);
    writeResults(byExpert_ ? byExpert_->rows : allToAll_->send, reference, found);
  }

 private:
  // The second permute of the expert-major layouts.
  struct ByExpert {
    explicit ByExpert(const Exchanging& owner)
        : rows(rowTensor(owner.rank, owner.shape, owner.reference.received(owner.rank.index()).rows.size())),
          fan(owner.rank.stream(), owner.permutation.finalRows.size(), owner.shape.rowBytes(),
              oneToOne(owner.permutation.finalRows)) {}

    DeviceTensor rows;
    Fan fan;
  };

  static std::vector<Fan::Tie> oneToOne(const std::vector<size_t>& rows) {
    std::vector<Fan::Tie> ties;
    ties.reserve(rows.size());
    for (const size_t row : rows) ties.push_back({ties.size(), row});
    return ties;
  }

  std::unique_ptr<AllToAll> allToAll_;
  std::function<void()> sendOut_;
  std::function<void()> sendBack_;
  std::unique_ptr<ByExpert> byExpert_;
};

}  // namespace

std::unique_ptr<Contender> copyFloor(const Rank& rank, const Reference& reference, int dispatchSms, int combineSms) {
  return std::make_unique<CopyFloor>(rank, reference, dispatchSms, combineSms);
}

std::unique_ptr<Contender> permuteAndExchange(const Rank& rank, const Reference& reference, int sms,
                                              const MakeAllToAll& makeAllToAll) {
  return std::make_unique<Exchanging>(rank, reference, sms, makeAllToAll);
}

}  // namespace laneway
