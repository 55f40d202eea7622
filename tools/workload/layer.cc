#include "tools/workload/layer.h"

#include <algorithm>
#include <cmath>

#include "jit_templates/parameters.h"

namespace laneway {
namespace {

std::vector<size_t> sizes(int rows, int columns) { return {static_cast<size_t>(rows), static_cast<size_t>(columns)}; }
std::vector<size_t> sizes(int entries) { return {static_cast<size_t>(entries)}; }

// Of a tensor with `width` elements for each received row.
std::vector<size_t> receivedSizes(const Shape& shape, int width) {
  if (!shape.hasBlocks()) return sizes(shape.rowCapacity(), width);
  const size_t blocks = shape.expertMajor ? shape.localExperts() : shape.ranks;
  return {blocks, shape.rowCapacity() / blocks, static_cast<size_t>(width)};
}

std::vector<size_t> receivedIdSizes(const Shape& shape) {
  return shape.expertMajor ? sizes(0) : receivedSizes(shape, shape.topk);
}

// Of a tensor with a number for each received row, or for each of its columns.
std::vector<size_t> rowWeightSizes(const Shape& shape, bool perColumn) {
  if (shape.hasBlocks()) return receivedIdSizes(shape);
  return perColumn && !shape.expertMajor ? sizes(shape.rowCapacity(), shape.topk) : sizes(shape.rowCapacity());
}

bool weighsBackward(const Shape& shape) { return shape.weighsRows() && shape.backward; }

bool isFp4(const Shape& shape) { return shape.quantization == LANEWAY_QUANT_NVFP4; }
ncclDataType_t receivedDtype(const Shape& shape) {
  if (isFp4(shape)) return ncclFloat4x2;
  return shape.quantizes() ? ncclFloat8e4m3 : shape.dtype;
}

// Where the interface of NCCL EP has a way, that is taken.
bool needsOptions(const Shape& shape, const CallStyle& style) {
  const bool unusual =
      !shape.quantizes() &&
      (shape.scaleBytes() % 16 != 0 || elementBytesOf(shape.forwardedDtype) != 4 || shape.forwardedDtype == ncclInt32);
  return unusual || isFp4(shape) || shape.columnMajorScales || shape.packedScales || style.countsUnpadded ||
         shape.packed || shape.unusedRows != LANEWAY_UNUSED_ROWS_PADDING || style.signalRows > shape.alignment;
}
ncclEpCombQuant_t combineRecipe(const Shape& shape) {
  if (shape.combinedAs != (shape.lowLatency ? LANEWAY_QUANT_NVFP4 : LANEWAY_QUANT_MXFP8) ||
      shape.hidden % blockOf(shape.combinedAs) != 0)
    return NCCL_EP_COMB_QUANT_NONE;
  return shape.lowLatency ? NCCL_EP_COMB_QUANT_NVFP4 : NCCL_EP_COMB_QUANT_MXFP8;
}

ncclDataType_t weightDtype(const Shape& shape) { return shape.narrowWeights ? ncclBfloat16 : ncclFloat32; }

}  // namespace

void writeResults(const DeviceTensor& results, const Reference& reference, const std::vector<ReceivedRow>& rows) {
  results.writeRows([&](size_t index, std::span<char> bytes) {
    if (index < rows.size() && rows[index].real()) {
      std::ranges::copy(reference.result(rows[index]).bytes, bytes.begin());
    } else {
      std::ranges::fill(bytes, '\xFF');
    }
  });
}

void writeTokens(const DeviceTensor& tokens, const Workload& workload, int home) {
  tokens.writeRows([&](size_t row, std::span<char> bytes) {
    std::ranges::copy(workload.token(home, static_cast<int>(row)).bytes, bytes.begin());
  });
}

CounterTensors::CounterTensors(const Stream& stream, const Shape& shape, const CallStyle& style)
    : expertRows(stream, shape.expertMajor && !shape.lowLatency ? style.counterDtype : ncclInt32,
                 sizes(shape.layout() == NCCL_EP_LAYOUT_RANK_MAJOR ? shape.ranks : shape.localExperts())),
      offsets(stream, shape.packed ? ncclInt32 : style.counterDtype, sizes(shape.localExperts())),
      total(stream, shape.packed ? ncclInt32 : style.counterDtype, sizes(1)),
      unpadded(stream, style.counterDtype, sizes(style.countsUnpadded ? shape.localExperts() : 0)),
      sourceTokens(stream, ncclInt32, sizes(shape.packed ? shape.ranks : 0)),
      ends(stream, ncclInt32, sizes(shape.packed ? shape.localExperts() : 0)) {
  (shape.layout() == NCCL_EP_LAYOUT_RANK_MAJOR ? info.src_rank_counters : info.expert_counters) = expertRows.get();
  info.recv_topk_idx_kind = style.globalIds ? NCCL_EP_EXPERT_ID_GLOBAL : NCCL_EP_EXPERT_ID_AUTO;
  if (shape.hasBlocks()) return;
  if (shape.packed) info.src_rank_counters = sourceTokens.get();
  info.expert_offsets = offsets.get();
  info.recv_total_counter = total.get();
}

OwnedSignal::OwnedSignal(const Stream& stream, int granularity, int extent)
    : flags(stream, ncclInt32, sizes(granularity == 0 ? 0 : divideUp(extent, granularity))) {
  signal.granularity = granularity;
  signal.signal = flags.get();
}

Layer::Layer(const Rank& rank, const Workload& workload, const CallStyle& style)
    : Layer(rank, workload.shape(), style) {
  load(workload);
}

Layer::Layer(const Rank& rank, const Shape& shape, const CallStyle& style)
    : table(rank.stream(), ncclInt32, sizes(shape.takesTables() ? shape.expertRanks() : 0, shape.localExperts())),
      ids(rank.stream(), style.idDtype, sizes(shape.tokens, shape.topk)),
      tokens(rank.stream(), shape.dtype, sizes(shape.tokens, shape.hidden), style.inputInWindow ? rank.comm() : nullptr,
             style.inputInWindow ? style.skippedBytes : 0),
      scales(rank.stream(), shape.scaleDtype(), sizes(shape.tokens, shape.quantizes() ? 0 : shape.scalesPerRow())),
      globalScale(rank.stream(), ncclFloat32, sizes(1)),
      weights(rank.stream(), weightDtype(shape), sizes(shape.tokens, shape.topk)),
      receivedTokens(rank.stream(), receivedDtype(shape), receivedSizes(shape, shape.hidden / (isFp4(shape) ? 2 : 1)),
                     style.tokensInWindow ? rank.comm() : nullptr, style.skippedBytes),
      receivedScales(rank.stream(), shape.packedScales ? ncclInt32 : shape.scaleDtype(),
                     receivedSizes(shape, shape.packedScales ? (shape.scalesPerRow() + 3) / 4 : shape.scalesPerRow()),
                     style.scalesInWindow ? rank.comm() : nullptr, style.skippedBytes),
      receivedWeights(rank.stream(), weightDtype(shape), rowWeightSizes(shape, !weighsBackward(shape))),
      receivedIds(rank.stream(), shape.lowLatency ? ncclInt32 : ncclInt64, receivedIdSizes(shape)),
      results(rank.stream(), shape.dtype, receivedSizes(shape, shape.hidden),
              style.resultsInWindow ? rank.comm() : nullptr, style.skippedBytes),
      resultWeights(rank.stream(), ncclFloat32,
                    shape.weighsRows() || shape.backward ? rowWeightSizes(shape, !shape.weighted) : sizes(0)),
      combined(rank.stream(), shape.dtype, sizes(shape.tokens, shape.hidden)),
      weightGradients(rank.stream(), ncclFloat32, sizes(shape.tokens, shape.topk)),
      dispatchSignal(rank.stream(), style.signalRows, shape.rowCapacity()),
      combineSignal(rank.stream(), style.signalColumns, shape.hidden),
      updateCounters(rank.stream(), shape, style),
      dispatchCounters(rank.stream(), shape, style),
      rank_(rank),
      style_(style) {
  fillStructs(shape);
  combineSignal.flags.writeNumbers([](size_t part) { return static_cast<double>(part); });
  if (isFp4(shape)) globalScale.writeNumbers([](size_t /*index*/) { return kGlobalScale; });
}

void Layer::fillStructs(const Shape& shape) {
  const bool experts = rank_.index() >= shape.attentionRanks;
  const bool weightsTravel = !shape.hasBlocks() || !shape.expertMajor;
  const bool backward = shape.dispatchesBackward();
  const auto given = [](bool wanted, DeviceTensor& tensor) { return wanted ? tensor.get() : nullptr; };
  dispatchInputs.tokens = tokens.get();
  dispatchInputs.scales = given(shape.dispatchRecipe == NCCL_EP_DISP_QUANT_FWD, scales);
  dispatchInputs.topk_weights = given(weightsTravel && !backward && (shape.attentionRanks == 0 || !experts), weights);
  dispatchOutputs.tokens = given(experts || style_.tokensInWindow, receivedTokens);
  dispatchOutputs.scales = given(shape.scalesPerRow() != 0, receivedScales);
  dispatchOutputs.topk_weights = given(experts && weightsTravel && (!backward || shape.weighted), receivedWeights);
  dispatchOutputs.topk_idx = given(experts && !shape.expertMajor && !shape.backward, receivedIds);
  dispatchOutputs.dispatch_signal = dispatchSignal.given();
  combineInputs.combine_signal = combineSignal.given();
  combineInputs.tokens = given(experts, results);
  combineInputs.topk_weights = given(shape.weighsRows() || shape.backward, resultWeights);
  combineOutputs.tokens = combined.get();
  combineOutputs.topk_weights = shape.backward ? weightGradients.get() : given(shape.weighsAtHome(), weights);
  dispatchConfig.send_only = combineConfig.send_only = style_.sendOnly ? 1 : 0;
  if (!needsOptions(shape, style_)) dispatchConfig.quant_recipe = shape.dispatchRecipe;
  dispatchConfig.round_scales = shape.roundScales ? 1 : 0;
  combineConfig.quant_recipe = combineRecipe(shape);
  dispatchConfig.pass_direction = backward ? NCCL_EP_BWD_PASS : NCCL_EP_FWD_PASS;
  combineConfig.pass_direction = shape.backward ? NCCL_EP_BWD_PASS : NCCL_EP_FWD_PASS;
  if (shape.lowLatency) updateCounters.info = NCCL_EP_LAYOUT_INFO_INIT;
}

void Layer::adopt(const Workload& workload) {
  workload_ = std::make_unique<Workload>(workload);
  reference_ = std::make_unique<Reference>(*workload_);
  if (workload.shape().eager) {
    for (DeviceTensor* tensor :
         {&receivedTokens, &receivedScales, &receivedWeights, &receivedIds, &results, &resultWeights}) {
      tensor->poison();
      if (tensor->holdsAny()) tensor->setRows(received().totalRows);
    }
  }
  writeResultWeights();
  writeResults(results, *reference_, received().rows);
}

void Layer::writeResultWeights() const {
  const Shape& shape = workload().shape();
  const bool perColumn = resultWeights.get()->ndim == 2;
  resultWeights.writeNumbers([&](size_t index) -> double {
    const size_t place = perColumn ? index / shape.topk : index;
    if (place >= received().rows.size() || !received().rows[place].real()) return std::nan("");
    const ReceivedRow& row = received().rows[place];
    if (!perColumn) return workload().rowWeight(row.home, row.token, row.maker);
    const Choice* choice = row.choiceIn(index % shape.topk, shape);
    if (choice == nullptr) return std::nan("");
    return workload().rowWeight(row.home, row.token, rank_.index() * shape.localExperts() + choice->expert);
  });
}

void Layer::lose(int rank) {
  Workload without = workload();
  without.lose(rank);
  adopt(without);
}

void Layer::load(const Workload& workload) {
  adopt(workload);
  const int self = rank_.index();
  const int topk = workload.shape().topk;
  for (DeviceTensor* tensor : {&ids, &tokens, &scales, &weights, &combined, &weightGradients})
    tensor->setRows(workload.batch(self));
  if (!workload.table().empty()) table.writeNumbers([&](size_t slot) { return workload.table()[slot]; });
  ids.writeNumbers([&](size_t index) { return static_cast<double>(workload.ids(self)[index]); });
  weights.writeNumbers([&](size_t index) {
    return workload.weight(self, static_cast<int>(index / topk), static_cast<int>(index % topk));
  });
  writeTokens(tokens, workload, self);
  scales.writeRows([&](size_t row, std::span<char> bytes) {
    std::ranges::copy(workload.scales(self, static_cast<int>(row)), bytes.begin());
  });
  receivedIds.writeNumbers([](size_t /*index*/) { return kUntouchedId; });
  for (const DeviceTensor* output :
       {&receivedTokens, &receivedScales, &receivedWeights, &combined, &weightGradients, &dispatchSignal.flags})
    output->poison();
  for (const CounterTensors* counters : {&updateCounters, &dispatchCounters}) {
    for (const DeviceTensor* output : {&counters->expertRows, &counters->offsets, &counters->total, &counters->unpadded,
                                       &counters->sourceTokens, &counters->ends})
      output->poison();
  }
}

void Layer::update(const OwnedHandle& handle) const {
  if (const Shape& shape = workload().shape(); shape.takesTables())
    expectSuccess(lanewaySetPlacement(handle.get(), workload().table().empty() ? nullptr : table.get(), shape.split));
  expectSuccess(ncclEpUpdateHandle(handle.get(), ids.get(), &updateCounters.info, rank_.stream().get()));
}

lanewayDispatchOptions_t Layer::dispatchOptions(std::vector<size_t>& strides) const {
  const Shape& shape = workload().shape();
  lanewayDispatchOptions_t options{};
  options.size = sizeof(options);
  options.quantization = shape.dispatchedAs();
  options.unused_rows = shape.unusedRows;
  if (isFp4(shape)) options.global_scale = globalScale.get();
  if (style_.countsUnpadded) options.unpadded_counters = dispatchCounters.unpadded.get();
  if (shape.packed) options.expert_ends = dispatchCounters.ends.get();
  const size_t* extents = receivedScales.get()->sizes;
  strides = shape.hasBlocks() ? std::vector<size_t>{extents[1] * extents[2], 1, extents[1]}
                              : std::vector<size_t>{1, extents[0]};
  if (shape.columnMajorScales) options.output_scale_strides = strides.data();
  return options;
}

void Layer::startDispatch(const OwnedHandle& handle) const {
  const Shape& shape = workload().shape();
  CUstream stream = rank_.stream().get();
  if (weighsBackward(shape)) {
    return expectSuccess(
        lanewayCombineWeightedBackward(handle.get(), &combineInputs, tokens.get(), &dispatchOutputs, stream));
  }
  if (needsOptions(shape, style_)) {
    std::vector<size_t> strides;
    const lanewayDispatchOptions_t options = dispatchOptions(strides);
    return expectSuccess(lanewayDispatch(handle.get(), &dispatchInputs, &dispatchOutputs, &dispatchCounters.info,
                                         &dispatchConfig, &options, stream));
  }
  if (shape.quantization != LANEWAY_QUANT_NONE) {
    return expectSuccess(lanewayDispatchQuantized(handle.get(), &dispatchInputs, &dispatchOutputs,
                                                  &dispatchCounters.info, &dispatchConfig, shape.quantization, stream));
  }
  auto* call = ncclEpDispatch;
  if (shape.attentionRanks != 0) call = hasExperts() ? ncclEpAfRecv : ncclEpAfDispatch;
  expectSuccess(call(handle.get(), &dispatchInputs, &dispatchOutputs, &dispatchCounters.info, &dispatchConfig, stream));
}

void Layer::startCombine(const OwnedHandle& handle) const {
  const Shape& shape = workload().shape();
  if (shape.combinedAs != LANEWAY_QUANT_NONE && combineRecipe(shape) == NCCL_EP_COMB_QUANT_NONE) {
    return expectSuccess(lanewayCombineQuantized(handle.get(), &combineInputs, &combineOutputs, &combineConfig,
                                                 shape.combinedAs, rank_.stream().get()));
  }
  auto* call = shape.weighsRows() && !shape.backward ? lanewayCombineWeighted : ncclEpCombine;
  if (style_.signalColumns * elementBytesOf(shape.dtype) % 2048 != 0) call = lanewayCombine;
  if (shape.attentionRanks != 0) call = hasExperts() ? ncclEpAfReturn : ncclEpAfCombine;
  expectSuccess(call(handle.get(), &combineInputs, &combineOutputs, &combineConfig, rank_.stream().get()));
}

void Layer::complete(const OwnedHandle& handle) const {
  expectSuccess(ncclEpComplete(handle.get(), nullptr, rank_.stream().get()));
}

void Layer::dispatch(const OwnedHandle& handle) const {
  startDispatch(handle);
  complete(handle);
}

void Layer::combine(const OwnedHandle& handle) const {
  startCombine(handle);
  complete(handle);
}

void Layer::queueAll(const OwnedHandle& handle) const {
  update(handle);
  dispatch(handle);
  combine(handle);
}

}  // namespace laneway
