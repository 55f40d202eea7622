// Calls on a stream that has fewer SMs than the kernels have blocks.
#include "tests/scenarios/common.h"

namespace laneway {
namespace {

constexpr int kGreenSms = 8;

struct GreenApi {
  const SharedLibrary& library = driver().library;
  LANEWAY_IMPORT(cuDeviceGetDevResource);
  LANEWAY_IMPORT(cuDevSmResourceSplitByCount);
  LANEWAY_IMPORT(cuDevResourceGenerateDesc);
  LANEWAY_IMPORT(cuGreenCtxCreate);
  LANEWAY_IMPORT(cuGreenCtxStreamCreate);
  LANEWAY_IMPORT(cuGreenCtxDestroy);
};

// A stream of a green context.
class NarrowStream {
 public:
  explicit NarrowStream(const Trial& trial) {
    constexpr std::string_view kAction = "make a green context";
    const CUdevice device = trial.rank.index() % deviceCount();
    CUdevResource whole{};
    CUdevResource part{};
    CUdevResourceDesc description = nullptr;
    unsigned groups = 1;
    check(api_.cuDeviceGetDevResource(device, &whole, CU_DEV_RESOURCE_TYPE_SM), kAction);
    check(api_.cuDevSmResourceSplitByCount(&part, &groups, &whole, nullptr, 0, kGreenSms), kAction);
    check(api_.cuDevResourceGenerateDesc(&description, &part, 1), kAction);
    check(api_.cuGreenCtxCreate(&green_, description, device, CU_GREEN_CTX_DEFAULT_STREAM), kAction);
    check(api_.cuGreenCtxStreamCreate(&stream_, green_, CU_STREAM_NON_BLOCKING, 0), kAction);
  }
  NarrowStream(const NarrowStream&) = delete;
  NarrowStream& operator=(const NarrowStream&) = delete;
  ~NarrowStream() {
    driver().cuStreamDestroy(stream_);
    api_.cuGreenCtxDestroy(green_);
  }

  CUstream get() const { return stream_; }

 private:
  GreenApi api_;
  CUgreenCtx green_ = nullptr;
  CUstream stream_ = nullptr;
};

void fewerSmsThanBlocks(const Trial& trial) {
  const NarrowStream narrow(trial);
  for (const unsigned masks : {0, 1}) {
    const Shape shape = trial.fit({.expertMajor = masks != 0});
    ncclEpGroupConfig_t config = testConfigFor(shape, 2 * kGreenSms);
    config.enable_mask = masks;
    const OwnedGroup group = createGroup(trial.rank, config);
    const Layer layer(trial.rank, Workload(shape, trial.seed));
    const OwnedHandle handle = initHandle(group, shape);
    if (!trial.lowLatency) {
      expectError(ncclEpUpdateHandle(handle.get(), layer.ids.get(), nullptr, narrow.get()), ncclInvalidUsage,
                  "has 8 SMs, but routing needs 16");
    }
    trial.rank.meet();
    layer.update(handle);
    trial.rank.meet();
    expectSuccess(ncclEpDispatch(handle.get(), &layer.dispatchInputs, &layer.dispatchOutputs,
                                 &layer.dispatchCounters.info, nullptr, narrow.get()));
    expectSuccess(ncclEpCombine(handle.get(), &layer.combineInputs, &layer.combineOutputs, nullptr, narrow.get()));
    synchronize(narrow.get());
    layer.checkAll();
    expectIncident(group, LANEWAY_INCIDENT_NONE, 0, -1);
    trial.rank.meet();
  }
}

}  // namespace

std::vector<Scenario> residencyScenarios() {
  return {{"a stream has fewer SMs than a call has blocks", 2, fewerSmsThanBlocks,
           kBothAlgorithms | kProcessesOnly | kProtocol | kHeavy}};
}

}  // namespace laneway
