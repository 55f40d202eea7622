// `laneway bench`: its options, and the run over its cases.
#pragma once

#include "tools/bench/bench.h"
#include "tools/case_options.h"
#include "tools/launcher.h"

namespace laneway {

class BenchCommand {
 public:
  explicit BenchCommand(CLI::App& app);
  void run();

 private:
  void declareModes(CLI::App& app);
  void declareBaselines(CLI::App& app);
  void declareLinks(CLI::App& app);
  void prepareMachine();
  void adjust(Case& chosen) const;
  std::vector<Case> cases() const;
  void runCases();
  void runSurvey();
  void runSizes();
  void onRanks(const std::function<void(Rank&, const Machine&)>& body) const;
  bool hasRankZero() const { return !launched_ || launched_->rank == 0; }
  int roommates() const;
  int smsPerRank() const;

  CaseOptions cases_;
  BenchOptions options_;
  std::vector<std::string> sizes_;
  std::string root_;
  std::string report_;
  bool emulate_ = false;
  std::optional<Launched> launched_;
};

}  // namespace laneway
