#include "tools/case.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "runtime/format.h"
#include "tools/workload/reference.h"

namespace laneway {
namespace {

const char* layoutName(const Shape& shape) {
  if (shape.expertMajor) return "expert-major";
  return shape.lowLatency ? "rank-major" : "flat";
}

}  // namespace

const char* dtypeName(ncclDataType_t dtype) {
  if (dtype == ncclBfloat16) return "bf16";
  return dtype == ncclFloat16 ? "fp16" : "fp32";
}

std::vector<Step> stepsOf(const Shape& shape) {
  if (shape.lowLatency) return {kDispatchStep, kCombineStep};
  return {kRouteStep, kDispatchStep, kCombineStep};
}

Workload Case::workload() const {
  Workload workload(shape, seed);
  size_t next = 0;
  for (int home = 0; home < shape.ranks; ++home) {
    workload.shortenBatch(home, tokens);
    if (trace) std::ranges::generate(workload.ids(home), [&] { return trace->ids[next++ % trace->ids.size()]; });
  }
  if (shape.lowLatency) return workload;
  const Reference reference(workload);
  int rows = shape.tokens;
  for (int rank = 0; rank < shape.ranks; ++rank) rows = std::max(rows, reference.received(rank).totalRows);
  workload.setCapacity(rows);
  return workload;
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
  if (signalRows != 0) name += formatted(", a flag for {} rows", signalRows);
  if (signalColumns != 0) name += formatted(", a flag for {} columns", signalColumns);
  if (trace) name += ", routed by " + trace->name;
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
               {"window", window},
               {"skew", shape.skew},
               {"seed", seed}});
  if (!preset.empty()) json["preset"] = preset;
  if (signalRows != 0) json["signal_rows"] = signalRows;
  if (signalColumns != 0) json["signal_columns"] = signalColumns;
  if (trace) json["routing"] = trace->name;
  if (link != 0) json["link_gb_per_s"] = link;
}

}  // namespace laneway
