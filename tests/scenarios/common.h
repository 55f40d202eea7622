// The parts of the scenario table, and the steps that they share.
#pragma once

#include <chrono>
#include <functional>
#include <initializer_list>
#include <optional>

#include "tests/harness/scenario.h"

namespace laneway {

std::vector<Scenario> rowScenarios();
std::vector<Scenario> budgetScenarios();
std::vector<Scenario> sequenceScenarios();
std::vector<Scenario> creationScenarios();
std::vector<Scenario> argumentScenarios();
std::vector<Scenario> incidentScenarios();
std::vector<Scenario> propertyScenarios();
std::vector<Scenario> strictnessScenarios();
std::vector<Scenario> lowLatencyScenarios();
std::vector<Scenario> maskScenarios();
std::vector<Scenario> serverScenarios();
std::vector<Scenario> backwardScenarios();
std::vector<Scenario> gradientScenarios();
std::vector<Scenario> windowScenarios();
std::vector<Scenario> recipeScenarios();
std::vector<Scenario> scaleScenarios();
std::vector<Scenario> capacityScenarios();
std::vector<Scenario> signalScenarios();
std::vector<Scenario> handleScenarios();
std::vector<Scenario> handleOptionScenarios();
std::vector<Scenario> modeScenarios();
std::vector<Scenario> statisticsScenarios();
std::vector<Scenario> trainerScenarios();
std::vector<Scenario> teamScenarios();
std::vector<Scenario> wrapperScenarios();
std::vector<Scenario> failureScenarios();
std::vector<Scenario> departureScenarios();
std::vector<Scenario> setUpScenarios();
std::vector<Scenario> residencyScenarios();
std::vector<Scenario> placementScenarios();
std::vector<Scenario> invarianceScenarios();
std::vector<Scenario> smallBatchScenarios();
std::vector<Scenario> decodingScenarios();

inline constexpr std::array kDtypes{ncclBfloat16, ncclFloat16, ncclFloat32};

// Few SMs keep the emulator quick, and one count keeps the kernel cache small.
constexpr int kUsualSms = 3;

// A config whose timeout ends a stuck kernel well before the harness ends its rank.
ncclEpGroupConfig_t testConfigFor(const Shape& shape, int sms = kUsualSms);
ncclEpGroupConfig_t droppingConfigFor(const Shape& shape, int sms = kUsualSms);

// A group with that config and the shape's options for placement.
OwnedGroup placingGroup(const Trial& trial, const Shape& shape);
// Every expert is somewhere. The other slots are empty or have replicas, some of them beside their twins.
std::vector<int32_t> randomTable(const Shape& shape, uint64_t seed);

// Puts the label before the message of any failure.
void during(const std::string& label, const std::function<void()>& step);

// Routes, dispatches and combines the workload on a new handle, and checks every result.
void checkOn(const Trial& trial, const OwnedGroup& group, const Workload& workload, const CallStyle& style = {});

// The same on a new group, once in each layout. `edit` may change the workload.
void checkBothLayouts(const Trial& trial, Shape shape, const std::function<void(Workload&)>& edit = {},
                      int sms = kUsualSms, const CallStyle& style = {});

// The same for several shapes, on one group that is made for the first.
void checkShapes(const Trial& trial, const std::vector<Shape>& shapes, const CallStyle& style = {});

// What this rank did to each peer's memory since the last call, on the emulator. It fails if that includes polls.
std::vector<LanewayLinkTraffic> takeTraffic(const Trial& trial);

// Expects the call to have returned `code` with a message that holds `words`.
void expectError(ncclResult_t result, ncclResult_t code, std::string_view words);

// Expects every rank's creation of a group to fail so, and to leave the out-pointer alone.
void expectRefused(const Trial& trial, const ncclEpGroupConfig_t& config, ncclResult_t code, std::string_view words);

void expectIncident(const OwnedGroup& group, lanewayIncident_t incident, int failed, int peer);

// Expects the group to have failed through what `origin` found, and the message to hold `words`.
void expectFailure(const Trial& trial, const OwnedGroup& group, lanewayIncident_t incident, int origin,
                   std::string_view words);

// What a failed call leaves. These wait for the stream.
void expectAllNan(const DeviceTensor& tensor);
void expectNoRows(const CounterTensors& counters);

// Makes the calls from a graph, so that the host refuses none because an earlier one has failed the group.
void replay(const Trial& trial, const std::function<void()>& calls);

// Delays one rank, so that the others get ahead.
void dawdle(const Trial& trial, int slowRank, std::chrono::milliseconds delay = std::chrono::milliseconds(30));

// Sets a variable for a scope. Its start and its end are collective, since ranks may share an environment.
class Variable {
 public:
  Variable(const Trial& trial, const char* name, const std::string& value, bool onThisRank = true);
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable();

 private:
  const Trial& trial_;
  const char* name_;
  bool sets_;
  std::optional<std::string> before_;
};

}  // namespace laneway
