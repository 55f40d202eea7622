#include "tools/launcher.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "jit_templates/parameters.h"
#include "runtime/error.h"

namespace laneway {
namespace {

constexpr int kUsualPort = 29600;
constexpr int kLargestPort = 65535;

struct Variables {
  const char* rank;
  const char* ranks;
  const char* localRank;
  const char* localRanks;
};

// Innermost first, since torchrun and mpirun may themselves be started by srun.
constexpr std::array<Variables, 4> kLaunchers{{
    {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"},
}};

int numberIn(const std::string& text, const char* name, int least, int most) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  require(error == std::errc() && end == text.data() + text.size() && number >= least && number <= most,
          "{} is '{}', but it must be a number from {} to {}.", name, text, least, most);
  return number;
}

// "gpu[08-11,15]-ib,other" gives "gpu08-ib".
std::string firstHostIn(const std::string& list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return host;
}

std::string rootHost(Settings& settings, const Variables& variables) {
  if (settings.text(variables.localRanks) == settings.text(variables.ranks)) return "127.0.0.1";
  if (const auto host = settings.text("MASTER_ADDR")) return *host;
  for (const char* name : {"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"}) {
    if (const auto list = settings.text(name)) return firstHostIn(*list);
  }
  fail(ncclInvalidArgument, "the launcher does not say where rank 0 is. Add --root with its host.");
}

// torchrun itself listens at MASTER_PORT.
std::string withPort(const std::string& host, Settings& settings) {
  const bool ipv6 = !host.starts_with('[') && std::ranges::count(host, ':') > 1;
  if (const size_t colon = host.rfind(':'); !ipv6 && colon != std::string::npos && !host.ends_with(']')) {
    numberIn(host.substr(colon + 1), "the port of --root", 1, kLargestPort);
    return host;
  }
  const auto taken = settings.text("MASTER_PORT");
  const int port = taken ? numberIn(*taken, "MASTER_PORT", 1, kLargestPort - 1) + 1 : kUsualPort;
  return ipv6 ? formatted("[{}]:{}", host, port) : formatted("{}:{}", host, port);
}

}  // namespace

std::optional<Launched> launchedAs(Settings& settings, const std::string& root) {
  for (const Variables& variables : kLaunchers) {
    const auto rank = settings.text(variables.rank);
    const auto ranks = settings.text(variables.ranks);
    const auto localRank = settings.text(variables.localRank);
    if (!rank || !ranks || !localRank) continue;
    Launched launched;
    launched.ranks = numberIn(*ranks, variables.ranks, 1, kMaxRanks);
    if (launched.ranks == 1) break;
    launched.rank = numberIn(*rank, variables.rank, 0, launched.ranks - 1);
    launched.localRank = numberIn(*localRank, variables.localRank, 0, launched.ranks - 1);
    launched.root = withPort(root.empty() ? rootHost(settings, variables) : root, settings);
    return launched;
  }
  require(root.empty(), "--root needs a launcher that starts several processes: torchrun, mpirun or srun.");
  return std::nullopt;
}

}  // namespace laneway
