// The routes: POST /v1/forward, GET /health and GET /metrics.
#pragma once

#include "batcher.h"
#include "http.h"

namespace moe {

// The arguments must outlive the handler.
HttpServer::Handler routes(const Options& options, Batcher& batcher, const Cluster& cluster);

}  // namespace moe
