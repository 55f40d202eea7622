// What the benchmark times: the library, or something that it is measured against.
#pragma once

#include <stdexcept>

#include "tools/case.h"

namespace laneway {

// All ranks throw this when they make a contender that cannot run the case. The benchmark goes on without it.
class Refusal : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// One rank's side. All ranks take the steps in their order, each any number of times and then its check.
class Contender {
 public:
  Contender() = default;
  Contender(const Contender&) = delete;
  Contender& operator=(const Contender&) = delete;
  virtual ~Contender() = default;

  // Only queues work on the rank's stream.
  virtual void queue(Step step) = 0;
  // Fails at the first difference from the reference. It also writes the inputs of the next step.
  virtual void check(Step step) = 0;
};

}  // namespace laneway
