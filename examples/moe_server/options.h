// What the command line chooses.
#pragma once

#include <chrono>
#include <cstddef>
#include <string>

namespace moe {

constexpr int kMostRanks = 64;
constexpr int kMostExperts = 1024;

struct Options {
  std::string host = "127.0.0.1";
  int port = 8000;
  size_t queue = 64;
  int ranks = 4;
  bool threads = false;
  int timeoutMs = 10000;
  size_t layers = 4;
  size_t hidden = 256;
  size_t inner = 512;
  size_t experts = 16;
  size_t spareSlots = 0;
  size_t topk = 4;
  size_t smallBatch = 16;
  size_t largeBatch = 256;

  std::chrono::milliseconds timeout() const { return std::chrono::milliseconds(timeoutMs); }
  // A slot holds one expert of each layer. Every rank has this many, and some may be empty.
  size_t slots() const { return (experts + ranks - 1) / ranks + spareSlots; }
  bool hasTable() const { return spareSlots != 0; }
};

}  // namespace moe
