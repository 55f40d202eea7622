#include "tools/warm.h"

#include <CLI/CLI.hpp>

#include "engine/api/compatibility.h"
#include "runtime/error.h"
#include "runtime/kernel_cache.h"
#include "runtime/log.h"
#include "tools/gin_names.h"
#include "tools/output.h"

namespace laneway {

WarmCommand::WarmCommand(CLI::App& app) {
  app.footer("Run it as the user, and with the variables, that the program will have.");
  cases_.declareIn(app);
  cases_.declareMachineIn(app);
  for (const char* unused : {"--json", "--seed", "--skew"}) app.remove_option(app.get_option(unused));
  app.add_option("--arch", architecture_, "The GPU's architecture: 90 for sm_90")
      ->check(CLI::Range(1, 999))
      ->capture_default_str();
  app.add_option("--gin", backends_, "Across teams: GIN's backends, which `laneway doctor` shows. Takes lists")
      ->delimiter(',')
      ->check(CLI::IsMember(ginNames()))
      ->capture_default_str();
}

// The image may meet any NCCL that Laneway supports.
int WarmCommand::warm(const Case& chosen, const std::filesystem::path& cache) const {
  const int ranks = chosen.shape.ranks;
  const int teamSize = cases_.modelledTeamSize(ranks);
  int compiled = 0;
  for (const NcclHeaders& headers : embeddedSources().nccls) {
    for (const std::string& backend : backends_) {
      const GinBackend gin = ginNames().at(backend);
      if (teamSize < ranks && !supportsGin(headers.version, gin)) continue;
      Settings settings;
      const auto algorithm = algorithmFor(chosen.resolve({ranks, teamSize, gin, gin, headers.version},
                                                         modelledGpu(cases_.gpuSms, architecture_), settings));
      for (const std::string& warning : settings.warnings()) logWarningOnce(warning);
      const Cubins cubins(algorithm->plan(), cache);
      compiled += cubins.awaitAll();
      requireUsage(cubins.allIn(cache), "the kernels could not be stored in {}. Its disk may be full.", cache.string());
      if (teamSize == ranks) break;
    }
  }
  return compiled;
}

void WarmCommand::run() const {
  Settings settings;
  const std::filesystem::path cache = cacheFolder(settings);
  const auto problem = cacheProblem(cache);
  requireUsage(!problem, "{}", problem.value_or(""));
  cases_.cases(/*emulated=*/false, /*quiet=*/false, [&](const Case& chosen) {
    printTo(stdout, "{} ranks, {}: compiled {} programs\n", chosen.shape.ranks, chosen.describe(), warm(chosen, cache));
    flushOutput();
  });
  printTo(stdout, "The kernels for sm_{} and NVRTC {} are in {}.\n", architecture_, compilerInfo().version,
          cache.string());
}

}  // namespace laneway
