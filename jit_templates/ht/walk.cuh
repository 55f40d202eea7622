// The walk over the tiles that come to this rank, which a dispatch pulls and a combine pushes back.
#pragma once

#include "jit_templates/ht/pipe.cuh"

namespace laneway::ht {

// One tile of one arriving token.
struct Job {
  uint32_t step;  // of the pipe
  int home;
  uint64_t entry;  // its Arrival. Nothing looks at it until the job begins, so its load overlaps the job before.

  Arrival arrival() const { return hw::bitCast<Arrival>(entry); }
};

// The jobs that a warp does at once, in the order of steps, as one of its threads sees them. A thread whose job is
// missing repeats the last, and has no part in it. After the last bundle comes one without jobs, whose step is
// kFinished.
struct Bundle {
  int jobs;
  Job job;

  // Collective over the warp.
  uint32_t firstStep() const { return hw::shuffle(job.step, 0); }
};

// The homes whose tokens are no jobs.
enum class Skipped : uint8_t { kNone, kSelf, kRail };

struct WalkRules {
  int bundle;  // the most jobs at once
  Skipped skipped;
  uint32_t lag = 0;  // tokens of this team come this many steps later than the others
  // If not negative, this consumer's number. It then gets all tiles of its rows, and no say in which those are.
  int keeper = -1;
};

// Yields a lane's jobs in the order of steps, and within a step in the order of the row map's bitmap of homes. A warp
// that is free claims the next bundle, which spreads the work evenly under any routing.
//
// Each warp reads the bitmap in windows of a word for each thread. A bundle lies within one window, which is cut so
// that it spans at most half of the ring. So no job of a bundle can wait for another.
class Walk {
 public:
  Walk(const PipeCall& call, WalkRules rules)
      : call_(call),
        rules_(rules),
        sharer_(Sharer::among(bundleJobs())),
        end_((stepsFor(call.tiling, longestBatch(call.map)) + rules.lag) * kHomeWords),
        first_(-windowWords()),
        ahead_(fetch(hw::thread())) {}

  // Both are collective over the warp. `again` takes the bundle without jobs, whose claim it carries over into
  // another walk.
  Bundle next() { return bundleAt(claim() - passed_); }
  Bundle again(const Bundle& end) {
    first_ = -windowWords();
    ahead_ = fetch(hw::thread());
    window_ = {};
    return bundleAt(static_cast<int>(end.job.entry));
  }

  Sharer sharerOf(const Bundle& bundle) const {
    return {sharer_.job, sharer_.job < bundle.jobs ? sharer_.thread : sharer_.threads, sharer_.threads};
  }
  Tile tileOf(const Job& job) const {
    return tileAt(call_.tiling, job.step - (kAcrossTeams && isTeammate(call_.peers, job.home) ? rules_.lag : 0));
  }

 private:
  // One word of the bitmap at a step, and at the step that lags behind it.
  struct Words {
    uint32_t prompt;
    uint32_t lagging;
  };

  // Counted from the start of the window.
  Bundle bundleAt(int bundle) {
    while (bundle * bundleJobs() >= window_.count()) {
      const int bundles = divideUp(window_.count(), bundleJobs());
      passed_ += bundles;
      bundle -= bundles;
      first_ += windowWords();
      if (first_ >= end_) return {0, {kFinished, 0, static_cast<uint64_t>(bundle)}};
      window_ = WarpBitmap(jobsIn(ahead_, first_ + hw::thread()));
      ahead_ = fetch(first_ + windowWords() + hw::thread());
    }
    const int earlier = bundle * bundleJobs();
    const int jobs = lesser(bundleJobs(), window_.count() - earlier);
    return {jobs, jobAt(window_.find(earlier + lesser(sharer_.job, jobs - 1)))};
  }

  int bundleJobs() const { return lesser(rules_.bundle, hw::kWarpWidth); }
  uint32_t windowWords() const {
    return bundleJobs() == 1 ? hw::kWarpWidth : lesser<uint32_t>(call_.ring.depth / 2 * kHomeWords, hw::kWarpWidth);
  }

  int claim() { return rules_.keeper >= 0 ? kept_++ : claimFrom(&pipe().claimedBundles); }

  // The bitmap is valid up to the group's longest batch, so this need not wait for the length of the call's.
  uint32_t wordAt(uint32_t step, uint32_t word) const {
    const int token = tileAt(call_.tiling, step).token;
    return token < call_.map.maxTokens ? hw::loadEntry(homesOf(call_.map, token) + word) : 0;
  }
  Words fetch(uint32_t index) const {
    if (static_cast<uint32_t>(hw::thread()) >= windowWords()) return {};
    const uint32_t step = index / kHomeWords;
    const bool lags = kAcrossTeams && rules_.lag != 0 && step >= rules_.lag;
    return {wordAt(step, index % kHomeWords), lags ? wordAt(step - rules_.lag, index % kHomeWords) : 0};
  }

  uint32_t jobsIn(Words words, uint32_t index) const {
    const int word = static_cast<int>(index % kHomeWords);
    uint32_t jobs = words.prompt;
    if (kAcrossTeams && rules_.lag != 0) {
      const int later = spec::kTeamSize - 1 - ownPlace(call_.peers);
      const uint32_t others = bitsBelow(later + spec::kRanks - spec::kTeamSize, word) & ~bitsBelow(later, word);
      jobs = (jobs & others) | (words.lagging & ~others);
    }
    jobs &= bitsBelow(spec::kRanks - (rules_.skipped == Skipped::kNone ? 0 : 1), word);
    if (kAcrossTeams && rules_.skipped == Skipped::kRail) jobs &= ~railBits(word);
    return rules_.keeper < 0 ? jobs : keptAmong(jobs, index);
  }

  static uint32_t railBits(int word) {
    uint32_t bits = 0;
    for (int bit = spec::kTeamSize - 1 - word * kBitsPerWord % spec::kTeamSize; bit < kBitsPerWord;
         bit += spec::kTeamSize)
      bits |= 1U << bit;
    return bits;
  }

  uint32_t keptAmong(uint32_t jobs, uint32_t index) const {
    const uint32_t row = call_.tiling.byTiles.divide(index / kHomeWords);
    const uint32_t firstPair = row * spec::kRanks + index % kHomeWords * kBitsPerWord;
    const uint32_t keepers = call_.crew.consumers;
    uint32_t kept = 0;
    LANEWAY_ROLLED
    for (uint32_t bit = (firstPair / keepers * keepers + keepers + rules_.keeper - firstPair) % keepers;
         bit < kBitsPerWord; bit += keepers)
      kept |= 1U << bit;
    return jobs & kept;
  }

  Job jobAt(int position) const {
    const uint32_t index = first_ + position / kBitsPerWord;
    const uint32_t step = index / kHomeWords;
    const int bit = static_cast<int>(index % kHomeWords) * kBitsPerWord + position % kBitsPerWord;
    const int home = homeOfBit(bit, ownSeat(call_.peers));
    const int token = tileOf({step, home, 0}).token;
    hw::prefetchLine(columnsOf(call_.map, home, token));
    return {step, home, arrivalEntry(call_.map, home, token)};
  }

  const PipeCall& call_;
  WalkRules rules_;
  Sharer sharer_;
  // Words are numbered through all steps.
  uint32_t end_;
  uint32_t first_;  // of the window
  Words ahead_;     // this thread's of the next window
  WarpBitmap window_;
  int passed_ = 0;  // the bundles before the window
  int kept_ = 0;
};

}  // namespace laneway::ht
