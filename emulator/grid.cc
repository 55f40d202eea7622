#include "emulator/grid.h"

#include "emulator/variables.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

#include "runtime/format.h"

namespace laneway::emulator {
namespace {

using std::chrono::microseconds;

thread_local Grid* currentGrid = nullptr;

// A stream keeps its stacks from one launch to the next, since new pages cost more than a small kernel.
class Stacks {
 public:
  Stacks() = default;
  Stacks(const Stacks&) = delete;
  Stacks& operator=(const Stacks&) = delete;
  ~Stacks() { drop(); }

  char* reserve(size_t count) {
    if (count * Fiber::kStackBytes <= bytes_) return memory_;
    drop();
    void* mapped = mmap(nullptr, count * Fiber::kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    bytes_ = count * Fiber::kStackBytes;
    madvise(mapped, bytes_, MADV_NOHUGEPAGE);
    return memory_ = static_cast<char*>(mapped);
  }

 private:
  void drop() {
    if (bytes_ != 0) munmap(memory_, std::exchange(bytes_, 0));
  }

  char* memory_ = nullptr;
  size_t bytes_ = 0;
};

uint64_t nextLaunchId() {
  static std::atomic<uint64_t> launches = 0;
  return launches.fetch_add(1, std::memory_order_relaxed) + 1;
}

}  // namespace

Grid::Grid(const Launch& launch, uint64_t seed)
    : launch_(launch),
      id_(nextLaunchId()),
      random_(static_cast<uint32_t>(seed)),
      allocations_(allocatedRanges()),
      sharedMemory_(launch.blocks, std::vector<char>(launch.sharedBytes, 0x5A)),
      blockMeetings_(launch.blocks),
      warpMeetings_(static_cast<size_t>(launch.blocks) * launch.warps),
      heldStores_(launch.blocks),
      driftingStores_(launch.blocks),
      finishedInBlock_(launch.blocks) {
  thread_local Stacks stacks;
  const size_t count = warpMeetings_.size() * warpWidth();
  char* stack = stacks.reserve(count);
  // The fibers share these lists without any order, so they must never move.
  ready_.reserve(count);
  paused_.reserve(count);
  for (Meeting& meeting : blockMeetings_) meeting.waiting.reserve(count / launch.blocks);
  for (Meeting& meeting : warpMeetings_) meeting.waiting.reserve(warpWidth());
  for (int index = 0; index < static_cast<int>(count); ++index, stack += Fiber::kStackBytes) {
    const int block = index / warpWidth() / launch.warps;
    const ThreadPlace place{block, index / warpWidth() % launch.warps, index % warpWidth(), launch.warps,
                            sharedMemory_[block].data()};
    threads_.emplace_back(place, stack, &Grid::threadMain);
  }
  for (int sm = 0; sm < launch.sms; ++sm) startNextBlock();
}

void Grid::startNextBlock() {
  if (startedBlocks_ == launch_.blocks) return;
  const size_t size = threads_.size() / launch_.blocks;
  for (size_t index = 0; index < size; ++index) paused_.push_back(&threads_[startedBlocks_ * size + index]);
  ++startedBlocks_;
}

std::optional<std::string> Grid::run(const Launch& launch, uint64_t seed) {
  Grid grid(launch, seed);
  currentGrid = &grid;
  // A rank often starts late.
  if (grid.oneIn(4)) std::this_thread::sleep_for(microseconds(grid.random_() % 3000));
  signalOrder(&grid.threads_);
  grid.schedule();
  for (int block = 0; block < launch.blocks; ++block) grid.release(block);
  observeOrder(&grid.finished_);
  currentGrid = nullptr;
  if (grid.refusal_[0] == '\0') return std::nullopt;
  return grid.refusal_.data();
}

Grid& Grid::current() { return *currentGrid; }

void Grid::threadMain() {
  Grid& grid = current();
  Thread& thread = grid.self();
  thread.fiber.begin();
  observeOrder(&grid.threads_);
  grid.launch_.function->entry(grid.launch_.argument.data());
  if (!thread.loads.empty() || !thread.stores.empty()) grid.refuse("a thread ended with bulk copies in flight");
  ++grid.finished_;
  if (++grid.finishedInBlock_[thread.place.block] * grid.launch_.blocks == grid.threads_.size()) grid.startNextBlock();
  grid.progressed_ = true;
  signalOrder(&grid.finished_);
  thread.fiber.leave();
}

void Grid::schedule() {
  uint64_t progressedAt = nanoseconds();
  while (finished_ < threads_.size()) {
    if (paused_.empty()) {
      std::string_view("threads wait at a barrier that others never reach").copy(refusal_.data(), refusal_.size() - 1);
      return;
    }
    ready_.swap(paused_);
    std::shuffle(ready_.begin(), ready_.end(), random_);
    progressed_ = false;
    const uint64_t now = nanoseconds();
    while (!ready_.empty()) {
      running_ = ready_.back();
      ready_.pop_back();
      if (running_->wakeAtNs > now) {
        paused_.push_back(running_);
        continue;
      }
      running_->fiber.resume();
      if (refusal_[0] != '\0') return;
    }
    landSome();
    if (progressed_) {
      progressedAt = now;
    } else {
      // The longer a kernel has only polled, the more it leaves the cores to the ranks that it waits for.
      std::this_thread::sleep_for(microseconds(std::clamp<uint64_t>((now - progressedAt) / 4000, 100, 10'000)));
    }
  }
}

bool Grid::holdsInSharedMemory(Range range) const {
  return Range(self().place.sharedMemory, launch_.sharedBytes).holds(range);
}

void Grid::meet(Meeting& meeting, size_t size) {
  void* key = &meeting.values[meeting.round % 2];
  signalOrder(key);
  meeting.waiting.push_back(running_);
  if (meeting.waiting.size() == size) {
    ++meeting.round;
    progressed_ = true;
    // Either end of the group may go first.
    if (oneIn(2)) std::reverse(meeting.waiting.begin(), meeting.waiting.end());
    for (Thread* thread : meeting.waiting) ready_.push_back(thread);
    meeting.waiting.clear();
  }
  if (!ready_.empty() && ready_.back() == running_) {
    ready_.pop_back();
  } else {
    self().fiber.suspend();
  }
  observeOrder(key);
}

void Grid::syncBlock() { meet(blockMeetings_[self().place.block], static_cast<size_t>(launch_.warps) * warpWidth()); }

const uint64_t* Grid::exchangeInWarp(uint64_t value) {
  const ThreadPlace& place = self().place;
  Meeting& meeting = warpMeetings_[place.block * launch_.warps + place.warp];
  auto& values = meeting.values[meeting.round % 2];
  values[place.thread] = value;
  meet(meeting, warpWidth());
  return values.data();
}

void Grid::release(int block) {
  for (const HeldStore& store : heldStores_[block]) std::memcpy(store.to, store.value.data(), store.bytes);
  heldStores_[block].clear();
  for (const HeldStore& store : driftingStores_[block]) store.landWhole();
  driftingStores_[block].clear();
}

void HeldStore::landWhole() const {
  for (size_t at = 0; at < bytes; at += sizeof(uint32_t)) {
    uint32_t word = 0;
    std::memcpy(&word, &value[at], sizeof(word));
    std::atomic_ref(static_cast<uint32_t*>(to)[at / sizeof(word)]).store(word, std::memory_order_release);
  }
}

// About half of them, so that a reader sees the rest late.
void Grid::landSome() {
  for (std::vector<HeldStore>& stores : driftingStores_) {
    progressed_ = progressed_ || !stores.empty();
    std::erase_if(stores, [&](const HeldStore& store) {
      if (oneIn(2)) return false;
      store.landWhole();
      return true;
    });
  }
}

void Grid::pause() {
  paused_.push_back(running_);
  self().fiber.suspend();
}

void Grid::progress() {
  progressed_ = true;
  if (!oneIn(4)) return;
  // Now and then a stall is long enough for the other ranks to get far ahead.
  if (oneIn(64)) self().wakeAtNs = nanoseconds() + random_() % 2'000'000;
  pause();
}

void Grid::refuse(const std::string& reason) {
  const ThreadPlace& place = self().place;
  formatted("{} (block {}, warp {})", reason, place.block, place.warp).copy(refusal_.data(), refusal_.size() - 1);
  signalOrder(&finished_);
  self().fiber.leave();
}

}  // namespace laneway::emulator
