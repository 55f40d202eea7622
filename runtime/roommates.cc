#include "runtime/roommates.h"

#include <map>
#include <utility>

namespace laneway {

std::shared_ptr<Roommates> Roommates::join(uint64_t group, int device, int rank) {
  static std::mutex roomsMutex;
  static std::map<std::pair<uint64_t, int>, std::weak_ptr<Roommates>> rooms;
  const std::scoped_lock roomsLock(roomsMutex);
  std::erase_if(rooms, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Roommates>& known = rooms[{group, device}];
  std::shared_ptr<Roommates> room = known.lock();
  if (!room) known = room = std::make_shared<Roommates>();
  const std::scoped_lock lock(room->mutex_);
  room->ranks_.insert(rank);
  return room;
}

int Roommates::count() const {
  const std::scoped_lock lock(mutex_);
  return static_cast<int>(ranks_.size());
}

size_t Roommates::arrive() {
  const std::scoped_lock lock(mutex_);
  changed_.notify_all();
  return (arrivals_++ / ranks_.size() + 1) * ranks_.size();
}

bool Roommates::allArrived(size_t turn) const {
  const std::scoped_lock lock(mutex_);
  return gaveUp_ || arrivals_ >= turn;
}

void Roommates::meet(std::chrono::nanoseconds patience) {
  const size_t turn = arrive();
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, patience, [&] { return gaveUp_ || arrivals_ >= turn; })) gaveUp_ = true;
}

}  // namespace laneway
