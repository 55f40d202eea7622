// An HTTP server whose memory is bounded, and whose clients cannot hold each other up.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace moe {

struct Reply {
  int status;
  std::string body;
  const char* type = "application/json";
};

// A handler may throw this. The client gets {"error": cause}.
struct Refusal : std::runtime_error {
  Refusal(int code, const std::string& cause) : std::runtime_error(cause), status(code) {}
  int status;
};

// Each connection has a thread, on which the handler may wait.
class HttpServer {
 public:
  // `route` is the method and the path, as in "GET /health".
  using Handler = std::function<Reply(const std::string& route, std::string_view body)>;

  // Takes the port, where clients wait until `start`.
  HttpServer(const std::string& host, int port, Handler handler);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;

  int port() const { return port_; }
  // The server then runs until the process ends.
  void start();
  // Gives the requests that have arrived a second to be answered.
  static void finish();

 private:
  Handler handler_;
  int socket_ = -1;
  int port_ = 0;
};

}  // namespace moe
