// The shape and the modes that `laneway bench` runs and `laneway plan` models, and their names in a report.
#pragma once

#include <array>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "engine/core/group_config.h"
#include "runtime/device.h"
#include "tools/trace/trace.h"
#include "tools/workload/workload.h"

namespace laneway {

struct Case {
  Shape shape;                           // its `tokens` sizes the group
  std::string preset{};                  // empty if the shape is none
  std::shared_ptr<const Trace> trace{};  // in place of a seeded routing
  std::shared_ptr<const Trace> fit{};    // that a table is chosen for, if not for the case's own routing
  int tokens = 0;
  int sms = 0;  // 0 leaves it to the library
  bool window = false;
  // The granularity of each call's signal, or 0.
  int signalRows = 0;
  int signalColumns = 0;
  uint64_t seed = 1;
  double link = 0;  // GB/s that the rings are sized for; 0 leaves it to the library
  bool scaleModel = false;
  bool whole = false;  // the model runs all of each rank
  Pacing pacing{};
  // For low latency.
  bool sendOnly = false;
  bool masks = false;
  double lateUs = 0;  // that the first rank idles before each layer

  ncclEpGroupConfig_t groupConfig() const;
  // The library's choices for the case. Fails as group creation would.
  GroupConfig resolve(const Wiring& wiring, const DeviceLimits& device, Settings& settings) const;
  // Sets the variables through which the library learns of `link` and `pacing`.
  void exportLink() const;
  // In high throughput it has the smallest capacity that drops nothing, so that the tensors of all ranks fit one GPU.
  Workload workload() const;
  // The ids and the table of that workload without its data, and with tokens on the first `homes` ranks only.
  Workload routing(int homes) const;
  // Replaces the ids with those of one of the trace's batches, which follow each other.
  void readBatch(size_t batch, Workload& workload) const;
  // The words for what all cases of a sweep share, and one line for all of this one.
  std::string mode() const;
  std::string describe() const;
  // The link that the case is run or sized for, or nothing.
  std::string linkWords() const;
  void addTo(nlohmann::ordered_json& json) const;
};

enum Step : uint8_t { kRouteStep, kDispatchStep, kCombineStep };
constexpr std::array kStepNames{"route", "dispatch", "combine"};
template <class Value>
using PerStep = std::array<Value, kStepNames.size()>;

// Those that do work, which in low latency an update does not.
std::vector<Step> stepsOf(const Shape& shape);

const char* dtypeName(ncclDataType_t dtype);

// A report's line of JSON.
std::string asLine(const nlohmann::ordered_json& json);

// The limits of a GPU that is not there to ask.
inline DeviceLimits modelledGpu(int sms, int architecture = kHopper) {
  return {.sms = sms, .architecture = architecture, .sharedBytes = sharedBytesOf(architecture)};
}

constexpr double kMiB = 1 << 20;

}  // namespace laneway
