// Streams, which are threads, and the contexts and graphs around them.
#pragma once

#include <cuda.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "emulator/grid.h"
#include "jit_templates/parameters.h"

namespace laneway::emulator {

constexpr int kSms = 132;

using Work = std::function<void()>;

struct Graph {
  uint64_t id = 0;
  std::vector<Work> nodes;
  std::vector<std::shared_ptr<void>> userObjects;
};

class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  // Finishes the queued work.
  ~Stream();

  // Queues the work, or adds it to the graph being captured.
  void submit(Work work);
  // Waits for the work queued so far.
  void synchronize();
  bool idle();

  std::unique_ptr<Graph> capture;
  const int* greenSms = nullptr;  // a green context is its number of SMs

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Work> queue_;
  uint64_t submitted_ = 0;
  uint64_t completed_ = 0;
  bool closing_ = false;
  std::thread thread_;
};

// The primary context of one emulated device.
class Context {
 public:
  static constexpr int kDevices = kMaxRanks;
  static Context& of(int device);
  // This thread's, or null.
  static Context*& current();

  int device() const;
  Stream* createStream();
  void destroyStream(Stream* stream);
  // Null means the default stream.
  Stream& stream(CUstream handle);

  // Waits for every stream. As on a GPU, that deadlocks if a kernel there is waiting for this thread's next launch.
  void synchronize();

  // Runs a kernel on the calling stream. After one has been refused, no other runs.
  void run(const Launch& launch);
  CUresult status() const { return failed_ ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS; }

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<Stream>> streams_;
  Stream* defaultStream_ = nullptr;
  std::once_flag defaultStreamMade_;
  std::atomic<bool> failed_ = false;
};

}  // namespace laneway::emulator
