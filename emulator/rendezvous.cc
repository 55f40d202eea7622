#include "emulator/rendezvous.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <system_error>
#include <thread>

#include "emulator/communicator.h"
#include "runtime/format.h"

namespace laneway::emulator {
namespace {

void check(bool succeeded, std::string_view address) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), formatted("cannot meet at {}", address));
}

struct Socket {
  explicit Socket(int opened) : number(opened) {}
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() { close(number); }
  int number;
};

}  // namespace

std::shared_ptr<SharedMemory> findLobby(std::string_view address, int rank, int ranks) {
  // A name that starts with a zero byte is no file, and ends with its socket.
  sockaddr_un place{.sun_family = AF_UNIX, .sun_path = {}};
  formatted("laneway-emulator-{}-{}", getuid(), address).copy(&place.sun_path[1], sizeof(place.sun_path) - 1);
  const auto* named = reinterpret_cast<const sockaddr*>(&place);
  const Socket own(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  if (rank == 0) {
    auto lobby = Communicator::makeLobby();
    const SharedName name = lobby->name();
    check(bind(own.number, named, sizeof(place)) == 0 && listen(own.number, ranks) == 0, address);
    for (int told = 1; told < ranks; ++told) {
      const Socket peer(accept4(own.number, nullptr, nullptr, SOCK_CLOEXEC));
      check(send(peer.number, &name, sizeof(name), MSG_NOSIGNAL) == sizeof(name), address);
    }
    return lobby;
  }
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (connect(own.number, named, sizeof(place)) != 0) {
    check(std::chrono::steady_clock::now() < deadline, address);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  SharedName name{};
  check(recv(own.number, &name, sizeof(name), 0) == sizeof(name), address);
  return SharedMemory::open(name);
}

}  // namespace laneway::emulator
