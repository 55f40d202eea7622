#include "emulator/communicator.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string_view>

#include "emulator/variables.h"
#include "jit_templates/parameters.h"

namespace laneway::emulator {

// What a rank tells the others in one meeting.
struct Communicator::Card {
  SharedName name{};
  uint64_t number = 0;
  int origin = 0;
};

namespace {

struct LobbyHead {
  std::atomic<uint64_t> arrivals;
  uint64_t hash;
};

LobbyHead& headOf(const SharedMemory& lobby) { return *reinterpret_cast<LobbyHead*>(lobby.data()); }

}  // namespace

std::shared_ptr<SharedMemory> Communicator::makeLobby() {
  auto lobby = SharedMemory::create(sizeof(LobbyHead) + kMaxRanks * sizeof(Card));
  std::random_device random;
  headOf(*lobby).hash = uint64_t{random()} << 32 | random();
  return lobby;
}

Communicator::Communicator(std::shared_ptr<SharedMemory> lobby, int rank, int ranks, int origin)
    : lobby_(std::move(lobby)), rank_(rank), ranks_(ranks), teamSize_(numberIn("NCCL_LSA_TEAM_SIZE", 0)) {
  const char* host = std::getenv("NCCL_HOSTID");
  const auto cards =
      swapCards({.number = std::hash<std::string_view>()(host == nullptr ? "" : host), .origin = origin});
  meet();
  for (int peer = 0; peer < ranks; ++peer) {
    origins_.push_back(cards[peer].origin);
    if (peer + 1 == ranks || cards[peer + 1].number != cards[peer].number) teamSize_ = std::gcd(teamSize_, peer + 1);
  }
}

uint64_t Communicator::hash() const { return headOf(*lobby_).hash; }

void Communicator::meet() {
  std::atomic<uint64_t>& arrivals = headOf(*lobby_).arrivals;
  ++arrivals;
  ++meetings_;
  const std::chrono::microseconds pause(200 + 20 * ranks_);
  while (arrivals < meetings_ * ranks_) {
    if (*aborted_) throw std::runtime_error("a call was aborted while it waited for the other ranks");
    std::this_thread::sleep_for(pause);
  }
}

// The ranks must meet again before the next swap, and keep what their cards name until then.
std::vector<Communicator::Card> Communicator::swapCards(const Card& own) {
  auto* cards = reinterpret_cast<Card*>(lobby_->data() + sizeof(LobbyHead));
  cards[rank_] = own;
  meet();
  return {cards, cards + ranks_};
}

Window Communicator::share(const SharedMemory& own, size_t bytes) {
  Window window{rank_, teamSize_, meetings_, origins_, {}, {}};
  for (const Card& card : swapCards({.name = own.name(), .number = bytes})) {
    window.sizes.push_back(card.number);
    window.peers.push_back(SharedMemory::open(card.name));
  }
  meet();
  return window;
}

std::vector<char> Communicator::gather(std::span<const char> own) {
  const auto made = rank_ == 0 ? SharedMemory::create(own.size() * ranks_) : nullptr;
  const auto all = SharedMemory::open(swapCards({.name = made ? made->name() : SharedName{}})[0].name);
  std::ranges::copy(own, all->data() + own.size() * rank_);
  meet();
  return {all->data(), all->data() + all->bytes()};
}

void Communicator::allToAll(std::span<const std::span<const char>> sends, std::span<const std::span<char>> receives) {
  for (int distance = 0; distance < ranks_; ++distance) {
    const std::span sent = sends[(rank_ + distance) % ranks_];
    const auto own = SharedMemory::create(sent.size() + 1);
    std::ranges::copy(sent, own->data());
    const int sender = (rank_ + ranks_ - distance) % ranks_;
    const Card card = swapCards({.name = own->name(), .number = sent.size()})[sender];
    std::copy_n(SharedMemory::open(card.name)->data(), std::min(card.number, receives[sender].size()),
                receives[sender].begin());
    meet();
  }
}

Communicator Communicator::reordered(int key) {
  const auto made = rank_ == 0 ? makeLobby() : nullptr;
  const auto cards = swapCards({.name = made ? made->name() : SharedName{}, .number = static_cast<uint64_t>(key)});
  auto lobby = SharedMemory::open(cards[0].name);
  meet();
  int before = 0;
  for (int peer = 0; peer < ranks_; ++peer)
    before += std::pair(cards[peer].number, peer) < std::pair(cards[rank_].number, rank_) ? 1 : 0;
  return {std::move(lobby), before, ranks_, origins_[rank_]};
}

}  // namespace laneway::emulator
