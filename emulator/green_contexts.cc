// The driver's calls for green contexts, whose streams run on some of the SMs only.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <array>
#include <numeric>

#include "emulator/stream.h"

using namespace laneway::emulator;  // NOLINT(google-build-using-namespace): the entry points must be global

namespace {

// A green context, and the description that it is made from, point to their number of SMs in this table.
int* entryFor(unsigned sms) {
  static std::array<int, kSms + 1> table = [] {
    std::array<int, kSms + 1> numbers{};
    std::iota(numbers.begin(), numbers.end(), 0);
    return numbers;
  }();
  return &table.at(sms);
}

CUresult describe(CUdevResource* resource, CUdevResourceType type, unsigned sms) {
  *resource = {};
  resource->type = type;
  resource->sm.smCount = sms;
  return type == CU_DEV_RESOURCE_TYPE_SM && sms <= kSms ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

CUresult cuDeviceGetDevResource(CUdevice /*device*/, CUdevResource* resource, CUdevResourceType type) {
  return describe(resource, type, kSms);
}

// Makes one group, of exactly that many SMs.
CUresult cuDevSmResourceSplitByCount(CUdevResource* result, unsigned* groups, const CUdevResource* input,
                                     CUdevResource* /*remaining*/, unsigned /*flags*/, unsigned sms) {
  *groups = 1;
  return describe(result, input->type, sms);
}

CUresult cuDevResourceGenerateDesc(CUdevResourceDesc* description, CUdevResource* resources, unsigned count) {
  *description = reinterpret_cast<CUdevResourceDesc>(entryFor(resources->sm.smCount));
  return count == 1 ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGreenCtxCreate(CUgreenCtx* green, CUdevResourceDesc description, CUdevice /*device*/, unsigned /*flags*/) {
  *green = reinterpret_cast<CUgreenCtx>(description);
  return CUDA_SUCCESS;
}

CUresult cuGreenCtxDestroy(CUgreenCtx /*green*/) { return CUDA_SUCCESS; }

CUresult cuGreenCtxGetDevResource(CUgreenCtx green, CUdevResource* resource, CUdevResourceType type) {
  return describe(resource, type, *reinterpret_cast<const int*>(green));
}

CUresult cuGreenCtxStreamCreate(CUstream* stream, CUgreenCtx green, unsigned flags, int /*priority*/) {
  const CUresult result = cuStreamCreate(stream, flags);
  if (result == CUDA_SUCCESS) Context::current()->stream(*stream).greenSms = reinterpret_cast<const int*>(green);
  return result;
}

CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx* green) {
  *green = reinterpret_cast<CUgreenCtx>(const_cast<int*>(Context::current()->stream(stream).greenSms));
  return CUDA_SUCCESS;
}
