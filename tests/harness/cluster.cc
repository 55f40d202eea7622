#include "tests/harness/cluster.h"

#include <fmt/ranges.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <set>

#include "runtime/format.h"
#include "tests/harness/server.h"

namespace laneway {
namespace {

MappedBoard makeBoard(const Descriptor& file, Target target, int ranks) {
  expect(ftruncate(file.get(), sizeof(Board)) == 0, "cannot size the board");
  MappedBoard board = mapBoard(file.get());
  board->target = target;
  board->ranks = ranks;
  pthread_barrierattr_t attributes;
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&board->everyone, &attributes, ranks);
  return board;
}

}  // namespace

Cluster::Cluster(Target target, int ranks)
    : boardFile_(memfd_create("laneway-board", MFD_CLOEXEC)), board_(makeBoard(boardFile_, target, ranks)) {
  const int ranksPerProcess = target.threads ? ranks : 1;
  for (int first = 0; first < ranks; first += ranksPerProcess) {
    std::vector<Descriptor> farEnds;
    std::vector<int> inherited{boardFile_.get()};
    for (int rank = 0; rank < ranksPerProcess; ++rank) {
      std::array<int, 2> ends{-1, -1};
      socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data());
      sockets_.emplace_back(ends[0]);
      inherited.push_back(farEnds.emplace_back(ends[1]).get());
    }
    std::vector<std::string> command{std::filesystem::read_symlink("/proc/self/exe"), kServeFlag,
                                     std::to_string(first)};
    for (const int descriptor : inherited) command.push_back(std::to_string(descriptor));
    processes_.emplace_back(command, output_.descriptor(), inherited);
  }
}

std::string Cluster::run(size_t scenario, uint64_t seed, std::chrono::seconds limit) {
  const Order order{scenario, seed};
  std::vector<pollfd> polled;
  std::set<int> running;
  for (const Descriptor& socket : sockets_) {
    send(socket.get(), &order, sizeof(order), MSG_NOSIGNAL);
    running.insert(static_cast<int>(polled.size()));
    polled.push_back({.fd = socket.get(), .events = POLLIN, .revents = 0});
  }
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!running.empty() && std::chrono::steady_clock::now() < deadline) {
    if (poll(polled.data(), polled.size(), /*timeout=*/100) <= 0) continue;
    for (int rank = 0; rank < ranks(); ++rank) {
      if (polled[rank].revents == 0) continue;
      std::array<char, 4096> bytes{};
      const ssize_t size = recv(polled[rank].fd, bytes.data(), bytes.size(), 0);
      if (size <= 0) return formatted("rank {} ended without an answer", rank);
      const std::string_view answer(bytes.data(), size);
      if (answer != kPassed) return formatted("rank {}: {}", rank, answer);
      polled[rank].fd = -1;
      running.erase(rank);
    }
  }
  return running.empty() ? "" : formatted("still running after {} s: rank {}", limit.count(), fmt::join(running, ", "));
}

std::string Cluster::close() {
  sockets_.clear();
  for (Process& process : processes_) {
    const std::optional<int> status = process.wait(std::chrono::seconds(30));
    if (status != 0) return status ? formatted("a rank ended with status {}", *status) : "a rank did not end";
  }
  return "";
}

}  // namespace laneway
