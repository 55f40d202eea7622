#include "tests/scenarios/common.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <random>
#include <thread>

#include "runtime/format.h"
#include "tools/workload/graph.h"

namespace laneway {

ncclEpGroupConfig_t testConfigFor(const Shape& shape, int sms) {
  ncclEpGroupConfig_t config = groupConfigFor(shape);
  config.max_num_sms = sms;
  config.timeout_ns = std::chrono::nanoseconds(std::chrono::seconds(40)).count();
  return config;
}

ncclEpGroupConfig_t droppingConfigFor(const Shape& shape, int sms) {
  ncclEpGroupConfig_t config = testConfigFor(shape, sms);
  config.overflow_policy = NCCL_EP_OVERFLOW_DROP;
  return config;
}

OwnedGroup placingGroup(const Trial& trial, const Shape& shape) {
  return createGroup(trial.rank, testConfigFor(shape), groupOptionsFor(shape));
}

std::vector<int32_t> randomTable(const Shape& shape, uint64_t seed) {
  std::mt19937_64 random(seed);
  const uint64_t copied = 1 + random() % shape.experts;
  std::vector<int32_t> table(shape.slots());
  for (int slot = 0; slot < shape.slots(); ++slot)
    table[slot] = slot < shape.experts ? slot : static_cast<int32_t>(random() % (copied + 1)) - 1;
  std::ranges::shuffle(table, random);
  return table;
}

void during(const std::string& label, const std::function<void()>& step) {
  try {
    step();
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", label, error.what());
  }
}

void checkOn(const Trial& trial, const OwnedGroup& group, const Workload& workload, const CallStyle& style) {
  const Shape& shape = workload.shape();
  during(formatted("{} tokens, hidden {}, dtype {}, top-{} of {}, layout {}, {} SMs", shape.tokens, shape.hidden,
                   static_cast<int>(shape.dtype), shape.topk, shape.experts, static_cast<int>(shape.layout()),
                   infoOf(group).dispatch_sms),
         [&] {
           Layer layer(trial.rank, workload, style);
           layer.run(initHandle(group, shape));
           trial.rank.meet();
         });
}

void checkBothLayouts(const Trial& trial, Shape shape, const std::function<void(Workload&)>& edit, int sms,
                      const CallStyle& style) {
  shape = trial.fit(shape);
  shape.expertMajor = true;
  shape.capacity = shape.rowCapacity();
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape, sms));
  for (const bool expertMajor : {false, true}) {
    shape.expertMajor = expertMajor;
    Workload workload(shape, trial.seed);
    if (edit) edit(workload);
    checkOn(trial, group, workload, style);
  }
}

void checkShapes(const Trial& trial, const std::vector<Shape>& shapes, const CallStyle& style) {
  Shape largest = trial.fit(shapes.front());
  largest.expertMajor = true;
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(largest));
  for (const Shape& given : shapes) {
    for (const bool expertMajor : {false, true}) {
      Shape shape = trial.fit(given);
      shape.expertMajor = expertMajor;
      shape.capacity = largest.rowCapacity();
      during(formatted("formats {} and {}, {} scales", static_cast<int>(shape.dispatchedAs()),
                       static_cast<int>(shape.combinedAs), shape.scalesPerRow()),
             [&] { checkOn(trial, group, Workload(shape, trial.seed), style); });
    }
  }
}

void expectError(ncclResult_t result, ncclResult_t code, std::string_view words) {
  const std::string_view message = result == ncclSuccess ? "" : lanewayGetLastError();
  expect(result == code && message.find(words) != std::string_view::npos,
         "wanted code {} with '{}', but got {} with '{}'", static_cast<int>(code), words, static_cast<int>(result),
         message);
}

void expectRefused(const Trial& trial, const ncclEpGroupConfig_t& config, ncclResult_t code, std::string_view words) {
  ncclEpGroup_t group = nullptr;
  expectError(ncclEpCreateGroup(&group, trial.rank.comm(), &config), code, words);
  expect(group == nullptr, "a failed call wrote its out-pointer");
}

std::vector<LanewayLinkTraffic> takeTraffic(const Trial& trial) {
  std::vector<LanewayLinkTraffic> links = trial.rank.takeTraffic();
  for (int peer = 0; peer < trial.rank.ranks(); ++peer) {
    expect(links[peer].polls == 0, "the memory of rank {} was polled {} times", peer, links[peer].polls);
  }
  return links;
}

void expectIncident(const OwnedGroup& group, lanewayIncident_t incident, int failed, int peer) {
  const lanewayGroupStatus_t status = statusOf(group);
  expect(status.incident == incident && status.failed == failed && status.peer == peer,
         "the status is incident {}, failed {}, peer {}: {}", static_cast<int>(status.incident), status.failed,
         status.peer, status.message);
}

void expectFailure(const Trial& trial, const OwnedGroup& group, lanewayIncident_t incident, int origin,
                   std::string_view words) {
  expectIncident(group, incident, 1, trial.rank.index() == origin ? -1 : origin);
  const std::string message = statusOf(group).message;
  expect(message.find(formatted("rank {} ", origin)) != std::string::npos && message.find(words) != std::string::npos,
         "the message is '{}'", message);
}

void expectAllNan(const DeviceTensor& tensor) {
  const ElementType type(tensor.get()->datatype);
  tensor.readRows([&](size_t row, std::span<const char> bytes) {
    for (size_t at = 0; at < bytes.size(); at += type.bytes())
      expect(std::isnan(type.read(&bytes[at])), "row {} is not NaN", row);
  });
  expect(tensor.guardsIntact(), "memory beside an output was written");
}

void expectNoRows(const CounterTensors& counters) {
  const auto isZero = [](const DeviceTensor& tensor) {
    return std::ranges::all_of(tensor.readNumbers(), [](double count) { return count == 0; });
  };
  expect(isZero(counters.expertRows) && (counters.info.recv_total_counter == nullptr || isZero(counters.total)),
         "a failed call claims rows");
}

void replay(const Trial& trial, const std::function<void()>& calls) {
  trial.rank.meet();
  const Graph graph(trial.rank, calls);
  trial.rank.meet();
  graph.launch();
  trial.rank.stream().synchronize();
}

void dawdle(const Trial& trial, int slowRank, std::chrono::milliseconds delay) {
  if (trial.rank.index() == slowRank) std::this_thread::sleep_for(delay);
}

Variable::Variable(const Trial& trial, const char* name, const std::string& value, bool onThisRank)
    : trial_(trial), name_(name), sets_(onThisRank && (!trial.target().threads || trial.rank.index() == 0)) {
  trial.rank.meetOnHost();
  if (sets_) {
    if (const char* before = std::getenv(name)) before_ = before;
    setenv(name, value.c_str(), /*overwrite=*/1);
  }
  trial.rank.meetOnHost();
}

Variable::~Variable() {
  if (std::uncaught_exceptions() != 0) return;
  trial_.rank.meetOnHost();
  if (sets_) before_ ? setenv(name_, before_->c_str(), /*overwrite=*/1) : unsetenv(name_);
  trial_.rank.meetOnHost();
}

}  // namespace laneway
