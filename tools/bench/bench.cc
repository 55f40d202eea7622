#include "tools/bench/bench.h"

#include <algorithm>
#include <set>

#include "tools/baselines/other_library.h"
#include "tools/baselines/paced_copy.h"
#include "tools/baselines/permuting.h"
#include "tools/bench/first_flag.h"

namespace laneway {
namespace {

// Laneway, held to the reference's very bits.
class OwnContender : public Contender {
 public:
  OwnContender(Rank& rank, Layer& layer, const ncclEpGroupConfig_t& config)
      : layer_(layer),
        group_(createGroup(rank, config, groupOptionsFor(layer.workload().shape()))),
        handle_(initHandle(group_, layer.workload().shape())) {
    rank.teams.resize(rank.ranks());
    for (int peer = 0; peer < rank.ranks(); ++peer)
      expectSuccess(lanewayGetTeam(group_.get(), peer, &rank.teams[peer]));
    rank.meet();
    layer.queueAll(handle_);
    rank.stream().synchronize();
  }

  lanewayGroupInfo_t info() const { return infoOf(group_); }
  const OwnedHandle& handle() const { return handle_; }

  void queue(Step step) override {
    constexpr PerStep<void (Layer::*)(const OwnedHandle&) const> kCalls{&Layer::update, &Layer::dispatch,
                                                                        &Layer::combine};
    (layer_.*kCalls[step])(handle_);
  }
  void check(Step step) override {
    constexpr PerStep<void (Layer::*)() const> kChecks{&Layer::checkUpdate, &Layer::checkDispatch,
                                                       &Layer::checkCombine};
    (layer_.*kChecks[step])();
  }

 private:
  const Layer& layer_;
  OwnedGroup group_;
  OwnedHandle handle_;
};

double payloadBytes(const Workload& placed) {
  const Shape& shape = placed.shape();
  size_t arrivals = 0;
  for (int home = 0; home < shape.ranks; ++home) {
    for (int token = 0; token < placed.batch(home); ++token) arrivals += placed.ranksOf(home, token).size();
  }
  return static_cast<double>(arrivals * shape.rowBytes()) / shape.ranks;
}

class CaseRun {
 public:
  CaseRun(Rank& rank, const Machine& machine, const Case& chosen, const BenchOptions& options)
      : rank_(rank), machine_(machine), options_(options), workload_(chosen.workload()), result_{.chosen = chosen} {
    result_.chosen.shape = workload_.shape();
    result_.payloadBytes = payloadBytes(workload_.inSlots());
    result_.balance = Balance(workload_);
  }

  BenchResult run() {
    const Case& chosen = result_.chosen;
    {
      Layer layer(rank_, workload_,
                  {.sendOnly = chosen.sendOnly,
                   .tokensInWindow = chosen.window,
                   .resultsInWindow = chosen.window && !chosen.shape.lowLatency,
                   .signalRows = chosen.signalRows,
                   .signalColumns = chosen.signalColumns,
                   .inputInWindow = chosen.window && chosen.signalRows != 0});
      runLaneway(layer);
      if (!options_.baselines.against.empty()) runOther(OtherLibrary(options_.baselines.against), layer);
    }
    runPermuting();
    if (chosen.pacing.wanted()) runPacedCopies();
    return result_;
  }

 private:
  void runLaneway(Layer& layer) {
    std::optional<OwnContender> own;
    result_.laneway.name = "Laneway";
    result_.laneway.startup = measureStartup(rank_, [&] { own.emplace(rank_, layer, result_.chosen.groupConfig()); });
    layer.checkAll();
    const lanewayGroupInfo_t info = own.value().info();
    result_.teamSize = static_cast<int>(info.team_size);
    result_.reordered = info.reordered != 0;
    result_.dispatchSms = static_cast<int>(info.dispatch_sms);
    result_.combineSms = static_cast<int>(info.combine_sms);
    result_.bufferBytes = info.buffer_bytes;
    for (const auto& programs : rank_.gather(std::vector{info.compiled_programs}))
      result_.compiledPrograms += static_cast<int>(programs[0]);

    // Other data, so that the checks after the measured rounds cannot pass on what the first calls left behind.
    workload_.reseedData(result_.chosen.seed + 1);
    layer.load(workload_);
    if (machine_.emulated) {
      // A low-latency group's third and fourth calls sweep their tags, and so are not like the rest.
      if (workload_.shape().lowLatency) layer.run(own.value().handle());
      layer.load(workload_);
      rank_.takeTraffic();
    }
    for (const Step step : stepsOf(workload_.shape())) {
      result_.laneway.timings[step] = measureStep(rank_, own.value(), step, options_.rounds);
      if (machine_.emulated) result_.traffic[step] = rank_.gather(rank_.takeTraffic());
    }
    if (!machine_.emulated && workload_.shape().lowLatency)
      result_.decoding = timeDecoding(rank_, own.value(), result_.chosen.lateUs, options_.rounds);
    if (machine_.emulated || result_.chosen.signalRows == 0) return;
    result_.firstFlagUs = timeFirstFlag(rank_, layer.dispatchSignal.flags, [&] { own.value().queue(kDispatchStep); });
  }

  void runOther(const OtherLibrary& library, Layer& layer) {
    ncclEpGroupConfig_t config = result_.chosen.groupConfig();
    config.max_num_sms = std::max(result_.dispatchSms, result_.combineSms);
    config.num_topk = workload_.shape().topk;
    addBaseline({"against", "libnccl_ep " + library.version()}, stepsOf(workload_.shape()), [&](Score& score) {
      std::unique_ptr<Contender> other;
      score.startup = measureStartup(
          rank_, [&] { other = runWith(library, rank_, layer, config, options_.baselines.countersInDispatch); });
      layer.load(workload_);
      return other;
    });
  }

  void runPermuting() {
    const Baselines& wanted = options_.baselines;
    if (!wanted.allToAll && !wanted.oneSided && !wanted.floor) return;
    const Reference reference(workload_);
    const std::vector steps{kDispatchStep, kCombineStep};
    const int sms = std::max(result_.dispatchSms, result_.combineSms);
    const auto exchange = [&](const Entrant& entrant, const MakeAllToAll& make) {
      addBaseline(entrant, steps, [&](Score&) {
        return permuteAndExchange(rank_, reference, std::max(sms, machine_.smsPerRank), make);
      });
    };
    if (wanted.allToAll) {
      exchange(allToAllEntrant(), [&](size_t rows, size_t bytes) { return ncclAllToAll(rank_, rows, bytes); });
    }
    if (wanted.oneSided) {
      exchange(oneSidedEntrant(), [&](size_t rows, size_t bytes) { return oneSidedAllToAll(rank_, rows, bytes, sms); });
    }
    if (wanted.floor) {
      addBaseline({"floor", "copy floor"}, steps,
                  [&](Score&) { return copyFloor(rank_, reference, result_.dispatchSms, result_.combineSms); });
    }
  }

  void runPacedCopies() {
    const Pacing& pacing = result_.chosen.pacing;
    // One GPU cannot fill the links of whole ranks, so their pacing is checked at an eighth of the speed.
    const bool whole = result_.chosen.whole;
    if (!machine_.emulated)
      result_.selfCheck = checkLink(rank_, {pacing.gbPerS / (whole ? kModelScale : 1), pacing.addedLatencyUs});
    if (pacing.gbPerS == 0 || whole) return;
    addBaseline({"link", "the link's floor"}, {kDispatchStep, kCombineStep},
                [&](Score&) { return linkFloor(rank_, pacing, busiestBytes(workload_)); });
  }

  void addBaseline(const Entrant& entrant, const std::vector<Step>& steps, const MakeContender& make) {
    result_.baselines.push_back(scoreBaseline(rank_, entrant, steps, options_.rounds, make));
  }

  Rank& rank_;
  const Machine& machine_;
  const BenchOptions& options_;
  Workload workload_;
  BenchResult result_;
};

}  // namespace

Machine::Machine(const Rank& rank) : device(deviceName(0)), emulated(onEmulator()), ranks(rank.ranks()) {
  std::multiset<GpuId> gpus;
  for (const std::vector<GpuId>& gpu : rank.gather(std::vector{rank.device().id()})) gpus.insert(gpu[0]);
  devices = static_cast<int>(std::set(gpus.begin(), gpus.end()).size());
  smsPerRank =
      emulated ? 1 : std::max(rank.device().limits().sms / static_cast<int>(gpus.count(rank.device().id())), 1);
}

std::vector<Step> timedSteps(const Case& chosen) {
  return chosen.scaleModel ? std::vector{kDispatchStep, kCombineStep} : stepsOf(chosen.shape);
}

BenchResult runCase(Rank& rank, const Machine& machine, const Case& chosen, const BenchOptions& options) {
  rank.meet();
  const Case part = runnable(chosen, rank.device().limits());
  // No rank reads the variables meanwhile.
  rank.meet();
  part.exportLink();
  rank.meet();
  BenchResult result = CaseRun(rank, machine, part, options).run();
  if (!chosen.scaleModel) return result;
  result.chosen = chosen;
  if (chosen.whole) return result;
  result.dispatchSms *= kModelScale;
  result.combineSms *= kModelScale;
  result.payloadBytes *= kModelScale;
  return result;
}

}  // namespace laneway
