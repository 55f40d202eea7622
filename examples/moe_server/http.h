// The routes: POST /v1/forward, GET /health and GET /metrics.
#pragma once

#include <httplib.h>

#include "batcher.h"

namespace moe {

// Adds the routes and takes the port, which it returns. The arguments must outlive the server.
int setUp(httplib::Server& server, const Options& options, Batcher& batcher, const Cluster& cluster);

}  // namespace moe
