// `laneway run`: starts a program with Laneway loaded before any other libnccl_ep.so.
#pragma once

#include <string>
#include <vector>

namespace CLI {  // NOLINT(readability-identifier-naming): CLI11's name
class App;
}

namespace laneway {

class RunCommand {
 public:
  explicit RunCommand(CLI::App& app);

  // Becomes the program. If that cannot start, this returns the status that a shell would.
  int run();

 private:
  std::vector<std::string> command_;
  std::string nccl_;
  bool emulate_ = false;
};

}  // namespace laneway
