// What a dispatch moves for each token, checked in the same way for both algorithms.
#pragma once

#include <optional>

#include "engine/core/arguments.h"
#include "engine/core/tensor.h"

namespace laneway {

// What is done to the rows.
struct Recipe {
  bool forwardsScales = false;
  Fp8 fp8 = Fp8::kOff;

  bool hasScales() const { return forwardsScales || fp8 != Fp8::kOff; }
};

// The tokens or the scales as they arrive.
struct Arriving {
  ncclDataType_t dtype{};
  size_t columns = 0;
  uint32_t rowBytes = 0;
};

struct Payload {
  // `unit` is what the bytes of a plain row must be a multiple of.
  Payload(const DispatchArguments& arguments, Recipe recipe, uint32_t maxRowBytes, uint32_t unit);

  Tensor inputTokens;
  std::optional<Tensor> inputScales;
  Arriving tokens;
  Arriving scales;
};

}  // namespace laneway
