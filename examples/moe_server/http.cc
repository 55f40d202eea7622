#include "http.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <sstream>

namespace moe {
namespace {

// With float as its number, it prints the shortest text that gives back the same bits.
using Json = nlohmann::basic_json<std::map, std::vector, std::string, bool, int64_t, uint64_t, float>;

constexpr size_t kMostBodyBytes = size_t{32} << 20;
constexpr size_t kMostRequestTokens = 4096;
// The norm sums the squares in FP32.
constexpr float kLargestValue = 1e15F;

struct Refusal : std::runtime_error {
  Refusal(int code, const std::string& cause) : std::runtime_error(cause), status(code) {}
  int status;
};

void reply(httplib::Response& response, int status, const Json& body) {
  response.status = status;
  response.set_content(body.dump(-1, ' ', false, Json::error_handler_t::replace), "application/json");
}

// httplib's own limit misses bodies that are chunked or compressed. One beyond the limit is still read to its end, so
// that its sender gets the answer.
std::string readBody(const httplib::Request& request, const httplib::ContentReader& read) {
  std::string body;
  size_t bytes = 0;
  const auto keep = [&](const char* data, size_t more) {
    bytes += more;
    if (bytes <= kMostBodyBytes) body.append(data, more);
    return true;
  };
  if (request.is_multipart_form_data()) {
    read([](const auto& /*header*/) { return true; }, keep);
    throw Refusal(400, "the body is a form, but must be JSON");
  }
  const bool whole = read(keep);
  if (std::max<size_t>(bytes, std::strtoull(request.get_header_value("Content-Length").c_str(), nullptr, 10)) >
      kMostBodyBytes)
    throw Refusal(413, "the body is above the limit of 32 MiB");
  if (!whole) throw Refusal(400, "the body did not arrive whole");
  return body;
}

std::vector<float> parseTokens(const std::string& body, size_t hidden) {
  const std::string form = "{\"tokens\": [...]}, with at least one token of " + std::to_string(hidden) + " numbers";
  Json request;
  try {
    request = Json::parse(body);
  } catch (const Json::exception& error) {
    throw Refusal(400, "the body is not JSON: " + std::string(error.what()).substr(0, 200));
  }
  if (!request.contains("tokens") || !request["tokens"].is_array() || request["tokens"].empty())
    throw Refusal(400, "the body must be " + form);
  if (request["tokens"].size() > kMostRequestTokens) throw Refusal(413, "a request may have at most 4096 tokens");
  std::vector<float> values;
  for (const Json& token : request["tokens"]) {
    const auto fits = [](const Json& value) {
      return value.is_number() && std::abs(value.get<float>()) <= kLargestValue;
    };
    if (!token.is_array() || token.size() != hidden || !std::ranges::all_of(token, fits)) {
      throw Refusal(400, "token " + std::to_string(values.size() / hidden) + " is not a list of " +
                             std::to_string(hidden) + " numbers within +-1e15");
    }
    for (const Json& value : token) values.push_back(value.get<float>());
  }
  return values;
}

Json forward(std::vector<float> tokens, Batcher& batcher, size_t hidden) {
  auto promised = batcher.submit(std::move(tokens));
  if (!promised) throw Refusal(429, "the queue is full; try again soon");
  try {
    const Answer answer = promised->get();
    Json outputs = Json::array();
    for (auto row = answer.outputs.begin(); row != answer.outputs.end(); row += hidden)
      outputs.push_back(std::vector(row, row + hidden));
    return {{"outputs", std::move(outputs)}, {"degraded", !answer.lostRanks.empty()}, {"lost_ranks", answer.lostRanks}};
  } catch (const std::future_error&) {
    throw Refusal(503, "the server is stopping");
  }
}

std::string metrics(const Options& options, const Batcher& batcher, const Cluster& cluster) {
  std::ostringstream text;
  const auto declare = [&](const char* name, const char* type, const char* help) {
    text << "# HELP " << name << ' ' << help << "\n# TYPE " << name << ' ' << type << '\n';
  };
  declare("moe_expert_tokens_total", "counter", "Tokens that went to the expert, over all layers.");
  for (size_t expert = 0; expert < options.experts; ++expert)
    text << "moe_expert_tokens_total{expert=\"" << expert << "\"} " << cluster.board().expertTokens[expert] << '\n';
  declare("moe_wait_seconds_total", "counter", "Time that the rank's kernels waited for the peer.");
  for (int rank = 0; rank < options.ranks; ++rank) {
    for (int peer = 0; peer < options.ranks; ++peer) {
      text << "moe_wait_seconds_total{rank=\"" << rank << "\",peer=\"" << peer << "\"} " << std::fixed
           << static_cast<double>(cluster.board().waitNs[rank][peer]) * 1e-9 << '\n';
    }
  }
  declare("moe_batches_total", "counter", "Batches that were started.");
  text << "moe_batches_total{algorithm=\"ll\"} " << cluster.batches(/*lowLatency=*/true) << '\n';
  text << "moe_batches_total{algorithm=\"ht\"} " << cluster.batches(/*lowLatency=*/false) << '\n';
  declare("moe_queued_requests", "gauge", "Requests that wait or run.");
  text << "moe_queued_requests " << batcher.unanswered() << '\n';
  declare("moe_lost_ranks", "gauge", "Ranks that are masked.");
  text << "moe_lost_ranks " << cluster.ranksThatAre(/*lost=*/true).size() << '\n';
  return text.str();
}

// httplib would share a port that is taken, and lets only five connections wait to be accepted.
int takePort(httplib::Server& server, const Options& options) {
  auto listener = std::make_shared<int>(-1);
  server.set_socket_options([listener](int socket) {
    const int yes = 1;
    setsockopt(*listener = socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
  });
  const int port = options.port == 0 ? server.bind_to_any_port(options.host) : options.port;
  if ((options.port != 0 && !server.bind_to_port(options.host, port)) || port < 0 || listen(*listener, SOMAXCONN) != 0)
    throw std::runtime_error("cannot listen on " + options.host + ", port " + std::to_string(options.port));
  return port;
}

}  // namespace

int setUp(httplib::Server& server, const Options& options, Batcher& batcher, const Cluster& cluster) {
  using Request = const httplib::Request&;
  using Response = httplib::Response&;
  // Each connection takes a thread, so a full queue must leave some to say so.
  server.new_task_queue = [&] { return new httplib::ThreadPool(options.queue + 256); };
  server.set_tcp_nodelay(true).set_keep_alive_max_count(100000);
  server.Post("/v1/forward", [&](Request request, Response response, const httplib::ContentReader& read) {
    try {
      reply(response, 200, forward(parseTokens(readBody(request, read), options.hidden), batcher, options.hidden));
    } catch (const Refusal& refusal) {
      if (refusal.status == 429) response.set_header("Retry-After", "1");
      reply(response, refusal.status, {{"error", refusal.what()}});
    }
  });
  server.Get("/health", [&](Request /*request*/, Response response) {
    const std::vector<int> lost = cluster.ranksThatAre(/*lost=*/true);
    reply(response, 200,
          {{"status", lost.empty() ? "ok" : "degraded"}, {"lost_ranks", lost}, {"hidden", options.hidden}});
  });
  server.Get("/metrics", [&](Request /*request*/, Response response) {
    response.set_content(metrics(options, batcher, cluster), "text/plain; version=0.0.4");
  });
  server.set_payload_max_length(kMostBodyBytes);
  server.set_error_handler([](Request /*request*/, Response response) {
    if (!response.body.empty()) return;
    reply(response, response.status, {{"error", "the routes are POST /v1/forward, GET /health and GET /metrics"}});
  });
  return takePort(server, options);
}

}  // namespace moe
