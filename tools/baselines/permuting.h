// The baselines that are made of a permute and an unpermute kernel. Their routing is done on the host and not timed.
#pragma once

#include <functional>
#include <memory>

#include "tools/baselines/all_to_all.h"
#include "tools/baselines/contender.h"

namespace laneway {

// Reads each token once and writes each of its rows once, and back, all in this rank's own memory.
std::unique_ptr<Contender> copyFloor(const Rank& rank, const Reference& reference, int dispatchSms, int combineSms);

// What frameworks do without a library. Its permutes take `sms`.
using MakeAllToAll = std::function<std::unique_ptr<AllToAll>(size_t rows, size_t rowBytes)>;
std::unique_ptr<Contender> permuteAndExchange(const Rank& rank, const Reference& reference, int sms,
                                              const MakeAllToAll& makeAllToAll);

}  // namespace laneway
