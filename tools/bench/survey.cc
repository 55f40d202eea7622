#include "tools/bench/survey.h"

#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>

#include "engine/core/offsets.h"
#include "runtime/compiler.h"
#include "runtime/error.h"
#include "runtime/topology.h"
#include "tools/bench/report.h"

namespace laneway {

std::vector<std::string> surveyOptions(int ranks, int architecture) {
  const double link = LinkModel::usualFor(architecture).gbPerS;
  const std::string experts = formatted("--experts {} ", roundUp(256, ranks));
  const std::string large = experts + "--rounds 5 --calls 4 ";
  const std::string small = experts + "--rounds 9 --calls 10 ";
  return {large + "--one-sided --floor",
          large + "--layout expert-major",
          large + "--layout expert-major --backward --weighted",
          large + "--window",
          large + "--fp8",
          large + "--hidden 2048",
          large + formatted("--link {:g},{:g}", link / 2, link * 2),
          large + "--sms 8,32",
          small + "--tokens 128",
          small + "--algorithm ll --graph --tokens 8,128",
          small + "--algorithm ll --graph --tokens 8,128 --send-only",
          small + "--algorithm ll --graph --layout expert-major --fp8"};
}

SurveyFile::SurveyFile(std::string path, size_t cases) : path_(std::move(path)), cases_(cases) {
  if (path_.empty()) return;
  file_.open(path_);
  write("");
}

void SurveyFile::add(const Machine& machine, const BenchResult& result, const Rounds& rounds) {
  auto json = asObject(machine, result, rounds);
  json["report"] = {{"case", ++done_},
                    {"cases", cases_},
                    {"laneway", LANEWAY_VERSION},
                    {"nccl", ncclVersionText(nccl().version)},
                    {"nvrtc", compilerInfo().version},
                    {"cuda_driver", cudaVersionText(driver().version)}};
  write(asLine(json));
}

void SurveyFile::addFailure(const std::string& message) {
  const nlohmann::ordered_json json{{"format_version", kBenchFormatVersion}, {"failure", message}};
  write(asLine(json));
}

void SurveyFile::write(const std::string& line) {
  const std::lock_guard lock(mutex_);
  if (!path_.empty() && !(file_ << line << std::flush))
    fail(ncclSystemError, "cannot write {}: {}.", path_, std::strerror(errno));
}

}  // namespace laneway
