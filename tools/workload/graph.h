// A CUDA graph of the work that a function queues.
#pragma once

#include <functional>

#include "tools/workload/backend.h"
#include "tools/workload/rank.h"

namespace laneway {

class Graph {
 public:
  Graph(const Rank& rank, const std::function<void()>& queueWork) : stream_(rank.stream().get()) {
    const auto& cuda = programApi();
    check(cuda.cuStreamBeginCapture(stream_, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), "begin a capture");
    queueWork();
    CUgraph graph = nullptr;
    check(cuda.cuStreamEndCapture(stream_, &graph), "end a capture");
    check(cuda.cuGraphInstantiate(&executable_, graph, 0), "instantiate a graph");
    cuda.cuGraphDestroy(graph);
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { programApi().cuGraphExecDestroy(executable_); }

  void launch() const { check(programApi().cuGraphLaunch(executable_, stream_), "launch a graph"); }

 private:
  CUstream stream_;
  CUgraphExec executable_ = nullptr;
};

}  // namespace laneway
