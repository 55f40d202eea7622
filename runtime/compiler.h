// Turning an embedded template into a cubin with NVRTC.
#pragma once

#include <nccl.h>

#include <optional>
#include <string>
#include <vector>

#include "runtime/embedded_sources.h"

namespace laneway {

// One compilation.
struct Program {
  std::vector<std::string> files;       // embedded templates
  std::string spec;                     // the text of "spec.h"
  int architecture;                     // 90 for sm_90
  int ncclVersion = NCCL_VERSION_CODE;  // chooses NCCL's device headers
  std::vector<SourceFile> ownFiles{};   // beside the embedded ones
  std::vector<std::string> options{};   // beside NVRTC's usual ones
  std::optional<int> actsAs{};          // an earlier architecture, to whose instructions the kernels keep
};

// The NVRTC that the process uses. Fails if there is none that can work.
struct CompilerInfo {
  std::string version;
  std::string file;
};
CompilerInfo compilerInfo();

// Everything that decides the program's cubin. The digest of the sources covers NCCL's device headers.
std::string cacheKey(const Program& program);

// Needs no GPU and no file. Several threads may compile at once.
std::string compile(const Program& program);

}  // namespace laneway
