// The benchmark's results as text and as JSON. docs/benchmark.md lists the keys.
#pragma once

#include "tools/bench/sizes.h"

namespace laneway {

constexpr int kBenchFormatVersion = 1;

// What `asJson` writes, for a caller that adds keys.
nlohmann::ordered_json asObject(const Machine& machine, const BenchResult& result, const Rounds& rounds);

// From the emulator: the entries of the row map that a rank reads and writes in a step, as the mean over the ranks.
double rowMapBytes(const BenchResult& result, Step step);

// Everything about one case.
std::string asTable(const Machine& machine, const BenchResult& result, const Rounds& rounds);

// A sweep prints its heading with the first result, and then each result's lines as it ends.
std::string sweepHeading(const Machine& machine, const BenchResult& first, const Rounds& rounds);
std::string sweepHeading(const Machine& machine, const SizeResult& first, const Rounds& rounds);
std::string sweepLines(const Machine& machine, const BenchResult& result);
std::string sweepLines(const Machine& machine, const SizeResult& result);

// One line each.
std::string asJson(const Machine& machine, const BenchResult& result, const Rounds& rounds);
std::string asJson(const Machine& machine, const SizeResult& result, const Rounds& rounds);

}  // namespace laneway
