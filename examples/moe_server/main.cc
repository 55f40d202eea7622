// A stack of MoE layers behind HTTP. This process is the front: it batches requests, and its ranks run them.
#include <CLI/CLI.hpp>
#include <csignal>

#include "routes.h"

namespace {

std::atomic<bool> stopping = false;

void declare(CLI::App& app, moe::Options& options) {
  const auto number = [&](const char* name, auto& value, int least, int most, const char* help) {
    app.add_option(name, value, help)->check(CLI::Range(least, most));
  };
  app.option_defaults()->always_capture_default();
  app.add_option("--host", options.host, "The address to listen on");
  number("--port", options.port, 0, 65535, "0 takes a free one");
  number("--queue", options.queue, 1, 4096, "The requests that may wait or run; more get 429");
  number("--ranks", options.ranks, 1, moe::kMostRanks, "They are dealt over the GPUs");
  app.add_flag("--threads", options.threads, "Ranks are threads, which unlike processes run at once on a shared GPU");
  number("--timeout-ms", options.timeoutMs, 1, 3600000, "A rank that is this late is masked");
  number("--layers", options.layers, 1, 256, "MoE layers");
  number("--hidden", options.hidden, 64, 16384, "Numbers in a token, a multiple of 64");
  number("--inner", options.inner, 64, 32768, "An expert's width, a multiple of 64");
  number("--experts", options.experts, 1, moe::kMostExperts, "In a layer");
  number("--spare-slots", options.spareSlots, 0, moe::kMostExperts,
         "Replicas a rank, which share the load and stand in for a lost rank");
  number("--topk", options.topk, 1, 64, "Experts for each token");
  number("--small-batch", options.smallBatch, 1, 1024, "Tokens a rank, up to which a batch takes low latency");
  number("--large-batch", options.largeBatch, 1, 16384, "The most tokens a rank in high throughput");
  app.callback([&] {
    const auto require = [](bool holds, const char* rule) {
      if (!holds) throw CLI::ValidationError(rule);
    };
    require(options.hidden % 64 == 0 && options.inner % 64 == 0, "--hidden and --inner must be multiples of 64");
    require(options.topk <= options.experts, "--topk must be at most --experts");
    require(options.smallBatch <= options.largeBatch, "--small-batch must be at most --large-batch");
  });
}

// Threads that serve stalled clients, and thread ranks, may still run at the end. So this leaves what they use alone.
[[noreturn]] void serve(const moe::Options& options) {
  moe::Cluster cluster(options, stopping);
  moe::Batcher batcher(options);
  std::optional<moe::HttpServer> server;
  try {
    server.emplace(options.host, options.port, routes(options, batcher, cluster));
    cluster.awaitStart();
    server->start();
    std::fprintf(stderr, "moe_server: listening on http://%s:%d\n", options.host.c_str(), server->port());
    batcher.drive(cluster);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "moe_server: %s\n", error.what());
  }
  cluster.endRanks();
  moe::HttpServer::finish();
  std::_Exit(stopping ? EXIT_SUCCESS : EXIT_FAILURE);
}

}  // namespace

int main(int count, char** words) {
  moe::Options options;
  CLI::App app("Serves a stack of mixture-of-experts layers, whose experts are split over the ranks.", "moe_server");
  declare(app, options);
  CLI11_PARSE(app, count, words);
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int /*signal*/) { stopping = true; });
  // The ranks are on one machine, and may share a GPU.
  for (const auto& [name, value] : {std::pair("NCCL_SOCKET_IFNAME", "lo"),
                                    {"NCCL_MULTI_RANK_GPU_ENABLE", "1"},
                                    {"NCCL_NVLS_ENABLE", "0"},
                                    {"CUDA_DEVICE_MAX_CONNECTIONS", "32"}}) {
    setenv(name, value, /*overwrite=*/0);
  }
  try {
    serve(options);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "moe_server: %s\n", error.what());
    return EXIT_FAILURE;
  }
}
