#include "tests/harness/scenario.h"

#include <sys/socket.h>

#include <algorithm>
#include <numeric>

#include "tests/scenarios/common.h"

namespace laneway {

Shape Trial::fit(Shape shape) const {
  shape.ranks = rank.ranks();
  shape.lowLatency = lowLatency;
  return shape;
}

void Trial::pass() const { send(socket_, kPassed.data(), kPassed.size(), MSG_NOSIGNAL); }

int64_t Trial::sum(int64_t number) const {
  board_.numbers[rank.index()] = number;
  board_.meet();
  const int64_t total = std::accumulate(board_.numbers.begin(), board_.numbers.begin() + rank.ranks(), int64_t{0});
  board_.meet();
  return total;
}

int Trial::mostSms() const {
  const int roommates = target().threads ? ranksPerDevice(rank.ranks()) : 1;
  return Device(rank.index() % deviceCount()).limits().sms / roommates;
}

const std::vector<Scenario>& scenarios() {
  static const std::vector<Scenario> table = [] {
    std::vector<Scenario> all;
    for (const auto& part :
         {rowScenarios(),      budgetScenarios(),   sequenceScenarios(),   creationScenarios(),   argumentScenarios(),
          incidentScenarios(), propertyScenarios(), strictnessScenarios(), lowLatencyScenarios(), maskScenarios(),
          serverScenarios(),   backwardScenarios(), gradientScenarios(),   windowScenarios(),     recipeScenarios(),
          signalScenarios(),   handleScenarios(),   modeScenarios(),       statisticsScenarios(), trainerScenarios()}) {
      for (Scenario scenario : part) {
        if (!scenario.has(kLowLatency)) all.push_back(scenario);
        if (!scenario.has(kLowLatency) && !scenario.has(kBothAlgorithms)) continue;
        scenario.name += " (low latency)";
        scenario.traits |= kLowLatency;
        all.push_back(scenario);
      }
    }
    std::ranges::sort(all, {}, [](const Scenario& one) { return std::pair(one.ranks, std::string_view(one.name)); });
    return all;
  }();
  return table;
}

}  // namespace laneway
