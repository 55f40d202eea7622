#include "tools/baselines/paced_copy.h"

#include <algorithm>
#include "runtime/error.h"

#include "engine/core/offsets.h"
#include "tools/workload/owners.h"

namespace laneway {
namespace {

// Enough that only the link bounds a copy.
constexpr int kBlocks = 6;
constexpr uint32_t kPieceBytes = 4 << 10;

char byteOfPiece(size_t piece) { return static_cast<char>(piece % 251); }

class LinkFloor : public Contender {
 public:
  LinkFloor(const Rank& rank, const Pacing& pacing, const PerStep<size_t>& bytes)
      : copies_(rank, pacing, std::ranges::max(bytes)), bytes_(bytes) {}

  void queue(Step step) override { copies_.queueStores(bytes_[step]); }
  void check(Step step) override { copies_.check(bytes_[step]); }

 private:
  PacedCopies copies_;
  PerStep<size_t> bytes_;
};

}  // namespace

PacedCopies::PacedCopies(const Rank& rank, const Pacing& pacing, size_t mostBytes)
    : rank_(rank),
      copy_(BaselineKernel::copying(rank.device(), "paced_copy", kBlocks, pacing)),
      chain_(BaselineKernel::copying(rank.device(), "paced_chain", kBlocks, pacing)),
      source_(rank.stream(), ncclUint8, {mostBytes / kPieceBytes + 1, kPieceBytes}),
      target_(rank.stream(), ncclUint8, {source_.rows(), kPieceBytes}),
      clocks_(upload(rank.stream(), std::vector<LinkClocks>(1))) {
  requireUsage(copy_.sharedBytes > size_t{baselines::kCopyWarps} * kPieceBytes,
               "this GPU has too little shared memory for the scale model's paced copies.");
  source_.writeRows([](size_t piece, std::span<char> bytes) { std::ranges::fill(bytes, byteOfPiece(piece)); });
  const baselines::PacedEnd own{source_.data(), target_.data(), reinterpret_cast<LinkClocks*>(clocks_.get())};
  std::vector<baselines::PacedEnd> ends;
  for (const auto& theirs : rank.gather(std::vector{own})) ends.push_back(theirs[0]);
  ends_ = upload(rank.stream(), ends);
}

size_t PacedCopies::inWholePieces(size_t bytes) { return roundUp(bytes, kPieceBytes); }

void PacedCopies::queueCopy(size_t bytes, bool loads) const {
  baselines::PacedCall call{reinterpret_cast<const baselines::PacedEnd*>(ends_.get()), rank_.index(), rank_.ranks(),
                            static_cast<uint32_t>(inWholePieces(bytes) / kPieceBytes), kPieceBytes,   loads};
  copy_.launch(&call, sizeof(call), copy_.sharedBytes, rank_.stream().get());
}

void PacedCopies::queueChain(uint32_t loads) const {
  baselines::PacedCall call{reinterpret_cast<const baselines::PacedEnd*>(ends_.get()),
                            rank_.index(),
                            rank_.ranks(),
                            loads,
                            kVectorBytes,
                            /*loads=*/true};
  chain_.launch(&call, sizeof(call), chain_.sharedBytes, rank_.stream().get());
}

void PacedCopies::check(size_t bytes) const {
  target_.readRows([&](size_t piece, std::span<const char> found) {
    expect(piece * kPieceBytes >= bytes || std::ranges::count(found, byteOfPiece(piece)) == kPieceBytes,
           "piece {} of a paced copy is wrong", piece);
  });
  target_.poison();
}

std::unique_ptr<Contender> linkFloor(const Rank& rank, const Pacing& pacing, const PerStep<size_t>& bytes) {
  return std::make_unique<LinkFloor>(rank, pacing, bytes);
}

}  // namespace laneway
