#include "routes.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <sstream>

namespace moe {
namespace {

// With float as its number, it prints the shortest text that gives back the same bits.
using Json = nlohmann::basic_json<std::map, std::vector, std::string, bool, int64_t, uint64_t, float>;
using Event = Json::parse_event_t;

constexpr size_t kMostRequestTokens = 4096;
constexpr int kDeepestJson = 16;
constexpr int kLongestGap = 1 << 16;
// The norm sums the squares in FP32.
constexpr float kLargestValue = 1e15F;

// Takes the numbers from the parser as they come. So it builds no tree, and refuses a body at its first fault.
class TokenReader {
 public:
  explicit TokenReader(size_t hidden) : hidden_(hidden) {}

  std::vector<float> read(std::string_view body) && {
    // The parser keeps all since the last value for its messages, at up to 30 times the size.
    const auto isDigit = [](char letter) { return letter >= '0' && letter <= '9'; };
    requireForm(std::ranges::search_n(body, kLongestGap, false, {}, isDigit).empty());
    try {
      const Json rest =
          Json::parse(body, [&](int depth, Event event, Json& parsed) { return take(depth, event, parsed); });
    } catch (const Json::exception& error) {
      throw Refusal(400, "the body is not JSON: " + std::string(error.what()).substr(0, 200));
    }
    requireForm(tokens_ != 0);
    return std::move(values_);
  }

 private:
  // Returns whether the parser is to keep what it has found.
  bool take(int depth, Event event, const Json& parsed) {
    requireForm(depth <= kDeepestJson);
    if (depth == 0) return requireForm(event == Event::object_start || event == Event::object_end);
    if (depth == 1 && event == Event::key) {
      inTokens_ = parsed == "tokens";
      return inTokens_ && requireForm(tokens_ == 0);
    }
    if (!inTokens_) return false;
    if (depth == 1) return requireForm(event == Event::array_start || event == Event::array_end);
    if (tokens_ == kMostRequestTokens) throw Refusal(413, "a request may have at most 4096 tokens");
    if (depth == 2 && event == Event::array_start) return true;
    const bool whole = values_.size() == (tokens_ + 1) * hidden_;
    if (depth == 2 && event == Event::array_end && whole) {
      ++tokens_;
    } else if (depth == 3 && parsed.is_number() && std::abs(parsed.get<float>()) <= kLargestValue && !whole) {
      values_.push_back(parsed.get<float>());
    } else {
      throw Refusal(400, "token " + std::to_string(tokens_) + " is not a list of " + std::to_string(hidden_) +
                             " numbers within +-1e15");
    }
    return false;
  }

  bool requireForm(bool holds) const {
    if (holds) return true;
    throw Refusal(400, "the body must be {\"tokens\": [...]}, with at least one token of " + std::to_string(hidden_) +
                           " numbers");
  }

  size_t hidden_;
  std::vector<float> values_;
  size_t tokens_ = 0;
  bool inTokens_ = false;
};

Reply forward(std::string_view body, Batcher& batcher, size_t hidden) {
  auto promised = batcher.submit(TokenReader(hidden).read(body));
  if (!promised) throw Refusal(429, "the queue is full; try again soon");
  try {
    const Answer answer = promised->get();
    // A tree of all rows would take more memory than their text.
    const Losses& lost = answer.losses;
    std::string text =
        Json{{"degraded", !lost.experts.empty()}, {"lost_ranks", lost.ranks}, {"lost_experts", lost.experts}}.dump();
    text.replace(text.size() - 1, 1, ",\"outputs\":[");
    for (auto row = answer.outputs.begin(); row != answer.outputs.end(); row += hidden)
      text += Json(std::vector(row, row + hidden)).dump() + ",";
    text.replace(text.size() - 1, 1, "]}");
    return {200, std::move(text)};
  } catch (const std::future_error&) {
    throw Refusal(503, "the server is stopping");
  }
}

Reply health(const Options& options, const Cluster& cluster) {
  const Losses lost = cluster.losses();
  return {
      200,
      Json{{"status", lost.experts.empty() ? "ok" : "degraded"}, {"lost_ranks", lost.ranks}, {"hidden", options.hidden}}
          .dump()};
}

Reply metrics(const Options& options, const Batcher& batcher, const Cluster& cluster) {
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
  const Losses lost = cluster.losses();
  declare("moe_lost_ranks", "gauge", "Ranks that are masked.");
  text << "moe_lost_ranks " << lost.ranks.size() << '\n';
  declare("moe_lost_experts", "gauge", "Experts that have no replica on a live rank.");
  text << "moe_lost_experts " << lost.experts.size() << '\n';
  return {200, text.str(), "text/plain; version=0.0.4"};
}

}  // namespace

HttpServer::Handler routes(const Options& options, Batcher& batcher, const Cluster& cluster) {
  return [&](const std::string& route, std::string_view body) {
    if (route == "POST /v1/forward") return forward(body, batcher, options.hidden);
    if (route == "GET /health" || route == "HEAD /health") return health(options, cluster);
    if (route == "GET /metrics" || route == "HEAD /metrics") return metrics(options, batcher, cluster);
    throw Refusal(404, "the routes are POST /v1/forward, GET /health and GET /metrics");
  };
}

}  // namespace moe
