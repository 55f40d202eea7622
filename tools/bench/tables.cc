#include "runtime/format.h"
#include "tools/bench/report.h"

namespace laneway {
namespace {

constexpr const char* kSharedGpu = "The ranks shared one GPU, so no time or ratio here is NVLink's or a network's.\n";
constexpr const char* kNoTimes = "The emulator runs on the CPU, so there are no times.\n";

constexpr const char* kModelled =
    "These times are modelled: the ranks, or an eighth of each, ran on one GPU, and no real link was used.\n";

std::string caveat(const Machine& machine, bool scaleModel = false) {
  if (machine.emulated) return kNoTimes;
  if (scaleModel) return kModelled;
  return machine.shared() ? kSharedGpu : "";
}

std::string ranksOn(const Machine& machine, int teamSize) {
  return formatted("{} ranks{} on {}", machine.ranks,
                   teamSize == machine.ranks ? "" : formatted(" in {} teams of {}", machine.ranks / teamSize, teamSize),
                   machine.emulated ? "the emulator" : formatted("{} x {}", machine.devices, machine.device));
}

const char* graphWords(const Rounds& rounds) { return rounds.graph ? ", in a graph" : ""; }

// `payloadBytes` is 0 for what moves no rows.
std::string timeLine(const char* name, const Timing& timing, double payloadBytes) {
  return formatted("{:<13}{:>10.1f}{:>10.1f}{:>10.1f}{:>10.1f}{:>13}{:>9.1f}\n", name, timing.medianUs, timing.p99Us,
                   timing.fastestUs, timing.slowestUs,
                   payloadBytes == 0 ? "-" : formatted("{:.1f}", timing.gigabytesPerSecond(payloadBytes)),
                   timing.hostUs);
}

std::string timeTable(const BenchResult& result) {
  std::string text = formatted("{:<13}{:>10}{:>10}{:>10}{:>10}{:>13}{:>9}\n", "", "median us", "99%", "fastest",
                               "slowest", "GB/s a rank", "host us");
  for (const Step step : timedSteps(result.chosen)) {
    text += timeLine(kStepNames[step], result.laneway.timings[step].value_or(Timing()),
                     step == kRouteStep ? 0 : result.payloadBytes);
  }
  if (const auto& times = result.decoding)
    text += timeLine("both", times->layer, 0) + timeLine("empty kernel", times->emptyKernel, 0);
  if (result.firstFlagUs) text += formatted("The dispatch's first flag came after {:.1f} us.\n", *result.firstFlagUs);
  return text;
}

std::string trafficTable(const BenchResult& result) {
  std::string text = formatted("{:<10}{:>5}{:>6}{:>14}{:>14}{:>8}{:>7}{:>14}{:>10}\n", "", "rank", "peer",
                               "bytes loaded", "bytes stored", "flags", "polls", "bytes put", "messages");
  for (const Step step : stepsOf(result.chosen.shape)) {
    const auto& links = result.traffic[step];
    for (size_t rank = 0; rank < links.size(); ++rank) {
      for (size_t peer = 0; peer < links.size(); ++peer) {
        const LanewayLinkTraffic& link = links[rank][peer];
        if (peer == rank) continue;
        text += formatted("{:<10}{:>5}{:>6}{:>14}{:>14}{:>8}{:>7}{:>14}{:>10}\n", kStepNames[step], rank, peer,
                          link.loadedBytes, link.storedBytes, link.flags, link.polls, link.putBytes, link.messages);
      }
    }
  }
  if (result.chosen.shape.lowLatency) return text;
  return text + formatted(
                    "\nBytes of its row map that a rank reads and writes: {:.0f} in route, {:.0f} in dispatch, {:.0f} "
                    "in combine\n",
                    rowMapBytes(result, kRouteStep), rowMapBytes(result, kDispatchStep),
                    rowMapBytes(result, kCombineStep));
}

// What plain copies gave back, and Laneway's share of the link.
std::string linkLines(const BenchResult& result) {
  std::string text;
  for (const Score& score : result.baselines) {
    if (score.key != std::string_view("link") || !score.timings[kDispatchStep]) continue;
    const auto share = [&](Step step) {
      return 100 * score.timings[step].value_or(Timing()).medianUs /
             result.laneway.timings[step].value_or(Timing()).medianUs;
    };
    text += formatted("\nShare of the link: {:.0f}% in dispatch, {:.0f}% in combine\n", share(kDispatchStep),
                      share(kCombineStep));
  }
  for (const LinkFigure& figure : result.selfCheck)
    text += formatted("Self-check of {}: {:.3g} for {:.3g}\n", figure.name, figure.measured, figure.wanted);
  return text;
}

// Each step's median, and for a baseline its ratio to Laneway's.
std::string scoreCells(const Score& score, const BenchResult& result) {
  if (!score.refusal.empty()) return formatted("{:<19}did not run: {}\n", score.name, score.refusal);
  std::string text = formatted("{:<19}", score.name);
  if (!score.timings[kDispatchStep]) return text + "checked\n";
  for (const Step step : timedSteps(result.chosen)) {
    const auto& timing = score.timings[step];
    const auto& own = result.laneway.timings[step];
    text += formatted("{:>12}{:>8}", timing ? formatted("{:.1f}", timing->medianUs) : "-",
                      timing && own && &timing != &own ? formatted("x{:.2f}", timing->medianUs / own->medianUs) : "");
  }
  text.erase(text.find_last_not_of(' ') + 1);
  for (const Step step : stepsOf(result.chosen.shape)) {
    if (score.timings[step].value_or(Timing()).blocksHost)
      text += formatted("  ({} blocks the host)", kStepNames[step]);
  }
  return text + "\n";
}

std::string scoreHeading(const Machine& machine, const Case& chosen) {
  std::string text(19, ' ');
  for (const Step step : timedSteps(chosen)) text += formatted("{:>12}{:8}", formatted("{} us", kStepNames[step]), "");
  return machine.emulated ? "\n" : text.erase(text.find_last_not_of(' ') + 1) + "\n";
}

std::string comparison(const Machine& machine, const BenchResult& result) {
  if (result.baselines.empty()) return "";
  std::string text = (machine.emulated ? "" : "\n") + scoreHeading(machine, result.chosen);
  text += scoreCells(result.laneway, result);
  for (const Score& score : result.baselines) text += scoreCells(score, result);
  return text;
}

std::string memoryAndStartup(const Machine& machine, const BenchResult& result) {
  const std::string buffers =
      formatted("\nLibrary buffers: {:.1f} MiB a rank", static_cast<double>(result.bufferBytes) / kMiB);
  if (machine.emulated) return buffers + "\n";
  const Startup own = result.laneway.startup.value_or(Startup());
  std::string text = formatted(
      "{} ({:.1f} MiB with NCCL's and the driver's share)\nStart-up: {:.2f} s ({})\n", buffers, own.deviceBytes / kMiB,
      own.seconds,
      result.compiledPrograms == 0 ? "warm cache" : formatted("{} programs compiled", result.compiledPrograms));
  for (const Score& score : result.baselines) {
    if (!score.startup) continue;
    text += formatted("{} took {:.1f} MiB a rank with that share, and started in {:.2f} s\n", score.name,
                      score.startup->deviceBytes / kMiB, score.startup->seconds);
  }
  return text;
}

std::string caseCells(const auto& model, const auto& skew, const auto& sms, const auto& tokens) {
  return formatted("{:<17}{:>5}{:>5}{:>8}  ", model, skew, sms, tokens);
}

}  // namespace

std::string asTable(const Machine& machine, const BenchResult& result, const Rounds& rounds) {
  return formatted("{}, {} SMs for dispatch and {} for combine\n{}{}\nEvery row was checked.\n\n{}{}\n{}{}{}",
                   ranksOn(machine, result.teamSize), result.dispatchSms, result.combineSms, result.chosen.describe(),
                   graphWords(rounds), machine.emulated ? trafficTable(result) : timeTable(result),
                   comparison(machine, result), result.balance.table(result.chosen.shape),
                   result.chosen.scaleModel ? linkLines(result) : memoryAndStartup(machine, result),
                   caveat(machine, result.chosen.scaleModel));
}

std::string sweepHeading(const Machine& machine, const BenchResult& first, const Rounds& rounds) {
  return formatted("{}, {}, {}{}\nEvery row is checked. {}\n{}{}", ranksOn(machine, first.teamSize),
                   dtypeName(first.chosen.shape.dtype), first.chosen.mode(), graphWords(rounds),
                   caveat(machine, first.chosen.scaleModel), caseCells("model", "skew", "SMs", "tokens"),
                   scoreHeading(machine, first.chosen));
}

std::string sweepLines(const Machine& /*machine*/, const BenchResult& result) {
  const Case& chosen = result.chosen;
  const Shape& shape = chosen.shape;
  const std::string model =
      chosen.preset.empty() ? formatted("{}, {} of {}", shape.hidden, shape.topk, shape.experts) : chosen.preset;
  std::string text = chosen.linkWords().empty() ? "" : chosen.linkWords() + ":\n";
  text += caseCells(model, shape.skew, result.dispatchSms, chosen.tokens) + scoreCells(result.laneway, result);
  for (const Score& score : result.baselines) text += caseCells("", "", "", "") + scoreCells(score, result);
  if (!shape.takesTables() && !chosen.trace && shape.skew == 0) return text;
  const Placed<double> ratio = result.balance.imbalance();
  return text + formatted("{}imbalance {:.2f}{}\n", caseCells("", "", "", ""), ratio.asRun,
                          shape.takesTables() ? formatted(", and {:.2f} in order", ratio.inOrder) : "");
}

std::string sweepHeading(const Machine& machine, const SizeResult& /*first*/, const Rounds& rounds) {
  return formatted("{}{}\nEvery byte is checked. {}\n{:>16}{:>5}  {:<19}{:>12}{:>13}\n",
                   ranksOn(machine, machine.ranks), graphWords(rounds), caveat(machine), "bytes to a rank", "SMs", "",
                   "median us", "GB/s a rank");
}

std::string sweepLines(const Machine& machine, const SizeResult& result) {
  std::string text;
  for (const Score& score : result.scores) {
    std::string cells = score.refusal.empty() ? "checked" : "did not run: " + score.refusal;
    if (const auto& timing = score.timings[kDispatchStep]) {
      cells = formatted("{:>12.1f}{:>13.1f}", timing->medianUs,
                        timing->gigabytesPerSecond(static_cast<double>(result.bytes) * machine.ranks));
    }
    text += formatted("{:>16}{:>5}  {:<19}{}\n", result.bytes, result.sms, score.name, cells);
  }
  return text;
}

}  // namespace laneway
