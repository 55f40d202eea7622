#include "tests/harness/server.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <optional>
#include <thread>

#include "tests/harness/scenario.h"

namespace laneway {
namespace {

void serve(Board& board, int index, int socket) {
  std::optional<Rank> rank;
  try {
    if (index == 0) board.id = makeUniqueId();
    board.meet();
    rank.emplace(index, board.ranks, index % deviceCount(), board.id, [&] { board.meet(); });
    for (int peer = 0; peer < board.ranks; ++peer) rank->teams.push_back(board.target.teamOf(peer, board.ranks));
    for (Order order{}; recv(socket, &order, sizeof(order), 0) == sizeof(order);) {
      const Scenario& scenario = scenarios().at(order.scenario);
      if (board.target.emulated) emulatorApi().lanewayEmulatorSetSeed(order.seed);
      const Trial trial(*rank, board, socket, order.seed, scenario);
      scenario.run(trial);
      trial.pass();
    }
  } catch (const std::exception& error) {
    // The peers may be waiting for this rank, so it cleans nothing up. The test ends them all.
    const std::string_view message = error.what();
    send(socket, message.data(), message.size(), MSG_NOSIGNAL);
    while (true) pause();
  }
}

// NCCL reads these. Hosts have names that sort in another order than their ranks.
void formTeams(const Board& board, int rank) {
  const Target& target = board.target;
  if (target.threads) {
    setenv("NCCL_LSA_TEAM_SIZE", std::to_string(target.teamSize).c_str(), /*overwrite=*/1);
  } else {
    setenv("NCCL_HOSTID", std::to_string(kMaxRanks - target.teamOf(rank, board.ranks)).c_str(), /*overwrite=*/1);
  }
  if (target.emulated) return;
  setenv("NCCL_RMA_PLUGIN", (topFolder() / "tests/libloopback_rma.so").c_str(), /*overwrite=*/1);
  // NCCL's host-side puts would take another spinning thread for each rank, and starve the GIN proxies.
  setenv("NCCL_RMA_DISABLE", "1", /*overwrite=*/0);
}

}  // namespace

int serveRanks(const std::vector<std::string>& words) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const MappedBoard board = mapBoard(std::stoi(words.at(1)));
  prepareRanks();
  int rank = std::stoi(words[0]);
  if (board->target.acrossTeams()) formTeams(*board, rank);
  if (board->target.wideWarps) setenv("LANEWAY_EMULATOR_WIDE_WARPS", "1", /*overwrite=*/1);
  if (board->target.efa) setenv("NCCL_GIN_TYPE", "5", /*overwrite=*/1);
  if (board->target.asAmpere) setenv("LANEWAY_ACT_AS", "80", /*overwrite=*/1);
  if (board->target.ownGpus) setenv("LANEWAY_LINK_GBPS", "370", /*overwrite=*/1);
  if (board->target.emulated) useEmulator();
  std::vector<std::jthread> threads;
  for (size_t word = 2; word < words.size(); ++word)
    threads.emplace_back(serve, std::ref(*board), rank++, std::stoi(words[word]));
  return EXIT_SUCCESS;
}

}  // namespace laneway
