// Group creation fails on all ranks or on none.
#pragma once

#include <array>
#include <functional>
#include <span>

#include "engine/core/group_config.h"
#include "runtime/mailbox.h"

namespace laneway {

// What a rank tells the others after a step of group creation.
struct Verdict {
  std::array<char, 64> build{};  // comes first and keeps its size, so that any two builds can compare it
  ncclResult_t result = ncclSuccess;
  std::array<char, 640> message{};
  std::array<uint64_t, std::tuple_size_v<AgreedValues>> values{};
  uint64_t groupId = 0;  // rank 0's names the group
};

// Fails with the first rank's error, or names the first value on which the ranks differ.
void judge(std::span<const Verdict> verdicts);

// Collective. Runs `step`, which may fill in `config`, and then judges every rank's verdict. Returns the same random
// number on all ranks.
uint64_t agree(Mailbox& mailbox, const GroupConfig& config, const std::function<void()>& step);

// Collective. Returns once `readyWithin(a moment)` has held on every rank. Each round has the timeout to itself, so a
// rank that is busy is not taken for one that has stopped.
void awaitAllReady(Mailbox& mailbox, const std::function<bool(Duration)>& readyWithin);

}  // namespace laneway
