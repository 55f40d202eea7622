// The rows that a call moves, checked in the same way for both algorithms.
#pragma once

#include <optional>

#include "engine/core/arguments.h"
#include "engine/core/tensor.h"

namespace laneway {

// A dispatch's row and its scales, as they travel.
struct RowSizes {
  uint32_t bytes = 0;
  uint32_t scaleBytes = 0;
  FormatId format = FormatId::kPlain;  // that the kernel makes of BF16

  static RowSizes quantized(FormatId format, uint32_t values) {
    return {formatOf(format).valueBytes(values), formatOf(format).scaleBytes(values), format};
  }
  bool quantizes() const { return format != FormatId::kPlain; }
};

// What a dispatch moves for each token.
class Payload {
 public:
  // `unit` is what the bytes of a row that is only copied must be a multiple of.
  Payload(const DispatchArguments& arguments, uint32_t maxRowBytes, uint32_t unit);

  // The outputs, checked but for their rows. They have `rank` dimensions.
  Tensor outputTokens(unsigned rank) const;
  Tensor outputScales(unsigned rank) const;
  // For the kernel.
  Strided placeScales(const Tensor& scales, const AddressSpace& space) const;
  Quantization quantization(const AddressSpace& space) const;

  Tensor inputTokens;
  std::optional<Tensor> inputScales;
  RowSizes sizes;

 private:
  const DispatchArguments& arguments_;
};

// The bytes of a row of a combine's tokens, which must be a multiple of `unit`, or of a vector if they are quantized.
uint32_t combinedRowBytes(const Tensor& tokens, FormatId format, uint32_t maxRowBytes, uint32_t unit);

}  // namespace laneway
