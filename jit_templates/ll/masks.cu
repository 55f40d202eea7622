// Setting and cleaning the mask.
//
// Ranks that have masked each other count their calls apart. So cleaning starts a new era, in which all count alike
// again. The cleaners announce it to every rank, and a rank joins it at its next call whether it cleaned or not.
#include "jit_templates/ll/members.cuh"

namespace laneway::ll {
namespace {

// Collective over the warp. Writes this rank's word on every rank.
void tellAll(const Peers& peers, uint64_t words, uint32_t era) {
  warpFor(spec::kRanks,
          [&](int rank) { postWord(peers, seatOf(peers, rank), words + sizeof(uint64_t) * peers.rank, era); });
}

bool reached(uint64_t word, uint32_t era) { return static_cast<int32_t>(static_cast<uint32_t>(word) - era) >= 0; }

}  // namespace

LANEWAY_KERNEL(mask_update, 1, MaskCall) {
  warpFor(spec::kRanks,
          [&](int rank) { call.peers.state->active[rank] = call.activeBits[rank / 32] >> rank % 32 & 1; });
}

// The barrier comes first, since an active rank that is a call behind must finish that call in the old era.
LANEWAY_KERNEL(mask_clean, 1, MaskCall) {
  const Peers& peers = call.peers;
  const auto clock = hw::bitCast<Clock>(*ownWords(peers, call.control.clocks));
  const uint64_t announced = hw::loadFlag(ownWords(peers, call.control.eras) + peers.rank);
  const uint32_t era = (reached(announced, clock.era) ? static_cast<uint32_t>(announced) : clock.era) + 1;
  tellAll(peers, call.control.cleaning, era);
  warpFor(spec::kRanks, [&](int rank) {
    const uint64_t* cleaning = ownWords(peers, call.control.cleaning) + rank;
    // The peer may first have to sit out a timeout of its own.
    const auto came = [&] { return peers.state->active[rank] == 0 || reached(hw::loadFlag(cleaning), era); };
    pollFor(peers, 2 * peers.timeoutNs, [&] { return came() || noticeFrom(peers, seatOf(peers, rank)) != kUnwritten; });
    if (hasFailed(peers)) return;
    if (!came()) maskRank(peers, Operation::kMask, rank, clock.call);
    peers.state->active[rank] = 1;
  });
  hw::syncWarp();
  tellAll(peers, call.control.eras, era);
  if constexpr (kAcrossTeams) {
    // A rank that did not clean must have heard of the era when this call returns.
    hw::syncWarp();
    if (leadsWarp()) flushAll(peers, drainingNs(peers));
  }
}

}  // namespace laneway::ll
