// Scales as callers and GEMM libraries lay them out.
#include <algorithm>
#include <numeric>

#include "tests/scenarios/mistakes.h"

namespace laneway {
namespace {

Shape forwarding(int scales, ncclDataType_t dtype, bool columnMajor = false, bool packed = false) {
  return {.tokens = 7,
          .hidden = 64,
          .alignment = 4,
          .dispatchRecipe = NCCL_EP_DISP_QUANT_FWD,
          .forwardedScales = scales,
          .forwardedDtype = dtype,
          .columnMajorScales = columnMajor,
          .packedScales = packed};
}

// Rows of 56 bytes are packed UE8M0 at a hidden size of 7168, those of 84 FP32 at 2688, and those of 90 MXFP8's at
// 2880.
void ownScales(const Trial& trial) {
  const std::vector shapes{forwarding(90, ncclUint8),
                           forwarding(14, ncclInt32),
                           forwarding(21, ncclFloat32),
                           forwarding(1, ncclFloat8e4m3),
                           forwarding(3, ncclFloat16, true),
                           forwarding(5, ncclInt64, true),
                           forwarding(90, ncclUint8, true, true)};
  checkShapes(trial, shapes);
  checkShapes(trial, shapes, {.tokensInWindow = true, .scalesInWindow = true});
}

void longOwnScales(const Trial& trial) {
  std::vector shapes{forwarding(20001, ncclUint8, false, true), forwarding(4501, ncclFloat32, true)};
  for (Shape& shape : shapes) shape.tokens = 2;
  checkShapes(trial, shapes, {.sendOnly = true});
}

void scalesForGemms(const Trial& trial) {
  std::vector<Shape> shapes;
  for (const int hidden : {7168, 2880}) {
    for (const auto format : {LANEWAY_QUANT_FP8_BLOCK128, LANEWAY_QUANT_FP8_BLOCK128_UE8M0, LANEWAY_QUANT_MXFP8}) {
      shapes.push_back({.tokens = 3,
                        .hidden = hidden,
                        .alignment = 4,
                        .quantization = format,
                        .columnMajorScales = true,
                        .packedScales = format != LANEWAY_QUANT_FP8_BLOCK128});
    }
  }
  checkShapes(trial, shapes);
}

// A view with strides into memory that starts as poison.
class View {
 public:
  View(const Trial& trial, DeviceTensor& dense, std::vector<size_t> givenStrides)
      : descriptor(dense),
        strides(std::move(givenStrides)),
        elementBytes_(elementBytesOf(descriptor.datatype)),
        storage_(trial.rank.stream(), ncclUint8,
                 {1, elementBytes_ * std::inner_product(strides.begin(), strides.end(), descriptor.sizes, size_t{1})}) {
    descriptor.data = storage_.data();
  }

  // The bytes of the memory if it held the tensor that `rowAt(row)` gives. A row without bytes is left out.
  std::vector<char> imageOf(const std::function<std::vector<char>(size_t)>& rowAt) const {
    std::vector<char> image(storage_.get()->sizes[1], '\xFF');
    const size_t blockRows = descriptor.sizes[descriptor.ndim - 2];
    for (size_t row = 0; row < blockRows * (descriptor.ndim == 3 ? descriptor.sizes[0] : 1); ++row) {
      const size_t first = row / blockRows * strides.front() + row % blockRows * strides[descriptor.ndim - 2];
      const std::vector<char> bytes = rowAt(row);
      for (size_t at = 0; at < bytes.size(); ++at)
        image.at((first + at / elementBytes_ * strides.back()) * elementBytes_ + at % elementBytes_) = bytes[at];
    }
    return image;
  }
  void write(const std::vector<char>& image) const {
    storage_.writeRows([&](size_t /*row*/, std::span<char> bytes) { std::ranges::copy(image, bytes.begin()); });
  }
  void expectImage(const std::vector<char>& image) const {
    storage_.readRows([&](size_t /*row*/, std::span<const char> bytes) {
      expect(std::ranges::equal(bytes, image), "byte {} of the scales' memory is wrong",
             std::ranges::mismatch(bytes, image).in1 - bytes.begin());
    });
    expect(storage_.guardsIntact(), "memory beside the scales was written");
  }

  Spoilable descriptor;
  std::vector<size_t> strides;

 private:
  size_t elementBytes_;
  DeviceTensor storage_;
};

// Strides with the dimensions in the order of a permutation, and that much room after each.
std::vector<size_t> stridesOf(const DeviceTensor& tensor, int permutation, size_t gap, size_t innermost) {
  std::vector<size_t> order(tensor.get()->ndim);
  std::iota(order.begin(), order.end(), 0);
  for (int turn = 0; turn < permutation; ++turn) std::ranges::next_permutation(order);
  std::vector<size_t> strides(order.size());
  size_t stride = innermost;
  for (const size_t axis : order) {
    strides[axis] = stride;
    stride = stride * tensor.get()->sizes[axis] + gap;
  }
  return strides;
}

struct StridedCall {
  StridedCall(const Trial& trial, const Workload& workload, int permutation, size_t gap, size_t innermost)
      : layer(trial.rank, workload),
        input(trial, layer.scales, stridesOf(layer.scales, permutation / 2, gap, innermost)),
        output(trial, layer.receivedScales, stridesOf(layer.receivedScales, permutation, gap, innermost)),
        stream(trial.rank.stream().get()) {
    input.write(input.imageOf([&](size_t token) {
      const std::span scales = workload.scales(trial.rank.index(), static_cast<int>(token));
      return std::vector(scales.begin(), scales.end());
    }));
    layer.dispatchInputs.scales = &input.descriptor;
    layer.dispatchOutputs.scales = &output.descriptor;
    options.size = sizeof(options);
    options.input_scale_strides = input.strides.data();
    options.output_scale_strides = output.strides.data();
  }

  ncclResult_t dispatch(const OwnedHandle& handle) const {
    return lanewayDispatch(handle.get(), &layer.dispatchInputs, &layer.dispatchOutputs, &layer.dispatchCounters.info,
                           nullptr, &options, stream);
  }

  Layer layer;
  View input;
  View output;
  CUstream stream;
  lanewayDispatchOptions_t options{};
};

void anyStrides(const Trial& trial) {
  Shape shape = trial.fit(forwarding(8, ncclInt64));
  shape.expertMajor = true;
  shape.capacity = shape.rowCapacity();
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  constexpr std::array kScaleDtypes{ncclUint8, ncclFloat32, ncclFloat16, ncclInt64, ncclInt32};
  for (int turn = 0; turn < 18; ++turn) {
    shape.expertMajor = turn % 4 < 2;
    shape.forwardedDtype = kScaleDtypes[turn % 5];
    const Workload workload(shape, trial.seed);
    const StridedCall call(trial, workload, turn % 6, /*gap=*/turn / 6 * 3 / 2 + 1,
                           /*innermost=*/turn % 7 == 0 ? 2 : 1);
    const OwnedHandle handle = initHandle(group, shape);
    trial.rank.meet();
    call.layer.update(handle);
    expectSuccess(call.dispatch(handle));
    trial.rank.meet();
    const Reference& reference = call.layer.reference();
    const std::vector<ReceivedRow>& rows = reference.received(trial.rank.index()).rows;
    during(formatted("turn {}", turn), [&] {
      call.output.expectImage(call.output.imageOf([&](size_t row) {
        if (row >= rows.size() || !rows[row].written) return std::vector<char>();
        return rows[row].real() ? reference.delivered(rows[row]).scales : std::vector<char>(shape.scaleBytes());
      }));
    });
  }
}

void badScalesAreRefused(const Trial& trial) {
  const Shape shape = trial.fit(forwarding(14, ncclInt32));
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  StridedCall call(trial, Workload(shape, trial.seed), 0, 0, 1);
  const OwnedHandle handle = initHandle(group, shape);
  trial.rank.meet();
  call.layer.update(handle);
  trial.rank.meet();
  const auto expectRefusal = [&](auto& field, auto value, const char* words) {
    const auto good = std::exchange(field, value);
    expectError(call.dispatch(handle), kArgument, words);
    field = good;
  };
  expectRefusal(call.output.strides.back(), 0, "make elements overlap");
  expectRefusal(call.output.strides.back(), 2, "make elements overlap");
  expectRefusal(call.input.strides.back(), ~size_t{0}, "inputs.scales has a stride of");
  expectRefusal(call.output.strides.back(), size_t{1} << 38, "not memory that the GPU can reach");
  expectRefusal(call.output.descriptor.datatype, ncclFloat32, "it must be int32");
  expectRefusal(call.output.descriptor.extents[trial.lowLatency ? 2 : 1], 13, "Pass 14 columns");
  expectRefusal(call.options.size, 4, "options.size is 4");
  expectRefusal(call.options.global_scale, call.layer.globalScale.get(), "options.global_scale must be NULL");
  expectRefusal(call.options.unpadded_counters, call.layer.dispatchCounters.offsets.get(),
                "options.unpadded_counters must be NULL");

  ncclEpDispatchConfig_t config = NCCL_EP_DISPATCH_CONFIG_INIT;
  config.quant_recipe = NCCL_EP_DISP_QUANT_FWD;
  const auto forward = [&] {
    return ncclEpDispatch(handle.get(), &call.layer.dispatchInputs, &call.layer.dispatchOutputs, nullptr, &config,
                          nullptr);
  };
  expectError(forward(), kArgument, "inputs.scales has dtype int32");
  call.input.descriptor.datatype = ncclFloat32;
  expectError(forward(), kArgument, "rows of 56 bytes");
  trial.rank.meet();
}

// The memory starts as zeros here, since NaN is the same as poison.
void failedCallKeepsToTheStrides(const Trial& trial) {
  const Shape shape = trial.fit(forwarding(21, ncclFloat32));
  Workload workload(shape, trial.seed);
  workload.ids(0)[0] = shape.experts;
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  const StridedCall call(trial, workload, 0, 3, 1);
  std::vector<char> image = call.output.imageOf([&](size_t /*row*/) { return std::vector<char>(shape.scaleBytes()); });
  call.output.write(std::vector<char>(image.size()));
  const OwnedHandle handle = initHandle(group, shape);
  replay(trial, [&] {
    call.layer.update(handle);
    expectSuccess(call.dispatch(handle));
  });
  for (char& byte : image) byte = static_cast<char>(~byte);
  call.output.expectImage(image);
  trial.rank.meet();
}

}  // namespace

std::vector<Scenario> scaleScenarios() {
  return {
      {"the caller's scales have any dtype and row size", 4, ownScales, kBothAlgorithms | kWideWarps},
      {"the caller's scales of several tiles", 4, longOwnScales, kBothAlgorithms | kHeavy},
      {"scales arrive column-major and packed", 4, scalesForGemms, kBothAlgorithms},
      {"scales have any strides", 4, anyStrides, kBothAlgorithms | kProtocol},
      {"bad strides and scales are refused", 4, badScalesAreRefused, kBothAlgorithms},
      {"a failed dispatch keeps to the scales' strides", 4, failedCallKeepsToTheStrides},
  };
}

}  // namespace laneway
