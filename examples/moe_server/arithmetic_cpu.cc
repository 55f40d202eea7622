// The emulator's device memory is host memory, so the CPU does the arithmetic.
#include <algorithm>
#include <deque>
#include <functional>

#include "arithmetic.h"

namespace moe {
namespace {

class CpuArithmetic : public Arithmetic {
 public:
  explicit CpuArithmetic(CUstream stream) : stream_(stream) {}

  void run(Kernel kernel, size_t indices) override {
    const auto loop = [indices](const auto& body) {
      for (size_t index = 0; index < indices; ++index) body(index);
    };
    queue([=] { std::visit(loop, kernel); });
  }

  void multiply(const Product& product) override {
    queue([product] {
      const auto [in, weights, out, rows, inputs, outputs, blocks] = product;
      std::fill_n(out, blocks * rows * outputs, 0.0F);
      for (size_t row = 0; row < blocks * rows; ++row) {
        for (size_t input = 0; input < inputs; ++input) {
          const float factor = in[row * inputs + input];
          const float* line = weights + (row / rows * inputs + input) * outputs;
          for (size_t output = 0; output < outputs && factor != 0; ++output)
            out[row * outputs + output] += factor * line[output];
        }
      }
    });
  }

 private:
  using Work = std::function<void()>;

  void queue(Work work) {
    CUstreamCaptureStatus status{};
    check(cuStreamIsCapturing(stream_, &status), "query the stream");
    if (status == CU_STREAM_CAPTURE_STATUS_NONE) {
      check(cuStreamSynchronize(stream_), "finish a kernel");
      return work();
    }
    const auto call = [](void* kept) { (*static_cast<Work*>(kept))(); };
    check(cuLaunchHostFunc(stream_, call, &captured_.emplace_back(std::move(work))), "capture a host function");
  }

  CUstream stream_;
  std::deque<Work> captured_;
};

}  // namespace

std::unique_ptr<Arithmetic> arithmeticOn(CUstream stream) { return std::make_unique<CpuArithmetic>(stream); }

}  // namespace moe
