#include <algorithm>

#include "engine/agreement.h"
#include "engine/group.h"
#include "tests/catch.h"
#include "tests/configs.h"

namespace laneway {
namespace {

using namespace ht;  // NOLINT(google-build-using-namespace): its plans are the subject here

void checkSlots(const Tiling& tiling, int slots, const GroupConfig& config) {
  CHECK(tiling.tileBytes % kVectorBytes == 0);
  CHECK(uint64_t{tiling.tileBytes} * tiling.tiles >= tiling.rowBytes);
  CHECK(uint64_t{tiling.scaleTileBytes} * tiling.tiles >= tiling.scaleRowBytes);
  CHECK(tiling.weightsOffset >= tiling.tileBytes + tiling.scaleTileBytes);
  CHECK(tiling.spareOffset >= tiling.weightsOffset + tiling.weightBytes);
  CHECK(tiling.listOffset >= tiling.spareOffset);
  CHECK(pipeSharedBytes(config, tiling, slots) <= static_cast<size_t>(config.device.sharedBytes));
}

void checkRing(const Ring& ring, const Rings& rings) {
  CHECK(ring.depth >= 2);
  CHECK(uint64_t{ring.depth} * ring.recordsPerStep * ring.recordBytes <= rings.laneBytes);
}

void checkDispatch(const GroupPlan& plan, Pass pass, RowShape rows) {
  CAPTURE(rows.bytes, rows.scaleBytes);
  const Tiling tiling = dispatchTiling(plan.config, plan.spec, rows);
  checkSlots(tiling, plan.spec.dispatchWorkers, plan.config);
  const PipeLayout& layout = plan.window.dispatch[pass];
  const Ring ring = dispatchRing(plan.config, tiling, layout, plan.spec.dispatchBlocks[pass]);
  checkRing(ring, layout.rings);
  CHECK((ring.depth % kChunks == 0 || !plan.config.acrossTeams()));
  checkRing(directRing(tiling, layout), layout.rings);
}

void checkSums(const Tiling& tiling, int slots, int terms, const GroupConfig& config) {
  checkSlots(tiling, slots, config);
  CHECK(uint64_t{tiling.tileBytes} * (tiling.tiles - 1) < tiling.rowBytes);
  CHECK(tiling.listOffset - tiling.spareOffset >= std::max(terms * kVectorBytes, tiling.tileBytes));
  CHECK(tiling.slotBytes - tiling.listOffset >= terms * sizeof(Term));
}

// No run on the emulator could show that a bundle waits for itself, since its warps are narrow.
void checkBundles(CombineCall call, const GroupConfig& config) {
  bundleRows(config, call);
  if (call.bundleBits == 0) return;
  checkSlots(call.tiling, call.crew.producers, config);
  CHECK(call.tiling.listOffset >= call.ring.recordBytes << call.bundleBits);
  CHECK(call.tiling.slotBytes - call.tiling.listOffset >= sizeof(Push) << call.bundleBits);
  CHECK(call.crew.consumers >= 1);
  CHECK(call.firstSteps >= 1);
  CHECK(call.firstSteps + divideUp(kThreadsPerWarp, config.ranks) <= call.ring.depth);
}

void checkCalls(const GroupPlan& plan, Pass pass) {
  const GroupConfig& config = plan.config;
  const Crew crew = plan.spec.combineCrews[0];
  for (const uint32_t bytes : {16U, 2112U, 4096U, 14336U, 16384U, 16448U, config.maxRowBytes}) {
    for (const int topk : {1, 9, config.maxTopk}) {
      if (bytes > config.maxRowBytes) continue;
      CAPTURE(bytes, topk);
      checkDispatch(plan, pass, {.bytes = bytes, .topk = topk, .weights = true});
      if (bytes > 16) {
        checkDispatch(plan, pass, {.bytes = 16, .topk = topk, .scaleBytes = bytes - 16, .weights = true});
        checkDispatch(plan, pass, {.bytes = bytes - 16, .topk = topk, .scaleBytes = 16, .weights = true});
        checkDispatch(plan, pass, {bytes / 2, topk, bytes / 64, /*weights=*/true, /*quantized=*/true});
      }
      const Tiling staged = combineTiling(config, crew, {bytes, topk});
      checkSums(staged, crew.producers, topk, config);
      const PipeLayout& layout = plan.window.combine[pass];
      const int lanes = plan.spec.combineBlocks[pass];
      CombineCall call{};
      call.crew = crew;
      call.tiling = staged;
      call.ring = combineRing(config, staged, layout, lanes, topk);
      checkRing(call.ring, layout.rings);
      checkBundles(call, config);
      if (config.acrossTeams()) checkRing(sumRing(config, staged, layout, lanes, topk), layout.inboxes);
      const DirectPlan direct = planDirectCombine(config, crew, {bytes, topk});
      checkSums(direct.tiling, direct.workers, std::min(topk, config.teamSize), config);
    }
  }
}

}  // namespace

TEST_CASE("every call's tiling fits the window and shared memory") {
  const int sharedBytes = GENERATE(232448, 101376);  // an H100, and a GeForce
  const auto [ranks, teamSize] = GENERATE(std::pair(1, 1), std::pair(2, 2), std::pair(72, 72), std::pair(256, 256),
                                          std::pair(16, 8), std::pair(1024, 8));
  const int hidden = GENERATE(8, 2048, 7168, 1 << 21);
  const std::string sms = GENERATE("1", "17", "132");
  const Shape shape{
      .ranks = ranks, .hidden = hidden, .experts = ranks == 1024 ? 4096 : 4608, .topk = ranks == 1024 ? 128 : 256};
  CAPTURE(sharedBytes, shape.ranks, hidden, sms);
  const GroupPlan plan(resolvedFor(shape, {{"NCCL_EP_COMM_SMS", sms}, {"NCCL_EP_COMBINE_BWD_SMS", "17"}},
                                   {132, 90, sharedBytes}, teamSize));
  for (const bool busy : {false, true}) {
    const Crew crew = dispatchCrewFor(plan.spec, busy, busy);
    CHECK(crew.warps() <= kMaxWarps);
    CHECK(std::min(crew.producers, crew.consumers) >= 1);
  }
  CHECK(plan.routeScratch.sharedBytes <= static_cast<size_t>(sharedBytes));
  const WindowPlan& window = plan.window;
  CHECK(window.controlBytes <= window.route.counts);
  CHECK(window.route.picks + 2 * window.route.picksPerBatch * sizeof(uint64_t) <= window.returns);
  for (const Pass pass : {kForward, kBackward}) {
    const Rings& dispatch = window.dispatch[pass].rings;
    const Rings& combine = window.combine[pass].rings;
    const uint64_t teams = plan.config.teams();
    CHECK(window.returns + teams * window.route.picksPerBatch * sizeof(float) <= dispatch.offset);
    CHECK(dispatch.offset + teams * plan.spec.dispatchBlocks[pass] * dispatch.laneBytes <=
          window.combine[kForward].rings.offset);
    CHECK(combine.offset + teams * plan.spec.combineBlocks[pass] * combine.laneBytes <= window.bytes);
    checkCalls(plan, pass);
  }
}

TEST_CASE("a divisor divides exactly over its whole range") {
  for (const uint32_t value : {1U, 2U, 3U, 7U, 22U, 641U, 16383U, (1U << 31) - 1, 1U << 31}) {
    const uint32_t lastMultiple = ~0U / value * value;
    for (const uint32_t dividend : {0U, value - 1, value, lastMultiple - 1, lastMultiple, ~0U})
      CHECK(Divisor::of(value).divide(dividend) == dividend / value);
  }
}

TEST_CASE("a handle for 8 ranks of 4096 tokens at top-8 takes less than 2 MiB") {
  CHECK(handleBytes(resolvedFor(kDeepSeekV3), 8) < size_t{2} << 20);
}

TEST_CASE("eager mode takes no more memory than a fixed capacity") {
  ncclEpGroupConfig_t config = groupConfigFor(kDeepSeekV3);
  config.num_topk = 8;
  const auto bytesWith = [&](unsigned capacity) {
    config.max_recv_tokens_per_rank = capacity;
    Settings settings = settingsWith({});
    const GroupPlan plan(resolveGroupConfig(config, {8}, kH100, settings));
    return plan.windowBytes() + handleBytes(plan.config, 8);
  };
  CHECK(bytesWith(0) == bytesWith(4096));
}

TEST_CASE("the rings grow with neither the batch nor the ranks") {
  const auto ringBytes = [](int ranks, int tokens) {
    Shape shape = kDeepSeekV3;
    shape.ranks = ranks;
    shape.tokens = tokens;
    ncclEpGroupConfig_t config = groupConfigFor(shape);
    config.num_topk = shape.topk;
    Settings settings = settingsWith({});
    const WindowPlan window = GroupPlan(resolveGroupConfig(config, {ranks}, kH100, settings)).window;
    return window.bytes - window.dispatch[kForward].rings.offset;
  };
  CHECK(ringBytes(64, 65536) == ringBytes(8, 128));
}

TEST_CASE("across teams the window grows no faster than the teams, and its rings not with the batch") {
  const auto windowFor = [](int teams, int tokens) {
    const Shape shape{.ranks = 8 * teams, .tokens = tokens, .hidden = 7168, .experts = 1024, .topk = 8};
    return GroupPlan(resolvedFor(shape, {}, kH100, /*teamSize=*/8)).window;
  };
  for (int teams = 2; teams < 128; teams *= 2)
    CHECK(windowFor(2 * teams, 4096).bytes <= 2 * windowFor(teams, 4096).bytes);
  const auto ringBytes = [](const WindowPlan& window) { return window.bytes - window.dispatch[kForward].rings.offset; };
  CHECK(ringBytes(windowFor(8, 65536)) == ringBytes(windowFor(8, 128)));
}

TEST_CASE("the DevComm follows the SM count, in one team and across several") {
  for (const int sms : {1, 16, 17, 64}) {
    const auto planFor = [&](int teamSize) {
      return GroupPlan(resolvedFor(kDeepSeekV3, {{"NCCL_EP_COMM_SMS", std::to_string(sms)}}, kH100, teamSize));
    };
    const DevCommPlan one = planFor(8).devComm;
    const DevCommPlan several = planFor(2).devComm;
    CHECK((one.barrierSessions == sms + 1 && several.barrierSessions == sms + 1));
    CHECK((one.contexts == 0 && several.contexts == std::min(sms, 32)));
    CHECK(several.signalsPerContext() == (sms > 32 ? 2 : 1) * 4 * (kRouteSignals + 2 * kPipeSignals));
  }
}

TEST_CASE("the SM counts are baked into the programs") {
  const KernelSpec spec = kernelSpecFor(resolvedFor(
      kDeepSeekV3, {{"NCCL_EP_DISPATCH_SMS", "24"}, {"NCCL_EP_COMBINE_SMS", "5"}, {"NCCL_EP_COMBINE_BWD_SMS", "7"}}));
  CHECK_THAT(programFor(spec, Operation::kCombine, 90, kBackward).spec, contains("#define NBLOCKS 7\n"));
  CHECK_THAT(programFor(spec, Operation::kDispatch, 90).spec, contains("#define NBLOCKS 24\n"));
  CHECK_THAT(programFor(spec, Operation::kCombine, 90).spec,
             contains("#define NBLOCKS 5\n") && contains("kTailSession = 24;"));
}

TEST_CASE("the timeout comes from the variable, the config or the default") {
  ncclEpGroupConfig_t config = groupConfigFor(kDeepSeekV3);
  const auto timeoutWith = [&](const char* milliseconds) {
    Settings settings = settingsWith({{"NCCL_EP_TIMEOUT_MS", milliseconds}});
    return resolveGroupConfig(config, {8}, kH100, settings).timeoutNs;
  };
  CHECK(timeoutWith("") == 1'800'000'000'000);
  config.algorithm = NCCL_EP_ALGO_LOW_LATENCY;
  CHECK(timeoutWith("") == 1'800'000'000'000);
  config.enable_mask = 1;
  CHECK(timeoutWith("") == 100'000'000'000);
  config.timeout_ns = 5;
  CHECK(timeoutWith("0") == 5);
  CHECK(timeoutWith("7") == 7'000'000);
}

TEST_CASE("the set-up has the given timeout, at least 5 s, unless it has one of its own") {
  using std::chrono::seconds;
  Settings none = settingsWith({});
  CHECK(resolveSetUpTimeout(0, none) == seconds(1800));
  CHECK(resolveSetUpTimeout(1, none) == seconds(5));
  Settings common = settingsWith({{"NCCL_EP_TIMEOUT_MS", "7000"}});
  CHECK(resolveSetUpTimeout(1, common) == seconds(7));
  Settings own = settingsWith({{"NCCL_EP_TIMEOUT_MS", "7000"}, {"LANEWAY_SETUP_TIMEOUT_MS", " 2000"}});
  CHECK(resolveSetUpTimeout(1, own) == seconds(2));
}

TEST_CASE("sizes beyond a limit are refused by the plan, before any allocation") {
  CHECK_THROWS_WITH(resolvedFor({.ranks = 1025, .experts = 1025}), contains("the limit is 1024"));
  CHECK_THROWS_WITH(GroupPlan(resolvedFor({.ranks = 1024, .experts = 1024, .topk = 256}, {}, {132, 90, 101376}, 8)),
                    contains("Lower num_topk"));
  CHECK_THROWS_WITH(resolvedFor({.ranks = 256, .tokens = kMaxTokens, .experts = 16384}),
                    contains("the limit is 1073741824"));
  CHECK_THROWS_WITH(resolvedFor({}, {}, {108, 80, 166912}), contains("sm_80, but Laneway needs sm_90"));
  CHECK_THROWS_WITH(GroupPlan(resolvedFor({.experts = 16384}, {}, {132, 120, 101376})),
                    contains("the limit on this GPU"));
}

TEST_CASE("ranks with different builds fail together") {
  std::array<Verdict, 3> verdicts{};
  CHECK_NOTHROW(judge(verdicts));
  verdicts[2].build[0] = 'x';
  CHECK_THROWS_WITH(judge(verdicts), contains("ranks 0 and 2 run different builds"));
}

}  // namespace laneway
