// The quantized formats as plain formulas. They share no code with the kernels or the emulator, which they check.
#pragma once

#include <span>
#include <vector>

namespace laneway {

struct Payload {
  std::vector<char> token;
  std::vector<char> scales;
};

// E4M3 bytes, and an FP32 scale for each 128 of them.
Payload asFp8(std::span<const float> row, bool roundScales);

// E4M3 bytes, and an exponent byte for each 32 of them.
Payload asMxfp8(std::span<const float> row);

// Adds the weighted row as it comes out of MXFP8.
void addAsMxfp8(std::span<float> sum, std::span<const float> row, float weight);

// The scale that NVFP4 derives for a row.
float fp4RowScale(std::span<const float> row);

// Adds the weighted row as it comes out of NVFP4.
void addAsFp4(std::span<float> sum, std::span<const float> row, float weight);

}  // namespace laneway
