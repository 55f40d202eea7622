// cuBLAS for the products, and NVRTC for kernels.h.
#include <cublas_v2.h>
#include <nvrtc.h>

#include <array>

#include "arithmetic.h"

asm(".pushsection .rodata\nkernelText: .incbin \"kernels.h\"\n.byte 0\n.popsection");
extern "C" const char kernelText[];

namespace moe {
namespace {

// In the order of the variant.
constexpr std::array<const char*, std::variant_size_v<Kernel>> kNames{"Fill",      "Copy",  "Add",
                                                                      "Normalize", "Route", "Gate"};

std::string compileKernels() {
  std::string source = kernelText;
  for (const std::string name : kNames) {
    source.append("extern \"C\" __global__ void " + name).append("(moe::" + name).append(R"( body, size_t indices) {
        const size_t index = blockIdx.x * size_t{blockDim.x} + threadIdx.x;
        if (index < indices) body(index);
      })");
  }
  CUdevice device = 0;
  int major = 0;
  int minor = 0;
  check(cuCtxGetDevice(&device), "find the GPU");
  check(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device), "query the GPU");
  check(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device), "query the GPU");
  const std::string architecture = "-arch=sm_" + std::to_string(10 * major + minor);
  const std::array options{architecture.c_str(), "-default-device"};
  nvrtcProgram program = nullptr;
  size_t bytes = 0;
  check(nvrtcCreateProgram(&program, source.c_str(), "kernels.h", 0, nullptr, nullptr), "start NVRTC");
  check(nvrtcCompileProgram(program, options.size(), options.data()), "compile kernels.h");
  check(nvrtcGetCUBINSize(program, &bytes), "compile kernels.h");
  std::string cubin(bytes, '\0');
  check(nvrtcGetCUBIN(program, cubin.data()), "compile kernels.h");
  nvrtcDestroyProgram(&program);
  return cubin;
}

class GpuArithmetic : public Arithmetic {
 public:
  explicit GpuArithmetic(CUstream stream) : stream_(stream) {
    CUmodule module = nullptr;
    check(cuModuleLoadData(&module, compileKernels().data()), "load the kernels");
    for (size_t kind = 0; kind < kNames.size(); ++kind)
      check(cuModuleGetFunction(&functions_[kind], module, kNames[kind]), "load a kernel");
    // With a workspace of its own, cuBLAS allocates nothing later.
    constexpr size_t kWorkspace = size_t{8} << 20;
    check(cublasCreate(&cublas_), "start cuBLAS");
    check(cublasSetStream(cublas_, stream), "start cuBLAS");
    check(cublasSetWorkspace(cublas_, allocate<float>(kWorkspace, stream), kWorkspace * sizeof(float)), "start cuBLAS");
  }

  void run(Kernel kernel, size_t indices) override {
    constexpr unsigned kThreads = 128;
    if (indices == 0) return;
    std::array<void*, 2> arguments{std::visit([](auto& body) -> void* { return &body; }, kernel), &indices};
    check(cuLaunchKernel(functions_[kernel.index()], (indices + kThreads - 1) / kThreads, 1, 1, kThreads, 1, 1, 0,
                         stream_, arguments.data(), nullptr),
          "launch a kernel");
  }

  // cuBLAS is column-major, so it gets the transposed product.
  void multiply(const Product& product) override {
    const auto [in, weights, out, rows, inputs, outputs, blocks] = product;
    const float one = 1;
    const float zero = 0;
    check(cublasSgemmStridedBatched(cublas_, CUBLAS_OP_N, CUBLAS_OP_N, outputs, rows, inputs, &one, weights, outputs,
                                    inputs * outputs, in, inputs, rows * inputs, &zero, out, outputs, rows * outputs,
                                    blocks),
          "multiply");
  }

 private:
  CUstream stream_;
  std::array<CUfunction, kNames.size()> functions_{};
  cublasHandle_t cublas_ = nullptr;
};

}  // namespace

std::unique_ptr<Arithmetic> arithmeticOn(CUstream stream) { return std::make_unique<GpuArithmetic>(stream); }

}  // namespace moe
