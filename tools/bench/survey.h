// `laneway bench --report`: a fixed set of cases for a real node or cluster, and the one file that holds their results.
#pragma once

#include <fstream>
#include <mutex>
#include <string>
#include <vector>

#include "tools/bench/bench.h"

namespace laneway {

// The options of `laneway bench` for each part of the survey, the most telling first.
std::vector<std::string> surveyOptions(int ranks, int architecture);

// Lines of the benchmark's JSON, each written as its case ends. They name no host, path or user.
class SurveyFile {
 public:
  // Fails at once if the file cannot be written. Only the process of rank 0 is given a path.
  SurveyFile(std::string path, size_t cases);

  void add(const Machine& machine, const BenchResult& result, const Rounds& rounds);
  // Any thread may call this.
  void addFailure(const std::string& message);

 private:
  void write(const std::string& line);

  std::string path_;
  std::ofstream file_;
  std::mutex mutex_;
  size_t cases_;
  size_t done_ = 0;
};

}  // namespace laneway
