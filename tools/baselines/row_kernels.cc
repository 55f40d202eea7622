#include "tools/baselines/row_kernels.h"

#include <algorithm>

#include "engine/core/offsets.h"
#include "runtime/format.h"
#include "runtime/kernel_cache.h"
#include "tools/case.h"
#include "tools/kernel_sources.h"

namespace laneway {
namespace {

constexpr size_t kUnit = 1024;

// As long as a warp's share of shared memory allows, beside the word that counts its loads.
size_t largestPieceOn(int architecture) {
  return roundDown(sharedBytesOf(architecture) / baselines::kCopyWarps - sizeof(uint64_t), kUnit);
}

Program baselineProgram(int blocks, int architecture, const Pacing& pacing) {
  return {{"tools/baselines/kernels.cu"},
          formatted("#pragma once\n#define NBLOCKS {}\nnamespace laneway::spec {{\nconstexpr int kRanks = "
                    "0;\nconstexpr bool kClip = false;\nconstexpr unsigned kLargestPiece = {};\n{}}}\n",
                    blocks, largestPieceOn(architecture), pacing.lines()),
          architecture,
          NCCL_VERSION_CODE,
          {{"tools/baselines/kernels.cu", baselines::kKernelsText},
           {"tools/baselines/parameters.h", baselines::kParametersText}}};
}

BaselineKernel load(const Device& device, const char* name, int blocks, int warps, int sharedBytes,
                    const Pacing& pacing = {}) {
  const Program program = baselineProgram(blocks, device.limits().architecture, pacing);
  Settings settings;
  const Module module(cached(cacheFolder(settings), cacheKey(program), [&] { return compile(program); }));
  return {module.load(name, blocks, warps * kThreadsPerWarp, sharedBytes), static_cast<size_t>(sharedBytes)};
}

}  // namespace

BaselineKernel BaselineKernel::copying(const Device& device, const char* name, int blocks, const Pacing& pacing) {
  const auto warpsBytes = static_cast<int>(largestPieceOn(device.limits().architecture) + sizeof(uint64_t));
  return load(device, name, blocks, baselines::kCopyWarps, baselines::kCopyWarps * warpsBytes, pacing);
}

BaselineKernel BaselineKernel::summing(const Device& device, ncclDataType_t dtype, int blocks) {
  return load(device, formatted("sum_{}", dtypeName(dtype)).c_str(), blocks, baselines::kSumWarps, 0);
}

BaselineKernel BaselineKernel::ofOneWarp(const Device& device, const char* name) { return load(device, name, 1, 1, 0); }

Pieces piecesFor(const Kernel& kernel, size_t rowBytes, size_t rows) {
  const size_t warps = static_cast<size_t>(kernel.blocks) * kernel.threads / kThreadsPerWarp;
  const size_t units = (rowBytes + kUnit - 1) / kUnit;
  // Several pieces for each warp even out what the last ones leave over.
  const size_t bytes =
      std::clamp<size_t>(units * rows / (4 * warps) * kUnit, kUnit, largestPieceOn(kernel.architecture));
  return {static_cast<uint32_t>((rowBytes + bytes - 1) / bytes), static_cast<uint32_t>(bytes)};
}

Fan::Fan(const Stream& stream, size_t rows, size_t rowBytes, std::span<const Tie> ties) : stream_(stream) {
  std::vector<int32_t> counts(rows);
  int32_t fan = 1;
  for (const Tie& tie : ties) fan = std::max(fan, ++counts[tie.single]);
  std::vector<int32_t> others(rows * fan);
  std::vector<float> weights(rows * fan);
  std::ranges::fill(counts, 0);
  for (const Tie& tie : ties) {
    const size_t index = tie.single * fan + counts[tie.single]++;
    others[index] = static_cast<int32_t>(tie.other);
    weights[index] = tie.weight;
  }
  counts_ = upload(stream, counts);
  others_ = upload(stream, others);
  weights_ = upload(stream, weights);
  call_.counts = reinterpret_cast<const int32_t*>(counts_.get());
  call_.others = reinterpret_cast<const int32_t*>(others_.get());
  call_.weights = reinterpret_cast<const float*>(weights_.get());
  call_.rows = static_cast<int32_t>(rows);
  call_.fan = fan;
  call_.rowBytes = static_cast<uint32_t>(rowBytes);
}

void Fan::run(const BaselineKernel& kernel, const char* input, char* output) const {
  baselines::FanCall call = call_;
  call.input = input;
  call.output = output;
  const Pieces pieces = piecesFor(kernel, call.rowBytes, call.rows);
  call.pieces = pieces.count;
  call.pieceBytes = pieces.bytes;
  kernel.launch(&call, sizeof(call), kernel.sharedBytes, stream_.get());
}

}  // namespace laneway
