#include "runtime/stream.h"

namespace laneway {
namespace {

CUresult ask(CUstream stream, std::optional<Capture>& capture) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  const CUresult result = driver().cuStreamGetCaptureInfo(stream, &status, &id, &graph, nullptr, nullptr, nullptr);
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) capture = Capture{id, graph};
  return result;
}

}  // namespace

std::optional<Capture> captureOf(CUstream stream) {
  std::optional<Capture> capture;
  check(ask(stream, capture), "use the stream");
  return capture;
}

bool inSameCapture(CUstream first, CUstream second) {
  std::optional<Capture> one;
  std::optional<Capture> other;
  // The legacy stream cannot even be asked while a stream that it waits for is capturing.
  if (ask(first, one) != CUDA_SUCCESS || ask(second, other) != CUDA_SUCCESS) return false;
  return one && other ? one->id == other->id : !one && !other;
}

std::optional<int> smLimitOf(CUstream stream) {
  CUgreenCtx green = nullptr;
  if (driver().cuStreamGetGreenCtx(stream, &green) != CUDA_SUCCESS || green == nullptr) return std::nullopt;
  CUdevResource resource{};
  check(driver().cuGreenCtxGetDevResource(green, &resource, CU_DEV_RESOURCE_TYPE_SM), "query a green context");
  return static_cast<int>(resource.sm.smCount);
}

void copyOn(CUstream stream, void* to, const void* from, size_t bytes) {
  if (bytes != 0) check(driver().cuMemcpyAsync(devicePointer(to), devicePointer(from), bytes, stream), "copy memory");
}

void synchronize(CUstream stream) { check(driver().cuStreamSynchronize(stream), "finish the work of a stream"); }

Stream::Stream() { check(driver().cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), "create a stream"); }

Stream::~Stream() { driver().cuStreamDestroy(stream_); }

bool Stream::idle() const {
  const CUresult result = driver().cuStreamQuery(stream_);
  if (result != CUDA_ERROR_NOT_READY) check(result, "finish the work of a stream");
  return result == CUDA_SUCCESS;
}

void Stream::fill(void* to, uint32_t word, size_t bytes) const {
  check(driver().cuMemsetD32Async(devicePointer(to), word, bytes / sizeof(word), stream_), "fill device memory");
}

Bridge::Bridge() { check(driver().cuEventCreate(&event_, CU_EVENT_DISABLE_TIMING), "create an event"); }

Bridge::~Bridge() { driver().cuEventDestroy(event_); }

void Bridge::order(CUstream first, CUstream second) const {
  check(driver().cuEventRecord(event_, first), "record an event");
  check(driver().cuStreamWaitEvent(second, event_, 0), "order two streams");
}

}  // namespace laneway
