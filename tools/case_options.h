// The options that both `bench` and `plan` take, and the cases that they name.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tools/case.h"

namespace CLI {  // NOLINT(readability-identifier-naming): CLI11's name
class App;
class Validator;
}  // namespace CLI

namespace laneway {

constexpr int kUsualRanks = 8;

struct CaseOptions {
  Case chosen{.shape = {.ranks = 0, .tokens = 0, .hidden = 0, .experts = 0, .topk = 0}};
  // There is a case for each combination of these.
  std::vector<std::string> presets;
  std::vector<double> skews;
  std::vector<std::string> sms;
  std::vector<std::string> tokens;
  std::vector<double> links;
  std::vector<double> latencies;
  std::string algorithm = "ht";
  std::string layout;
  std::string dtype = "bf16";
  int replicas = -1;  // then there is no table
  std::string sum;
  std::string routing;
  std::string fit;
  Cells idColumns;
  int teamSize = 0;
  int gpuSms = 132;
  bool json = false;

  void declareIn(CLI::App& app);
  // For the commands that route a batch. `readTraces` says on stderr what it has read, unless it is `quiet`.
  void declareTracesIn(CLI::App& app);
  void readTraces(bool quiet);
  // For the commands that model a machine instead of asking it.
  void declareMachineIn(CLI::App& app);
  int modelledTeamSize(int ranks) const;

  // Fills in what the user left open. `adjust` may change a case or fail for it. A sweep leaves out the cases that
  // fail, and says so on stderr unless it is `quiet`; if none is left, the first failure ends it.
  std::vector<Case> cases(bool emulated, bool quiet, const std::function<void(Case&)>& adjust) const;
};

// Flags that each choose a format, and exclude each other.
struct FormatFlag {
  const char* name;
  lanewayQuantization_t format;
  const char* help;
};
void addFormatFlags(CLI::App& app, lanewayQuantization_t& chosen, const std::vector<FormatFlag>& flags);

// Each word is a number, perhaps with K or M for 2^10 or 2^20, or a range such as 1..4K, which doubles.
std::vector<int> numbersIn(const std::vector<std::string>& words, const char* option, int largest);

// For an option that takes fractions. Unlike CLI::Range, it refuses NaN.
CLI::Validator between(double least, double most);

}  // namespace laneway
