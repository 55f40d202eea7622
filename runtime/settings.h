// Environment variables, as people type them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace laneway {

// Reads variables. Blanks around a value are dropped and an empty one is unset. A value that cannot be understood
// leaves the fallback in force, and gives a warning that names both.
class Settings {
 public:
  using Lookup = std::function<const char*(const char* name)>;

  // Reads the process's environment.
  Settings();
  explicit Settings(Lookup lookup) : lookup_(std::move(lookup)) {}

  std::optional<std::string> text(const char* name);
  bool flag(const char* name, bool fallback);

  // A whole number from 1 to `largest`. `otherwise` says, for the warning, what is used in its absence.
  std::optional<uint64_t> count(const char* name, uint64_t largest, const std::string& otherwise);

  // The same for a number that may have a decimal point.
  std::optional<double> number(const char* name, double least, double most, const std::string& otherwise);

  const std::vector<std::string>& warnings() const { return warnings_; }

  // NAME=value for each variable that was read and is set.
  const std::vector<std::string>& found() const { return found_; }

 private:
  Lookup lookup_;
  std::vector<std::string> warnings_;
  std::vector<std::string> found_;
};

}  // namespace laneway
