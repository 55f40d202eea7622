// The driver's graph calls. A graph is the work captured from one stream, in order.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "emulator/stream.h"

using namespace laneway::emulator;  // NOLINT(google-build-using-namespace): the entry points must be global

namespace {

using Executable = std::shared_ptr<const Graph>;
using UserObject = std::shared_ptr<void>;

Stream& streamOf(CUstream stream) { return Context::current()->stream(stream); }

}  // namespace

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  thread_local CUstreamCaptureMode current = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::swap(current, *mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  static std::atomic<uint64_t> captures = 0;
  if (streamOf(stream).capture) return CUDA_ERROR_ILLEGAL_STATE;
  streamOf(stream).capture = std::make_unique<Graph>();
  streamOf(stream).capture->id = ++captures;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = reinterpret_cast<CUgraph>(streamOf(stream).capture.release());
  return *graph == nullptr ? CUDA_ERROR_ILLEGAL_STATE : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = streamOf(stream).capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                const CUgraphNode** /*dependencies*/, const CUgraphEdgeData** /*edges*/,
                                size_t* /*dependencyCount*/) {
  Graph* capture = streamOf(stream).capture.get();
  if (capture != nullptr) {
    *id = capture->id;
    *graph = reinterpret_cast<CUgraph>(capture);
  }
  return cuStreamIsCapturing(stream, status);
}

CUresult cuUserObjectCreate(CUuserObject* object, void* pointer, CUhostFn destroy, unsigned references,
                            unsigned /*flags*/) {
  if (references != 1) return CUDA_ERROR_NOT_SUPPORTED;
  *object = reinterpret_cast<CUuserObject>(new UserObject(pointer, destroy));
  return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned references, unsigned flags) {
  if (references != 1 || flags != CU_GRAPH_USER_OBJECT_MOVE) return CUDA_ERROR_NOT_SUPPORTED;
  const std::unique_ptr<UserObject> moved(reinterpret_cast<UserObject*>(object));
  reinterpret_cast<Graph*>(graph)->userObjects.push_back(*moved);
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  *executable =
      reinterpret_cast<CUgraphExec>(new Executable(std::make_shared<Graph>(*reinterpret_cast<Graph*>(graph))));
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  const CUresult earlier = Context::current()->status();
  streamOf(stream).submit([graph = *reinterpret_cast<Executable*>(executable)] {
    for (const Work& node : graph->nodes) node();
  });
  return earlier;
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete reinterpret_cast<Graph*>(graph);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  delete reinterpret_cast<Executable*>(executable);
  return CUDA_SUCCESS;
}
