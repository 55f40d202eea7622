// What the EFA backend uses to post the messages of a warp together. The proxy backend includes this and uses nothing.
#pragma once

namespace cooperative_groups {

// Some threads of one warp, ranked in the warp's order. All of them must make a call to `sync` or `shfl`.
struct coalesced_group {
  unsigned members;

  unsigned num_threads() const { return __popc(members); }
  unsigned thread_rank() const {
    unsigned lower = 0;
    asm("mov.u32 %0, %%lanemask_lt;" : "=r"(lower));
    return __popc(members & lower);
  }
  void sync() const { __syncwarp(members); }
  unsigned shfl(unsigned value, int rank) const { return __shfl_sync(members, value, __fns(members, 0, rank + 1)); }
};

inline coalesced_group coalesced_threads() { return {__activemask()}; }

// The members that pass the same label as this thread.
inline coalesced_group labeled_partition(const coalesced_group& group, unsigned long long label) {
  return {__match_any_sync(group.members, label)};
}

}  // namespace cooperative_groups
