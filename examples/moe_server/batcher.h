// The queue between the threads that answer HTTP and the one that drives the ranks.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <future>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <utility>

#include "cluster.h"

namespace moe {

struct Answer {
  std::vector<float> outputs;
  Losses losses;
};

class Batcher {
 public:
  explicit Batcher(const Options& options) : options_(options) {}

  // Empty if the queue is full. The answer throws if the server stops first.
  std::optional<std::future<Answer>> submit(std::vector<float> tokens) {
    const std::scoped_lock lock(mutex_);
    if (unanswered_ >= options_.queue) return std::nullopt;
    std::promise<Answer> promise;
    std::future<Answer> answer = promise.get_future();
    if (closed_) return answer;
    ++unanswered_;
    queue_.push_back({std::move(tokens), std::move(promise)});
    changed_.notify_one();
    return answer;
  }

  // Runs batches until the cluster throws, and passes that on. A batch is all that came during the one before.
  [[noreturn]] void drive(Cluster& cluster) {
    try {
      while (true) runNextBatch(cluster);
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      closed_ = true;
      queue_.clear();
      throw;
    }
  }

  size_t unanswered() const { return unanswered_; }

 private:
  struct Request {
    std::vector<float> tokens;
    std::promise<Answer> answer;
  };

  void runNextBatch(Cluster& cluster) {
    Cluster::allowCtrlZ();
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kWatchInterval, [&] { return !queue_.empty(); });
    std::vector<Request> requests = std::exchange(queue_, {});
    lock.unlock();
    cluster.watch();
    std::vector<float> batch;
    for (const Request& request : requests) batch.insert(batch.end(), request.tokens.begin(), request.tokens.end());
    cluster.forward(batch);
    unanswered_ -= requests.size();
    const Losses losses = cluster.losses();
    auto next = batch.begin();
    for (Request& request : requests) {
      const auto first = std::exchange(next, next + std::ssize(request.tokens));
      request.answer.set_value({{first, next}, losses});
    }
  }

  const Options& options_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Request> queue_;
  std::atomic<size_t> unanswered_ = 0;
  bool closed_ = false;
};

}  // namespace moe
