// One rank's way to the other teams: a thread that delivers each message when it is due.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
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

  void readSource();
  void land();
};

class Nic {
 public:
  Nic();
  Nic(const Nic&) = delete;
  Nic& operator=(const Nic&) = delete;
  // Messages that no flush has covered are lost.
  ~Nic();

  void send(Message message);
  // Reads the sources of a context's puts, which may still land later. Its words land now. Returns false if a message
  // still waits for its doorbell.
  bool flush(int context);

 private:
  using Time = std::chrono::steady_clock::time_point;
  // There is one for each context and peer.
  struct Queue {
    std::vector<Message> unrung;
    Time lastDue;
  };

  void deliver();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::pair<int, int>, Queue> queues_;
  std::multimap<Time, Message> due_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace laneway::emulator
