#include "emulator/traffic.h"

#include <array>
#include <atomic>

#include "jit_templates/parameters.h"

namespace laneway::emulator {
namespace {

std::atomic_ref<uint64_t> counter(int rank, int peer, uint64_t LanewayLinkTraffic::* kind) {
  static std::array<std::array<LanewayLinkTraffic, kMaxRanks>, kMaxRanks> links;
  return std::atomic_ref(links[rank][peer].*kind);
}

}  // namespace

void countTraffic(int rank, int peer, uint64_t LanewayLinkTraffic::* kind, uint64_t amount) {
  counter(rank, peer, kind).fetch_add(amount, std::memory_order_relaxed);
}

}  // namespace laneway::emulator

LanewayLinkTraffic lanewayEmulatorTakeTraffic(int rank, int peer) {
  using Link = LanewayLinkTraffic;
  Link taken{};
  for (const auto kind : {&Link::loadedBytes, &Link::storedBytes, &Link::flags, &Link::polls, &Link::putBytes,
                          &Link::messages, &Link::atomics}) {
    taken.*kind = laneway::emulator::counter(rank, peer, kind).exchange(0);
  }
  return taken;
}
