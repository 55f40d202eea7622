#include "http.h"

#include <malloc.h>
#include <microhttpd.h>
#include <netdb.h>
#include <sys/resource.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <thread>

namespace moe {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr unsigned kMostConnections = 8192;
constexpr unsigned kMostIdleSeconds = 5;
constexpr size_t kMostHeadBytes = size_t{32} << 10;
constexpr size_t kMostBodyBytes = size_t{32} << 20;
constexpr auto kLongestUpload = 60s;
// Large bodies share this much until they are answered. Small ones never depend on it.
constexpr size_t kSharedBodyBytes = size_t{128} << 20;
constexpr size_t kSmallBodyBytes = size_t{64} << 10;

std::atomic<size_t> sharedBytes = 0;
std::atomic<int> openRequests = 0;

// A refused body is still read to its end, and dropped, so that its sender gets the answer.
class Request {
 public:
  explicit Request(MHD_Connection* connection) {
    ++openRequests;
    const char* encoding = MHD_lookup_connection_value(connection, MHD_HEADER_KIND, "Content-Encoding");
    if (encoding != nullptr && std::string_view(encoding) != "identity") refuse(415, "the body must not be compressed");
  }
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  ~Request() {
    sharedBytes -= share_;
    --openRequests;
  }

  bool late() const { return Clock::now() > deadline_; }

  void add(std::string_view bytes) {
    if (refusal_) return;
    const size_t size = body_.size() + bytes.size();
    if (size > kMostBodyBytes) return refuse(413, "the body is above the limit of 32 MiB");
    if (size > kSmallBodyBytes) {
      const size_t shared = sharedBytes += size - std::exchange(share_, size);
      if (shared > kSharedBodyBytes) return refuse(429, "too many large requests are open; try again soon");
    }
    body_ += bytes;
  }

  Reply answer(const HttpServer::Handler& handler, const std::string& route) const {
    try {
      return refusal_ ? replyTo(*refusal_) : handler(route, body_);
    } catch (const Refusal& refusal) {
      return replyTo(refusal);
    }
  }

 private:
  void refuse(int status, const char* cause) {
    refusal_.emplace(status, cause);
    std::string().swap(body_);
    sharedBytes -= std::exchange(share_, 0);
  }

  static Reply replyTo(const Refusal& refusal) {
    const nlohmann::json body{{"error", refusal.what()}};
    return {refusal.status, body.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)};
  }

  Clock::time_point deadline_ = Clock::now() + kLongestUpload;
  std::string body_;
  size_t share_ = 0;
  std::optional<Refusal> refusal_;
};

MHD_Result send(MHD_Connection* connection, Reply reply) {
  const std::unique_ptr<MHD_Response, decltype(&MHD_destroy_response)> response(
      MHD_create_response_from_buffer(reply.body.size(), reply.body.data(), MHD_RESPMEM_MUST_COPY),
      MHD_destroy_response);
  if (!response) return MHD_NO;
  MHD_add_response_header(response.get(), "Content-Type", reply.type);
  if (reply.status == 429) MHD_add_response_header(response.get(), "Retry-After", "1");
  return MHD_queue_response(connection, reply.status, response.get());
}

// It is called for the head, for each piece of the body, and at the end. MHD_NO closes the connection.
MHD_Result advance(void* handler, MHD_Connection* connection, const char* path, const char* method,
                   const char* /*version*/, const char* piece, size_t* pieceBytes, void** state) try {
  if (*state == nullptr) {
    *state = new Request(connection);
    return MHD_YES;
  }
  Request& request = *static_cast<Request*>(*state);
  if (*pieceBytes == 0)
    return send(connection,
                request.answer(*static_cast<HttpServer::Handler*>(handler), method + (" " + std::string(path))));
  request.add({piece, std::exchange(*pieceBytes, 0)});
  return request.late() ? MHD_NO : MHD_YES;
} catch (const std::bad_alloc&) {
  return MHD_NO;
}

void forget(void* /*unused*/, MHD_Connection* /*connection*/, void** state, MHD_RequestTerminationCode /*reason*/) {
  delete static_cast<Request*>(std::exchange(*state, nullptr));
}

}  // namespace

HttpServer::HttpServer(const std::string& host, int port, Handler handler) : handler_(std::move(handler)) {
  const std::runtime_error failure("cannot listen on " + host + ", port " + std::to_string(port));
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), nullptr, &found) != 0) throw failure;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> address(found, freeaddrinfo);
  socket_ = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int yes = 1;
  setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
  if (bind(socket_, address->ai_addr, address->ai_addrlen) != 0 || listen(socket_, SOMAXCONN) != 0) throw failure;
  // The port lies at the same offset in IPv6's address.
  getsockname(socket_, address->ai_addr, &address->ai_addrlen);
  port_ = ntohs(reinterpret_cast<const sockaddr_in*>(address->ai_addr)->sin_port);
}

void HttpServer::start() {
  // Otherwise each thread's heap would keep the memory of its largest body.
  mallopt(M_MMAP_THRESHOLD, 1 << 20);
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  const MHD_Daemon* daemon =
      MHD_start_daemon(MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD, 0, nullptr, nullptr, advance,
                       &handler_, MHD_OPTION_LISTEN_SOCKET, socket_, MHD_OPTION_NOTIFY_COMPLETED, forget, nullptr,  //
                       MHD_OPTION_CONNECTION_LIMIT, kMostConnections, MHD_OPTION_CONNECTION_TIMEOUT, kMostIdleSeconds,
                       MHD_OPTION_CONNECTION_MEMORY_LIMIT, kMostHeadBytes, MHD_OPTION_THREAD_STACK_SIZE,
                       size_t{256} << 10, MHD_OPTION_END);
  if (daemon == nullptr) throw std::runtime_error("cannot start the HTTP server");
}

void HttpServer::finish() {
  for (const auto deadline = Clock::now() + 1s; openRequests != 0 && Clock::now() < deadline;)
    std::this_thread::sleep_for(10ms);
}

}  // namespace moe
