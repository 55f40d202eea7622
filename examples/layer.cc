// One mixture-of-experts layer with <laneway/laneway.hpp>, on two ranks that are processes.
//
// The tensors lie in pinned host memory and the experts run on the CPU, so that this needs no kernel of its own.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <laneway/laneway.hpp>

namespace {

constexpr int kRanks = 2;
constexpr size_t kExperts = 8, kTopk = 2, kTokens = 16, kHidden = 64;
constexpr size_t kLocalExperts = kExperts / kRanks;
constexpr size_t kCapacity = kRanks * kTokens * kTopk;

void expect(bool condition, const char* failure) {
  if (!condition) throw std::runtime_error(failure);
}

// It lives as long as the process.
template <class Number>
Number* pinned(size_t count) {
  void* memory = nullptr;
  expect(cuMemHostAlloc(&memory, count * sizeof(Number), CU_MEMHOSTALLOC_DEVICEMAP) == CUDA_SUCCESS, "no memory");
  return static_cast<Number*>(memory);
}

void finish(CUstream stream) { expect(cuStreamSynchronize(stream) == CUDA_SUCCESS, "a kernel failed"); }

// Expert e multiplies by e + 1.
void runExpert(size_t expert, float* rows, size_t count) {
  for (size_t at = 0; at < count * kHidden; ++at) rows[at] *= static_cast<float>(expert + 1);
}

void runLayer(ncclComm_t comm, int rank, CUstream stream, const float* tokens, const int32_t* ids, const float* weights,
              float* output) {
  const laneway::Group group(comm, {.experts = kExperts,
                                    .topk = kTopk,
                                    .maxTokens = kTokens,
                                    .maxRowBytes = kHidden * sizeof(float),
                                    .capacity = kCapacity});
  laneway::Handle handle(group, NCCL_EP_LAYOUT_EXPERT_MAJOR, kTopk);
  auto* rows = pinned<float>(kCapacity * kHidden);
  auto* counts = pinned<int32_t>(kLocalExperts);
  auto* offsets = pinned<int32_t>(kLocalExperts);
  const laneway::Rows received{.tokens = {rows, ncclFloat32, {kCapacity, kHidden}},
                               .weights = {pinned<float>(kCapacity), ncclFloat32, {kCapacity}}};

  handle.update(
      {ids, ncclInt32, {kTokens, kTopk}}, stream,
      {.expertRows = {counts, ncclInt32, {kLocalExperts}}, .expertOffsets = {offsets, ncclInt32, {kLocalExperts}}});
  handle.dispatch(
      {.tokens = {tokens, ncclFloat32, {kTokens, kHidden}}, .weights = {weights, ncclFloat32, {kTokens, kTopk}}},
      received, stream);
  finish(stream);
  for (size_t local = 0; local < kLocalExperts; ++local) {
    runExpert(rank * kLocalExperts + local, rows + offsets[local] * kHidden, counts[local]);
  }
  handle.combine(received, {.tokens = {output, ncclFloat32, {kTokens, kHidden}}}, stream);
  finish(stream);
}

// Token t takes the experts t and t + 3, with the weight 1/2 each.
void checkLayer(ncclComm_t comm, int rank, CUstream stream) {
  auto* tokens = pinned<float>(kTokens * kHidden);
  auto* ids = pinned<int32_t>(kTokens * kTopk);
  auto* weights = pinned<float>(kTokens * kTopk);
  auto* output = pinned<float>(kTokens * kHidden);
  for (size_t at = 0; at < kTokens * kHidden; ++at) tokens[at] = static_cast<float>(rank + at);
  for (size_t at = 0; at < kTokens * kTopk; ++at) {
    ids[at] = static_cast<int32_t>((at / kTopk + at % kTopk * 3) % kExperts);
    weights[at] = 0.5F;
  }
  runLayer(comm, rank, stream, tokens, ids, weights, output);
  for (size_t at = 0; at < kTokens * kHidden; ++at) {
    const int32_t* own = ids + at / kHidden * kTopk;
    expect(output[at] == tokens[at] * static_cast<float>(own[0] + own[1] + 2) / 2, "an output is wrong");
  }
  std::printf("rank %d: all %zu tokens are right\n", rank, kTokens);
}

// Rank 0 sends NCCL's id through the pipe.
void runRank(int rank, int pipeEnd) {
  laneway::check(lanewayCheckLibraries());
  int gpus = 0;
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  expect(cuDeviceGetCount(&gpus) == CUDA_SUCCESS && gpus > 0 &&
             cuDevicePrimaryCtxRetain(&context, rank % gpus) == CUDA_SUCCESS &&
             cuCtxSetCurrent(context) == CUDA_SUCCESS && cuStreamCreate(&stream, 0) == CUDA_SUCCESS,
         "cannot open a GPU");
  if (gpus < kRanks) setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", /*overwrite=*/0);
  ncclUniqueId id{};
  if (rank == 0) expect(ncclGetUniqueId(&id) == ncclSuccess, "cannot start NCCL");
  expect((rank == 0 ? write(pipeEnd, &id, sizeof(id)) : read(pipeEnd, &id, sizeof(id))) == sizeof(id), "no id");
  ncclComm_t comm = nullptr;
  const ncclResult_t begun = ncclCommInitRank(&comm, kRanks, id, rank);
  expect(begun == ncclSuccess || begun == ncclInProgress, "cannot make the communicator");
  checkLayer(comm, rank, stream);
  ncclCommDestroy(comm);
}

}  // namespace

int main() {
  try {
    std::array<int, 2> ends{};
    expect(pipe(ends.data()) == 0, "cannot make a pipe");
    const pid_t child = fork();
    expect(child >= 0, "cannot start rank 1");
    const int rank = child == 0 ? 1 : 0;
    close(ends[rank]);
    runRank(rank, ends[1 - rank]);
    int status = 0;
    expect(child == 0 || (waitpid(child, &status, 0) == child && status == 0), "rank 1 failed");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return EXIT_FAILURE;
  }
}
