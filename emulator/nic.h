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
  // These keep the bytes mapped.
  std::shared_ptr<SharedMemory> source{};
  std::shared_ptr<SharedMemory> target{};
  char* to = nullptr;
  const char* from = nullptr;  // null once the bytes are in `held`, or if there are none
  uint32_t bytes = 0;
  std::vector<char> held{};
  uint64_t* word = nullptr;
  uint32_t* signal = nullptr;
  uint64_t value = 0;  // for the word, or to add to the signal
  bool left = false;   // its sender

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

  void send(Message message, std::chrono::microseconds delay);
  // Reads the sources of a context's puts, which may still land later. Its words land now.
  void flush(int context);

 private:
  void deliver();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::multimap<std::chrono::steady_clock::time_point, Message> due_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace laneway::emulator
