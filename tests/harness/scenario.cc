#include "tests/harness/scenario.h"

#include <sys/socket.h>

#include <algorithm>
#include <numeric>

#include "tests/scenarios/common.h"

namespace laneway {

Trial::Trial(const Rank& ownRank, Board& board, int socket, uint64_t givenSeed, const Scenario& scenario)
    : rank(ownRank),
      seed(givenSeed),
      lowLatency(scenario.has(kLowLatency)),
      usualRanks(scenario.ranks),
      board_(board),
      socket_(socket),
      scenario_(scenario) {}

Shape Trial::fit(Shape shape) const {
  if (rank.ranks() != usualRanks && shape.ranks != rank.ranks())
    shape.experts = std::min(shape.experts / usualRanks, kMaxExperts / rank.ranks()) * rank.ranks();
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
  // The loopback plugin copies with kernels.
  const int spare = target().acrossTeams() && !target().emulated ? 4 : 0;
  return (Device(rank.index() % deviceCount()).limits().sms - spare) / roommates;
}

std::chrono::nanoseconds Trial::shortTimeout() const {
  return std::chrono::milliseconds(1500) * std::max(rank.ranks() / 8, 1);
}

void Trial::withNewCommunicator(const std::function<void(Rank&, const Trial&)>& body) const {
  if (rank.index() == 0) board_.id = makeUniqueId();
  board_.meet();
  Rank other(rank.index(), rank.ranks(), rank.index() % deviceCount(), board_.id, [&] { board_.meet(); });
  other.teams = rank.teams;
  body(other, Trial(other, board_, socket_, seed, scenario_));
  other.meet();
}

const std::vector<Scenario>& scenarios() {
  static const std::vector<Scenario> table = [] {
    std::vector<Scenario> all;
    for (const auto& part :
         {rowScenarios(),          budgetScenarios(),    sequenceScenarios(),   creationScenarios(),
          argumentScenarios(),     incidentScenarios(),  propertyScenarios(),   strictnessScenarios(),
          lowLatencyScenarios(),   maskScenarios(),      serverScenarios(),     backwardScenarios(),
          gradientScenarios(),     windowScenarios(),    recipeScenarios(),     signalScenarios(),
          handleScenarios(),       modeScenarios(),      scaleScenarios(),      capacityScenarios(),
          statisticsScenarios(),   trainerScenarios(),   teamScenarios(),       wrapperScenarios(),
          failureScenarios(),      departureScenarios(), setUpScenarios(),      residencyScenarios(),
          handleOptionScenarios(), placementScenarios(), invarianceScenarios(), smallBatchScenarios(),
          decodingScenarios()}) {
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
