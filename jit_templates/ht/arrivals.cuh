// The walk over the tiles that come to this rank, which dispatch pulls and combine pushes back.
#pragma once

#include "jit_templates/ht/lane.cuh"

namespace laneway::ht {

// One tile of one arriving token.
struct Job {
  uint32_t step;  // of the pipe
  int home;
  Tile tile;
  Arrival arrival;
};

// Which of a rank's own tokens are jobs.
enum class Own : uint8_t { kNone, kThoseWithSeveralRows, kAll };

// One warp's share of its lane's jobs.
struct Share {
  int worker;
  int workers;
  Own own;
  bool wholeRows;      // all tiles of a row go to the same warp, though that spreads the work less evenly
  uint32_t lag = 0;    // tokens of this team come this many steps later than the others
  int bundleBits = 0;  // a warp takes up to 2 to this power jobs at once
};

// Yields a share of the jobs, in the order of steps. Within a step each rank starts at the home after its own, so that
// no link is hot. Every warp scans the same candidates and takes each n-th real one, which spreads the work evenly
// under any routing without a queue.
class Arrivals {
 public:
  Arrivals(const PipeCall& call, Share share)
      : map_(call.map),
        tiling_(call.tiling),
        self_(ownSeat(call.peers)),
        share_(share),
        steps_(stepsFor(tiling_, longestBatch(map_))),
        turn_(share.wholeRows ? 0 : share.worker),
        ahead_(fetch(hw::thread())) {}

  // Collective over the warp. Returns the threads that each hold a job of the next bundle, or none after the last.
  uint32_t nextBundle() {
    const auto bundles = [&] { return (hw::countBits(found_) + (1 << share_.bundleBits) - 1) >> share_.bundleBits; };
    while (turn_ >= bundles()) {
      turn_ -= bundles();
      first_ += hw::kWarpWidth;
      if (stepOf(first_) >= steps_ + share_.lag) return 0;
      held_ = ahead_;
      ahead_ = fetch(first_ + hw::kWarpWidth + hw::thread());
      found_ = hw::ballot(isJob(first_ + hw::thread(), held_));
    }
    const uint32_t holders = found_ & hw::ballot(placeAmong(found_) >> share_.bundleBits == turn_);
    turn_ += share_.wholeRows ? 1 : share_.workers;
    return holders;
  }
  Job held() const { return jobAt(first_ + hw::thread(), held_.arrival); }

  // Collective over the warp, for a share without bundles. After the last job comes one whose step is kFinished.
  Job next() {
    const uint32_t holders = nextBundle();
    if (holders == 0) return {kFinished, 0, {}, kNoArrival};
    const int holder = firstAmong(holders);
    return jobAt(first_ + holder, hw::shuffle(held_.arrival, holder));
  }

 private:
  // Nothing looks at a candidate until the scan reaches it, so its loads overlap the jobs before it.
  struct Candidate {
    uint64_t arrival;
    int32_t batch;
  };

  static uint32_t stepOf(int64_t index) { return static_cast<uint32_t>(static_cast<uint64_t>(index) / spec::kRanks); }
  int homeOf(int64_t index) const { return static_cast<int>(static_cast<uint64_t>(index + self_ + 1) % spec::kRanks); }
  // Before the lag has passed this wraps, and is beyond the last.
  uint32_t tileStepOf(int64_t index) const {
    return stepOf(index) - (teamOf(homeOf(index)) == teamOf(self_) ? share_.lag : 0);
  }
  int tokenOf(int64_t index) const { return tileAt(tiling_, tileStepOf(index)).token; }

  Job jobAt(int64_t index, uint64_t arrival) const {
    return {stepOf(index), homeOf(index), tileAt(tiling_, tileStepOf(index)), hw::bitCast<Arrival>(arrival)};
  }

  Candidate fetch(int64_t index) const {
    if (tileStepOf(index) >= steps_) return {};
    return {arrivalWord(map_, homeOf(index), tokenOf(index)), map_.batches[homeOf(index)]};
  }

  bool isJob(int64_t index, const Candidate& candidate) const {
    if ((kAcrossTeams && tileStepOf(index) >= steps_) || tokenOf(index) >= candidate.batch) return false;
    const auto arrival = hw::bitCast<Arrival>(candidate.arrival);
    const int home = homeOf(index);
    if (share_.wholeRows && (tokenOf(index) / NBLOCKS * spec::kRanks + home) % share_.workers != share_.worker)
      return false;
    // A dispatch's stagers see only this rank's own tokens, but a combine's reducers those of its whole rail.
    const bool own = share_.lag == 0 ? home == self_ : placeOf(home) == placeOf(self_);
    return arrival.row >= 0 && (!own || share_.own >= (arrival.several ? Own::kThoseWithSeveralRows : Own::kAll));
  }

  const RowMap& map_;
  const Tiling& tiling_;
  int self_;
  Share share_;
  uint32_t steps_;
  int turn_;  // bundles in `found_` and after it that come before this warp's next
  Candidate ahead_;
  Candidate held_{};
  int64_t first_ = -hw::kWarpWidth;  // the candidate that thread 0 holds
  uint32_t found_ = 0;               // the threads that hold a job
};

}  // namespace laneway::ht
