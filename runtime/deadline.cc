#include "runtime/deadline.h"

#include <future>

#include "runtime/driver_api.h"

namespace laneway {

bool Deadline::runs(std::function<void()> work) const {
  CUcontext context = nullptr;
  driver().cuCtxGetCurrent(&context);
  std::packaged_task<void()> task([context, work = std::move(work)] {
    driver().cuCtxSetCurrent(context);
    work();
  });
  std::future<void> outcome = task.get_future();
  std::thread thread(std::move(task));
  if (outcome.wait_until(end_) == std::future_status::timeout) {
    thread.detach();
    return false;
  }
  thread.join();
  outcome.get();
  return true;
}

}  // namespace laneway
