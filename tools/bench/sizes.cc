#include "tools/bench/sizes.h"

#include <algorithm>
#include <cstring>

#include "tools/baselines/all_to_all.h"
#include "tools/workload/owners.h"

namespace laneway {
namespace {

// Each segment has one row for each rank.
class EvenExchange : public Contender {
 public:
  EvenExchange(const Rank& rank, std::unique_ptr<AllToAll> allToAll) : rank_(rank), allToAll_(std::move(allToAll)) {
    const size_t ranks = rank.ranks();
    Runs runs(ranks);
    for (size_t sender = 0; sender < ranks; ++sender) {
      for (size_t receiver = 0; receiver < ranks; ++receiver)
        runs[sender].push_back({.from = receiver, .to = sender, .rows = 1});
    }
    exchange_ = allToAll_->prepare(runs);
    allToAll_->send.writeRows([&](size_t receiver, std::span<char> bytes) { fill(bytes, rank.index(), receiver); });
  }

  void queue(Step /*step*/) override { exchange_(); }

  void check(Step /*step*/) override {
    allToAll_->checkCompleted();
    allToAll_->receive.readRows([&](size_t sender, std::span<const char> bytes) {
      std::vector<char> wanted(bytes.size());
      fill(wanted, sender, rank_.index());
      expect(std::ranges::equal(bytes, wanted), "the bytes from rank {} are wrong", sender);
    });
    expect(allToAll_->receive.guardsIntact(), "memory beside the receive segment was written");
  }

 private:
  // No two words of an exchange are alike.
  static void fill(std::span<char> bytes, uint64_t sender, uint64_t receiver) {
    for (uint64_t at = 0; at < bytes.size(); at += sizeof(at)) {
      const uint64_t word = (sender << 52 | receiver << 40 | at) * 0x9E3779B97F4A7C15;
      std::memcpy(&bytes[at], &word, sizeof(word));
    }
  }

  const Rank& rank_;
  std::unique_ptr<AllToAll> allToAll_;
  std::function<void()> exchange_;
};

}  // namespace

SizeResult runSize(const Rank& rank, size_t bytes, int sms, const BenchOptions& options) {
  SizeResult result{bytes, sms};
  const auto add = [&](const Entrant& entrant, const auto& make) {
    result.scores.push_back(scoreBaseline(rank, entrant, {kDispatchStep}, options.rounds,
                                          [&](Score&) { return std::make_unique<EvenExchange>(rank, make()); }));
  };
  if (options.baselines.allToAll) add(allToAllEntrant(), [&] { return ncclAllToAll(rank, rank.ranks(), bytes); });
  if (options.baselines.oneSided)
    add(oneSidedEntrant(), [&] { return oneSidedAllToAll(rank, rank.ranks(), bytes, sms); });
  return result;
}

}  // namespace laneway
