#include "emulator/nic.h"

#include <algorithm>
#include <atomic>
#include <cstring>

namespace laneway::emulator {

void Message::readSource() {
  if (from != nullptr) held.assign(from, from + bytes);
  from = nullptr;
}

void Message::land() {
  if (bytes != 0) std::memcpy(to, from != nullptr ? from : held.data(), bytes);
  if (word != nullptr) std::atomic_ref(*word).store(value, std::memory_order_release);
  if (signal != nullptr) std::atomic_ref(*signal).fetch_add(1, std::memory_order_release);
}

Nic::Nic(Backend backend) : backend_(backend), thread_([this] { deliver(); }) {}

Nic::~Nic() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
  for (auto& [time, message] : due_) {
    if (message.left) message.land();
  }
}

bool Nic::send(Message message) {
  const std::scoped_lock lock(mutex_);
  std::set<uint64_t>& entries = entriesOf(message.context, message.peer);
  if (std::ssize(entries) >= backend_.depth) return false;
  message.number = sent_++;
  entries.insert(message.number);
  ended_ = ended_ || (message.lost && backend_.endsAtFailure);
  if (message.lost || ended_) return true;
  Queue& queue = queues_[{message.context, message.peer}];
  if (!queue.unrung.emplace_back(std::move(message)).rings && backend_.batches) return true;
  for (Message& rung : queue.unrung) {
    const Time own = std::chrono::steady_clock::now() + rung.delay;
    queue.lastDue = std::max(queue.lastDue, own);
    const Time time = rung.strong ? queue.lastDue : own;
    const auto added = due_.emplace(time, std::move(rung));
    if (added == due_.begin()) changed_.notify_all();
  }
  queue.unrung.clear();
  return true;
}

uint64_t Nic::mark() {
  const std::scoped_lock lock(mutex_);
  return sent_;
}

bool Nic::hasPassed(int context, int peer, uint64_t mark) {
  const std::scoped_lock lock(mutex_);
  const std::set<uint64_t>& entries = entriesOf(context, peer);
  return entries.empty() || (backend_.queuePerPeer && *entries.begin() >= mark);
}

bool Nic::flush(int context) {
  const std::scoped_lock lock(mutex_);
  for (auto entry = due_.begin(); entry != due_.end();) {
    Message& message = entry->second;
    const bool covered = message.context == context;
    if (covered) {
      message.readSource();
      entriesOf(context, message.peer).erase(message.number);
    }
    message.left = message.left || covered;
    const bool lands = covered && message.word != nullptr;
    if (lands) message.land();
    entry = lands ? due_.erase(entry) : std::next(entry);
  }
  return std::ranges::all_of(entries_,
                             [&](const auto& queue) { return queue.first.first != context || queue.second.empty(); });
}

void Nic::deliver() {
  std::unique_lock lock(mutex_);
  while (!closing_) {
    if (due_.empty()) {
      changed_.wait(lock);
    } else if (const auto time = due_.begin()->first; time > std::chrono::steady_clock::now()) {
      changed_.wait_until(lock, time);
    } else {
      Message message = std::move(due_.extract(due_.begin()).mapped());
      message.land();
      entriesOf(message.context, message.peer).erase(message.number);
    }
  }
}

}  // namespace laneway::emulator
