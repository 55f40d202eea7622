// One rank's way to the other teams: a thread that delivers each message when it is due.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "emulator/memory.h"

namespace laneway::emulator {

struct Message {
  int context = 0;
  int peer = 0;
  std::chrono::microseconds delay{};
  // These keep the bytes mapped.
  std::shared_ptr<SharedMemory> source{};
  std::shared_ptr<SharedMemory> target{};
  char* to = nullptr;
  const char* from = nullptr;  // null once the bytes are in `held`, or if there are none
  uint32_t bytes = 0;
  std::vector<char> held{};
  uint64_t* word = nullptr;
  uint64_t value = 0;  // for the word
  uint32_t* signal = nullptr;
  bool strong = false;  // it lands after the earlier messages of its queue
  bool rings = true;    // otherwise it waits in its queue for one that does
  bool left = false;    // its sender
  bool lost = false;    // its peer is dead
  uint64_t number = 0;  // among the NIC's

  void readSource();
  void land();
};

class Nic {
 public:
  struct Backend {
    int depth;
    bool queuePerPeer = false;   // otherwise the peers of a context share the depth
    bool batches = false;        // otherwise every message rings the doorbell
    bool endsAtFailure = false;  // once a message is lost, so are all later ones
  };

  explicit Nic(Backend backend);
  Nic(const Nic&) = delete;
  Nic& operator=(const Nic&) = delete;
  // Messages that no flush has covered are lost.
  ~Nic();

  const Backend& backend() const { return backend_; }

  // Returns false if the queue is full. A message holds its entry until it has left, and a lost one for ever.
  bool send(Message message);
  // A place behind all messages so far, and whether those of one queue before it have left.
  uint64_t mark();
  bool hasPassed(int context, int peer, uint64_t mark);
  // Reads the sources of a context's puts, which may still land later. Its words land now. Returns false if a message
  // is lost, or still waits for its doorbell.
  bool flush(int context);

 private:
  using Time = std::chrono::steady_clock::time_point;
  // There is one for each context and peer.
  struct Queue {
    std::vector<Message> unrung;
    Time lastDue;
  };

  // The numbers of the messages that hold an entry.
  std::set<uint64_t>& entriesOf(int context, int peer) { return entries_[{context, backend_.queuePerPeer ? peer : 0}]; }
  void deliver();

  Backend backend_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::pair<int, int>, Queue> queues_;
  std::multimap<Time, Message> due_;
  std::map<std::pair<int, int>, std::set<uint64_t>> entries_;
  uint64_t sent_ = 0;
  bool ended_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace laneway::emulator
