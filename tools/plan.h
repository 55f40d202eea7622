// `laneway plan`: what the library would do with a case on a cluster. It needs no GPU.
#pragma once

#include <string>

#include "tools/case.h"

namespace laneway {

struct PlanOptions : Case {
  int teamSize = 0;
  int gpuSms = 0;
  std::string gin = "gdaki";
  // GB/s that a rank can send.
  double nvlinkSpeed = 0;  // 0 takes that of the library's link model
  double networkSpeed = 50;
  double addedLatencyUs = 0;
};

// Fails as group creation would for a case beyond the library's limits.
std::string planAsTable(const PlanOptions& options);
std::string planAsJson(const PlanOptions& options);

}  // namespace laneway
