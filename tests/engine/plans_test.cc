#include <algorithm>

#include "engine/core/agreement.h"
#include "engine/core/group.h"
#include "engine/ht/call_plan.h"
#include "tests/catch.h"
#include "tests/configs.h"

namespace laneway {
namespace {

using namespace ht;  // NOLINT(google-build-using-namespace): its plans are the subject here

void checkTiling(const Tiling& tiling) {
  CHECK(tiling.tileBytes % kVectorBytes == 0);
  CHECK(uint64_t{tiling.tileBytes} * tiling.tiles >= tiling.rowBytes);
  CHECK(uint64_t{tiling.scaleTileBytes} * tiling.tiles >= tiling.scaleRowBytes);
  CHECK(tiling.weightsOffset >= tiling.tileBytes + tiling.scaleTileBytes);
  CHECK(tiling.recordBytes >= tiling.weightsOffset + tiling.weightBytes);
}

void checkRing(const Ring& ring, const Rings& rings) {
  CHECK(ring.depth >= 2);
  CHECK(uint64_t{ring.depth} * ring.recordsPerStep * ring.recordBytes <= rings.laneBytes);
}

void checkPipe(const PipePlan& pipe, const Rings& rings, int mostWarps) {
  checkTiling(pipe.tiling);
  checkRing(pipe.ring, rings);
  CHECK(pipe.crew.warps() <= mostWarps);
  CHECK(std::min({pipe.crew.producers, pipe.crew.consumers, pipe.trays.bundle}) >= 1);
  CHECK((pipe.firstSteps >= 1 && pipe.firstSteps <= pipe.ring.depth / 2));
  CHECK(pipe.trays.listOffset >= pipe.tiling.recordBytes);
}

void checkByExperts(const Plan& group, const CallShape& shape, const PipePlan& peers) {
  const std::optional<DispatchByExperts> planned = planByExperts(group, shape);
  if (!planned) return;
  const ExpertsPlan& plan = planned->plan;
  const PipePlan& pipe = planned->rings.pipe;
  CHECK((pipe.tiling.tileBytes == peers.tiling.tileBytes && pipe.ring.depth == peers.ring.depth));
  CHECK((plan.workers >= 1 && plan.workers < pipe.crew.warps()));
  CHECK(plan.area.offset + plan.area.laneBytes * group.config.sms.dispatchIn(shape.pass) <= group.window.bytes);
  for (const Staging& staging : {plan.staged, plan.inPlace})
    CHECK(staging.recordsOffset + uint64_t{staging.recordBytes} * pipe.tiling.tiles * staging.tokens <=
          plan.area.laneBytes);
  CHECK(planned->sharedBytes <= static_cast<size_t>(group.config.device.sharedBytes));
}

void checkByColumns(const Plan& group, const CallShape& shape) {
  const auto [pipe, tokensPerTurn, sharedBytes] = planByColumns(group, shape, kWidestColumnTile);
  checkRing(pipe.ring, group.window.combine[shape.pass].rings);
  CHECK(std::min({pipe.crew.producers, pipe.crew.consumers, pipe.trays.bundle, tokensPerTurn}) >= 1);
  CHECK(tokensPerTurn <= static_cast<int>(pipe.ring.depth / 2));
  CHECK(sharedBytes <= static_cast<size_t>(group.config.device.sharedBytes));
}

void checkDispatch(const Plan& group, CallShape shape, RowSizes rows) {
  CAPTURE(rows.bytes, rows.scaleBytes);
  shape.rows = rows;
  const auto [pipe, direct, sharedBytes] = planDispatch(group, shape);
  const Rings& rings = group.window.dispatch[shape.pass].rings;
  checkPipe(pipe, rings, group.kernels[group.kernel(Entry::kDispatch)].warps);
  checkRing(direct.ring, rings);
  if (!group.config.acrossTeams()) checkByExperts(group, shape, pipe);
  CHECK(direct.trays.bundle * direct.trays.bytes <= pipe.trays.bundle * pipe.trays.bytes);
  CHECK((pipe.ring.depth % kChunks == 0 || !group.config.acrossTeams()));
  CHECK(pipe.trays.bytes >= pipe.trays.listOffset + shape.topk * sizeof(int32_t));
  CHECK(sharedBytes <= static_cast<size_t>(group.config.device.sharedBytes));
}

void checkSums(const Tiling& tiling, const Trays& trays, int terms) {
  CHECK(uint64_t{tiling.tileBytes} * (tiling.tiles - 1) < tiling.rowBytes);
  CHECK(trays.rowsBytes >= terms * kLineBytes);
  CHECK(trays.bytes >= trays.listOffset + terms * sizeof(WeightedRow));
}

void checkCombine(const Plan& group, const CallShape& shape) {
  const GroupConfig& config = group.config;
  const int topk = shape.topk;
  const auto [pipe, sums, sharedBytes] = planCombine(group, shape);
  const PipeLayout& layout = group.window.combine[shape.pass];
  checkPipe(pipe, layout.rings, group.kernels[group.kernel(shape.entry)].warps);
  CHECK(pipe.trays.rowsBytes >= pipe.tiling.recordBytes);
  checkSums(pipe.tiling, pipe.trays, shape.expertMajor ? std::min(topk, config.localExperts()) : 1);
  CHECK(pipe.trays.listOffset - pipe.trays.rowsBytes >=
        (shape.rows.quantizes() ? combinedBytes(shape.rows.format, pipe.tiling.tileBytes) : 0));
  if (config.acrossTeams()) checkRing(pipe.networkRing, layout.inboxes);
  if (shape.offersWindow) checkSums(sums.directTiling, sums.directTrays, std::min(topk, config.teamSize));
  CHECK(sharedBytes <= static_cast<size_t>(config.device.sharedBytes));
  // Another rank has another batch, and may offer no window.
  const PipePlan other =
      planCombine(group, {shape.rows, shape.topk, shape.entry, shape.pass, 1, false, shape.expertMajor}).pipe;
  CHECK((other.tiling.tileBytes == pipe.tiling.tileBytes && other.ring.depth == pipe.ring.depth));
}

void checkCalls(const Plan& group, Pass pass) {
  const GroupConfig& config = group.config;
  for (const uint32_t bytes : {16U, 2112U, 4096U, 14336U, 16384U, 16448U, config.maxRowBytes}) {
    for (const int topk : {1, 9, config.maxTopk}) {
      if (bytes > config.maxRowBytes) continue;
      CAPTURE(bytes, topk);
      const CallShape shape{{bytes}, topk, Entry::kDispatch, pass, kMaxTokens, /*offersWindow=*/topk != 9};
      checkDispatch(group, shape, {bytes});
      if (bytes > 16) {
        checkDispatch(group, shape, {16, bytes - 16});
        checkDispatch(group, shape, {bytes - 16, 9});
      }
      for (const FormatId format : {FormatId::kFp8, FormatId::kMxFp8, FormatId::kNvFp4, FormatId::kFp8Ue8m0})
        checkDispatch(group, shape, RowSizes::quantized(format, bytes / 2));
      checkCombine(group, {{bytes}, topk, Entry::kCombineBf16, pass, kMaxTokens, shape.offersWindow});
      if (!config.acrossTeams())
        checkByColumns(group, {{bytes}, topk, Entry::kCombineByColumns, pass, kMaxTokens, false, true});
      for (const FormatId format : {FormatId::kPlain, FormatId::kMxFp8, FormatId::kNvFp4})
        checkCombine(group,
                     {{bytes, 0, format}, topk, combineEntry(Dtype::kBf16, format), pass, kMaxTokens, false, true});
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
  const lanewaySum_t sum = GENERATE(LANEWAY_SUM_BY_RANK, LANEWAY_SUM_INVARIANT);
  const Shape shape{.ranks = ranks,
                    .hidden = hidden,
                    .experts = ranks == 1024 ? 4096 : 4608,
                    .topk = ranks == 1024 ? 128 : 256,
                    .sum = sum};
  CAPTURE(sharedBytes, shape.ranks, hidden, sms, sum);
  const Plan plan(resolvedFor(shape, {{"NCCL_EP_COMM_SMS", sms}, {"NCCL_EP_COMBINE_BWD_SMS", "17"}},
                              {132, 90, sharedBytes}, teamSize));
  CHECK(plan.routeScratch.sharedBytes <= static_cast<size_t>(sharedBytes));
  const WindowPlan& window = plan.window;
  CHECK(window.controlBytes <= window.route.manifests);
  CHECK(window.route.picks + 2 * window.route.picksPerBatch * sizeof(uint64_t) <=
        window.dispatch[kForward].rings.offset);
  for (const Pass pass : {kForward, kBackward}) {
    const Rings& dispatch = window.dispatch[pass].rings;
    const Rings& combine = window.combine[pass].rings;
    const uint64_t teams = plan.config.teams();
    CHECK(window.combine[pass].returns + 2 * teams * window.route.picksPerBatch * sizeof(float) <=
          window.stagingOffset);
    CHECK(dispatch.offset + teams * plan.config.sms.dispatchIn(pass) * dispatch.laneBytes <=
          window.combine[kForward].rings.offset);
    const uint64_t combineEnd = combine.offset + teams * plan.config.sms.combineIn(pass) * combine.laneBytes;
    CHECK(combineEnd <= window.combine[pass].outboxes.offset);
    CHECK(combineEnd <= window.bytes);
    const uint64_t backwardStart = window.combine[kBackward].rings.offset;
    CHECK((combine.offset == backwardStart || combineEnd <= backwardStart));
    checkCalls(plan, pass);
  }
}

TEST_CASE("a group that asks for it stages any batch in one round") {
  const int hidden = GENERATE(8, 2048, 7168, 50000);
  GroupConfig config = resolvedFor({.ranks = 8, .tokens = 8191, .hidden = hidden, .experts = 256, .topk = 8});
  config.flow = NCCL_EP_HT_FLOW_PULL_PUSH;
  const Plan plan(config);
  const CallShape shape{{config.maxRowBytes}, 8, Entry::kDispatch};
  const std::optional<DispatchByExperts> planned = planByExperts(plan, shape);
  CHECK((planned && planned->plan.staged.tokens * config.sms.dispatch >= config.maxTokens));
}

TEST_CASE("a divisor divides exactly over its whole range") {
  for (const uint32_t value : {1U, 2U, 3U, 7U, 22U, 641U, 16383U, (1U << 31) - 1, 1U << 31}) {
    const uint32_t lastMultiple = ~0U / value * value;
    for (const uint32_t dividend : {0U, value - 1, value, lastMultiple - 1, lastMultiple, ~0U})
      CHECK(Divisor::of(value).divide(dividend) == dividend / value);
  }
}

TEST_CASE("a handle for 8 ranks of 4096 tokens at top-8 takes less than 2 MiB") {
  CHECK(rowMapBytes(resolvedFor(kDeepSeekV3), {false, 8, 1}) < size_t{2} << 20);
}

TEST_CASE("eager mode takes no more memory than a fixed capacity") {
  ncclEpGroupConfig_t config = groupConfigFor(kDeepSeekV3);
  config.num_topk = 8;
  const auto bytesWith = [&](unsigned capacity) {
    config.max_recv_tokens_per_rank = capacity;
    Settings settings = settingsWith({});
    const Plan plan(resolveGroupConfig(config, {8}, kH100, settings));
    return plan.windowBytes + rowMapBytes(plan.config, {false, 8, 1});
  };
  CHECK(bytesWith(0) == bytesWith(4096));
}

TEST_CASE("the rings do not grow with the batch, and with the ranks only up to the group's top-k") {
  const auto ringBytes = [](int ranks, int tokens, int topk) {
    Shape shape = kDeepSeekV3;
    shape.ranks = ranks;
    shape.tokens = tokens;
    ncclEpGroupConfig_t config = groupConfigFor(shape);
    config.num_topk = topk;
    Settings settings = settingsWith({});
    const WindowPlan window = Plan(resolveGroupConfig(config, {ranks}, kH100, settings)).window;
    return window.stagingBytes();
  };
  CHECK(ringBytes(64, 65536, 8) == ringBytes(8, 128, 8));
  CHECK(ringBytes(8, 4096, 0) == ringBytes(8, 128, 8));
  CHECK(ringBytes(256, 4096, 0) == ringBytes(64, 128, 0));
  CHECK(ringBytes(64, 4096, 0) < size_t{40} << 20);
}

TEST_CASE("the rings follow the link, and an eighth of a rank has those of the whole") {
  const auto depths = [](const char* link, const char* sms, int architecture) {
    const Plan group(resolvedFor(kDeepSeekV3, {{"LANEWAY_LINK_GBPS", link}, {"NCCL_EP_COMM_SMS", sms}},
                                 {132, architecture, kH100.sharedBytes}));
    const auto shapeOf = [](Entry entry) { return CallShape{{14336}, 8, entry}; };
    return std::pair(planDispatch(group, shapeOf(Entry::kDispatch)).pipe.ring.depth,
                     planCombine(group, shapeOf(Entry::kCombineBf16)).pipe.ring.depth);
  };
  const auto hopper = depths("", "16", 90);
  CHECK(depths("370", "16", 90) == hopper);
  CHECK(depths("46", "2", 90) == hopper);
  CHECK(depths(" 46.25 ", "2", 90) == hopper);
  const auto blackwell = depths("", "16", 100);
  CHECK((blackwell.first >= 2 * hopper.first && blackwell.second >= 2 * hopper.second));
  CHECK(depths("750", "16", 90) == blackwell);
}

TEST_CASE("in one team at 370 GB/s a rank's buffers stay under 64 MiB") {
  for (const int ranks : {2, 8, 64}) {
    for (const char* sms : {"8", "16", "32"}) {
      Shape shape = kDeepSeekV3;
      shape.ranks = ranks;
      ncclEpGroupConfig_t config = groupConfigFor(shape);
      config.num_topk = ranks == 64 ? shape.topk : 0;
      Settings settings = settingsWith({{"NCCL_EP_COMM_SMS", sms}});
      const Plan plan(resolveGroupConfig(config, {ranks}, kH100, settings));
      CHECK(plan.groupBytes() + HandlePool::slabBytes(rowMapBytes(plan.config, {false, shape.topk, 1})) < size_t{64}
                                                                                                              << 20);
    }
  }
}

TEST_CASE("ranks that share a GPU have no link, unless the variable gives them one") {
  const auto linkWith = [](int gpus, const char* value) {
    Settings settings = settingsWith({{"LANEWAY_LINK_GBPS", value}});
    const LinkModel link = resolveLinkModel({.ranks = 8, .gpus = gpus}, 90, settings);
    return std::tuple(link.sharedGpu, link.gbPerS, settings.warnings().size());
  };
  CHECK(linkWith(8, "") == std::tuple(false, 370, 0));
  CHECK(linkWith(4, "") == std::tuple(true, 370, 0));
  CHECK(linkWith(1, "46") == std::tuple(false, 46, 0));
  for (const char* bad : {"0", "-5", "46,25", "370GB", "nan", "inf", "1e9"})
    CHECK(linkWith(1, bad) == std::tuple(true, 370, 1));
}

TEST_CASE("pacing is compiled in only on request, and only for one team on one GPU") {
  const auto specWith = [](const char* pace, const Wiring& wiring) {
    Settings settings = settingsWith({{"LANEWAY_PACE_GBPS", pace}});
    const GroupConfig config = resolveGroupConfig(groupConfigFor(kDeepSeekV3), wiring, kH100, settings);
    return Plan(config).kernels.back().program.spec;
  };
  CHECK_THAT(specWith("", {.ranks = 8, .gpus = 1}), contains("kPaced = false"));
  CHECK_THAT(specWith("46", {.ranks = 8, .gpus = 1}), contains("kPaced = true"));
  CHECK_THROWS_WITH(specWith("46", {.ranks = 8}), contains("the group has 8 GPUs"));
  CHECK_THROWS_WITH(specWith("46", {.ranks = 8, .teamSize = 4, .fullGin = GinBackend::kProxy, .gpus = 1}),
                    contains("in 2 teams"));
}

TEST_CASE("across teams the window grows no faster than the teams, and its rings not with the batch") {
  const auto windowFor = [](int teams, int tokens) {
    const Shape shape{.ranks = 8 * teams, .tokens = tokens, .hidden = 7168, .experts = 1024, .topk = 8};
    return Plan(resolvedFor(shape, {}, kH100, /*teamSize=*/8)).window;
  };
  for (int teams = 2; teams < 128; teams *= 2)
    CHECK(windowFor(2 * teams, 4096).bytes <= 2 * windowFor(teams, 4096).bytes);
  CHECK(windowFor(8, 65536).stagingBytes() == windowFor(8, 128).stagingBytes());
}

TEST_CASE("the DevComm follows the SM count, in one team and across several") {
  for (const int sms : {1, 16, 17, 64}) {
    const auto planFor = [&](int teamSize) {
      return Plan(resolvedFor(kDeepSeekV3, {{"NCCL_EP_COMM_SMS", std::to_string(sms)}}, kH100, teamSize));
    };
    const DevCommPlan one = planFor(8).devComm;
    const DevCommPlan several = planFor(2).devComm;
    CHECK((one.barrierSessions == sms + 1 && several.barrierSessions == sms + 1));
    CHECK((one.contexts == 0 && several.contexts == std::min(sms, 32)));
    CHECK(several.signalsPerContext() == (sms > 32 ? 2 : 1) * 3);
  }
}

TEST_CASE("the SM counts are baked into the programs") {
  const Plan plan(resolvedFor(
      kDeepSeekV3, {{"NCCL_EP_DISPATCH_SMS", "24"}, {"NCCL_EP_COMBINE_SMS", "5"}, {"NCCL_EP_COMBINE_BWD_SMS", "7"}}));
  CHECK_THAT(plan.kernels[plan.kernel(Entry::kCombineFp16, kBackward)].program.spec, contains("#define NBLOCKS 7\n"));
  CHECK_THAT(plan.kernels[plan.kernel(Entry::kDispatchQuantized)].program.spec, contains("#define NBLOCKS 24\n"));
  CHECK_THAT(plan.kernels[plan.kernel(Entry::kCombineBf16)].program.spec,
             contains("#define NBLOCKS 5\n") && contains("kTailSession = 24,"));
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
  CHECK_THROWS_WITH(resolvedFor({.ranks = 256, .tokens = kMaxTokens, .experts = 16384}),
                    contains("the limit is 1073741824"));
  CHECK_THROWS_WITH(resolvedFor({}, {}, {40, 75, 65536}), contains("sm_75, but Laneway needs sm_80"));
  CHECK_THROWS_WITH(Plan(resolvedFor({.experts = 16384}, {}, {132, 120, 101376})), contains("the limit on this GPU"));
}

TEST_CASE("ranks with different builds fail together") {
  std::array<Verdict, 3> verdicts{};
  CHECK_NOTHROW(judge(verdicts));
  verdicts[2].build[0] = 'x';
  CHECK_THROWS_WITH(judge(verdicts), contains("ranks 0 and 2 run different builds"));
}

}  // namespace laneway
