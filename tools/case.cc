#include "tools/case.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "runtime/format.h"
#include "tools/workload/owners.h"
#include "tools/workload/reference.h"
#include "tools/workload/router.h"

namespace laneway {
namespace {

const char* layoutName(const Shape& shape) {
  if (shape.expertMajor) return shape.packed ? "packed" : "expert-major";
  return shape.lowLatency ? "rank-major" : "flat";
}

// Chooses the table for all of a trace, or without one for the batch.
void place(const Case& chosen, Workload& workload) {
  const Shape& shape = chosen.shape;
  if (!shape.takesTables()) return;
  std::vector<int64_t> tokens(shape.experts);
  const auto count = [&](std::span<const int64_t> ids) {
    for (const int64_t id : ids) {
      if (id >= 0) ++tokens[id];
    }
  };
  if (const Trace* trace = chosen.fit ? chosen.fit.get() : chosen.trace.get()) {
    count(trace->ids);
  } else {
    for (int home = 0; home < shape.ranks; ++home) count(workload.ids(home));
  }
  std::vector<int32_t> table(shape.slots());
  expectSuccess(lanewayChoosePlacement(tokens.data(), nullptr, tokens.size(), shape.experts, shape.ranks,
                                       shape.spareSlots, /*min_replicas=*/1, table.data()));
  workload.place(std::move(table));
}

}  // namespace

const char* dtypeName(ncclDataType_t dtype) {
  if (dtype == ncclBfloat16) return "bf16";
  return dtype == ncclFloat16 ? "fp16" : "fp32";
}

// A trace's name need not be UTF-8.
std::string asLine(const nlohmann::ordered_json& json) {
  return json.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace) + "\n";
}

std::vector<Step> stepsOf(const Shape& shape) {
  if (shape.lowLatency) return {kDispatchStep, kCombineStep};
  return {kRouteStep, kDispatchStep, kCombineStep};
}

Workload Case::workload() const {
  Workload workload(shape, seed);
  for (int home = 0; home < shape.ranks; ++home) workload.shortenBatch(home, tokens);
  if (trace) readBatch(0, workload);
  place(*this, workload);
  if (shape.lowLatency) return workload;
  const Reference reference(workload);
  int rows = shape.tokens;
  for (int rank = 0; rank < shape.ranks; ++rank) rows = std::max(rows, reference.received(rank).totalRows);
  workload.setCapacity(rows);
  return workload;
}

Workload Case::routing(int homes) const {
  Shape bare = shape;
  bare.tokens = bare.hidden = 0;
  Workload workload(bare, seed);
  std::mt19937_64 random(seed);
  Router router(shape, random);
  for (int home = 0; home < homes; ++home) {
    workload.shortenBatch(home, tokens);
    if (!trace) std::copy_n(router.nextBatch().begin(), workload.ids(home).size(), workload.ids(home).begin());
  }
  if (trace) readBatch(0, workload);
  place(*this, workload);
  return workload;
}

void Case::readBatch(size_t batch, Workload& workload) const {
  size_t next = batch * shape.ranks * tokens * shape.topk;
  for (int home = 0; home < shape.ranks; ++home)
    std::ranges::generate(workload.ids(home), [&] { return trace->ids[next++ % trace->ids.size()]; });
}

GroupConfig Case::resolve(const Wiring& wiring, const DeviceLimits& device, Settings& settings) const {
  return resolveGroupConfig(groupConfig(), wiring, device, settings, groupOptionsFor(shape));
}

ncclEpGroupConfig_t Case::groupConfig() const {
  ncclEpGroupConfig_t config = groupConfigFor(shape);
  config.max_num_sms = sms;
  if (signalRows != 0) config.ht_flow = NCCL_EP_HT_FLOW_PULL_PUSH;
  config.enable_mask = masks ? 1 : 0;
  return config;
}

// An empty variable counts as unset.
void Case::exportLink() const {
  for (const auto& [name, value] :
       {std::pair(kLinkVariable, link), {kPaceVariable, pacing.gbPerS}, {kPaceLatencyVariable, pacing.addedLatencyUs}})
    setenv(name, value == 0 ? "" : formatted("{}", value).c_str(), /*overwrite=*/1);
}

std::string Case::linkWords() const {
  std::vector<std::string> words;
  if (scaleModel) words.push_back(pacing.gbPerS == 0 ? "endless link" : formatted("link of {:g} GB/s", pacing.gbPerS));
  if (pacing.addedLatencyUs != 0) words.push_back(formatted("round trip + {:g} us", pacing.addedLatencyUs));
  if (link != 0) words.push_back(formatted("rings for {:g} GB/s", link));
  return formatted("{}", fmt::join(words, ", "));
}

std::string Case::mode() const {
  std::string name = formatted("{}, {}", shape.lowLatency ? "low latency" : "high throughput", layoutName(shape));
  for (const auto& [used, words] :
       {std::pair(shape.backward, ", backward"),
        {shape.weighted, ", weighted"},
        {shape.eager, ", eager"},
        {shape.sumsAtHome() && !shape.lowLatency, ", invariant sum"},
        {shape.quantization == LANEWAY_QUANT_FP8_BLOCK128, ", FP8 dispatch"},
        {shape.quantization == LANEWAY_QUANT_FP8_BLOCK128_UE8M0, ", FP8 dispatch with packed UE8M0 scales"},
        {shape.quantization == LANEWAY_QUANT_MXFP8, ", MXFP8 dispatch"},
        {shape.quantization == LANEWAY_QUANT_NVFP4, ", NVFP4 dispatch"},
        {shape.columnMajorScales, ", column-major scales"},
        {shape.combinedAs == LANEWAY_QUANT_MXFP8, ", MXFP8 combine"},
        {shape.combinedAs == LANEWAY_QUANT_NVFP4, ", NVFP4 combine"},
        {sendOnly, ", send_only"},
        {masks, ", masks"},
        {window, shape.lowLatency ? ", window output" : ", windows"}}) {
    if (used) name += words;
  }
  if (lateUs != 0) name += formatted(", one rank {:g} us late", lateUs);
  if (signalRows != 0) name += formatted(", a flag for {} rows", signalRows);
  if (signalColumns != 0) name += formatted(", a flag for {} columns", signalColumns);
  if (trace) name += ", routed by " + trace->name;
  if (shape.takesTables()) {
    name += formatted(", {} spare slot{} a rank, fitted on {}", shape.spareSlots, shape.spareSlots == 1 ? "" : "s",
                      fit ? fit->name : "the same routing");
  }
  return name;
}

std::string Case::describe() const {
  std::string line = formatted("{} tokens a rank, hidden {} {}, top-{} of {}, {}", tokens, shape.hidden,
                               dtypeName(shape.dtype), shape.topk, shape.experts, mode());
  if (shape.skew != 0) line += formatted(", skew {}", shape.skew);
  if (const std::string words = linkWords(); !words.empty()) line += ", " + words;
  return tokens == shape.tokens ? line : formatted("{}, sized for {}", line, shape.tokens);
}

void Case::addTo(nlohmann::ordered_json& json) const {
  json.update({{"ranks", shape.ranks},
               {"tokens", tokens},
               {"max_tokens", shape.tokens},
               {"hidden", shape.hidden},
               {"experts", shape.experts},
               {"topk", shape.topk},
               {"dtype", dtypeName(shape.dtype)},
               {"layout", layoutName(shape)},
               {"alignment", shape.alignment},
               {"algorithm", shape.lowLatency ? "ll" : "ht"},
               {"backward", shape.backward},
               {"weighted", shape.weighted},
               {"eager", shape.eager},
               {"fp8", shape.quantization == LANEWAY_QUANT_FP8_BLOCK128},
               {"mxfp8", shape.quantization == LANEWAY_QUANT_MXFP8},
               {"ue8m0", shape.quantization == LANEWAY_QUANT_FP8_BLOCK128_UE8M0},
               {"nvfp4_dispatch", shape.quantization == LANEWAY_QUANT_NVFP4},
               {"column_major_scales", shape.columnMajorScales},
               {"mxfp8_combine", shape.combinedAs == LANEWAY_QUANT_MXFP8},
               {"nvfp4", shape.combinedAs == LANEWAY_QUANT_NVFP4},
               {"send_only", sendOnly},
               {"masks", masks},
               {"sum", shape.sumsAtHome() ? "invariant" : "by-rank"},
               {"window", window},
               {"skew", shape.skew},
               {"seed", seed}});
  if (!preset.empty()) json["preset"] = preset;
  if (signalRows != 0) json["signal_rows"] = signalRows;
  if (signalColumns != 0) json["signal_columns"] = signalColumns;
  if (trace) json["routing"] = trace->name;
  if (shape.takesTables()) json["replicas"] = shape.spareSlots;
  if (fit) json["fit"] = fit->name;
  if (lateUs != 0) json["late_us"] = lateUs;
  if (link != 0) json["link_gb_per_s"] = link;
}

}  // namespace laneway
