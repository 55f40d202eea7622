// `laneway warm`: compiles the kernels of a shape into the cache. It needs NVRTC, but no GPU and no NCCL.
#pragma once

#include <filesystem>

#include "tools/case_options.h"

namespace laneway {

class WarmCommand {
 public:
  explicit WarmCommand(CLI::App& app);
  void run() const;

 private:
  // Returns how many programs it compiled.
  int warm(const Case& chosen, const std::filesystem::path& cache) const;

  CaseOptions cases_;
  int architecture_ = 90;
  std::vector<std::string> backends_{"gdaki", "proxy"};
};

}  // namespace laneway
