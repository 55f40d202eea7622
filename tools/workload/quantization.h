// The quantized formats as plain formulas. They share no code with the kernels or the emulator, which they check.
#pragma once

#include <laneway/extensions.h>

#include <span>
#include <vector>

namespace laneway {

struct Payload {
  std::vector<char> token;
  std::vector<char> scales;
};

// The values that share a scale.
int blockOf(lanewayQuantization_t quantization);

// What every dispatch passes for NVFP4.
constexpr float kGlobalScale = 2.625;

// A row as a dispatch delivers it.
Payload quantized(std::span<const float> row, lanewayQuantization_t quantization, bool roundScales);

// The scale that an NVFP4 combine derives for a row.
float fp4RowScale(std::span<const float> row);

// Adds the weighted row as it comes out of a combine's format.
void addThrough(lanewayQuantization_t quantization, std::span<float> sum, std::span<const float> row, float weight);

}  // namespace laneway
