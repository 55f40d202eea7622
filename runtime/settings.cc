#include "runtime/settings.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>

#include "runtime/format.h"

namespace laneway {
namespace {

template <class Number>
std::optional<Number> numberIn(const std::string& text, Number least, Number most) {
  const char* end = text.data() + text.size();
  Number number = 0;
  const auto [rest, error] = std::from_chars(text.data() + (text.front() == '+' ? 1 : 0), end, number);
  if (error == std::errc() && rest == end && number >= least && number <= most) return number;
  return std::nullopt;
}

}  // namespace

Settings::Settings() : Settings([](const char* name) { return std::getenv(name); }) {}

std::optional<std::string> Settings::text(const char* name) {
  constexpr const char* kBlanks = " \t\r\n";
  const char* raw = lookup_(name);
  std::string value = raw == nullptr ? "" : raw;
  value.erase(0, value.find_first_not_of(kBlanks));
  value.erase(value.find_last_not_of(kBlanks) + 1);
  if (value.empty()) return std::nullopt;
  found_.push_back(formatted("{}={}", name, value));
  return value;
}

bool Settings::flag(const char* name, bool fallback) {
  const auto value = text(name);
  if (!value) return fallback;
  std::string word = *value;
  std::ranges::transform(word, word.begin(), [](unsigned char letter) { return std::tolower(letter); });
  if (word == "1" || word == "on" || word == "true") return true;
  if (word == "0" || word == "off" || word == "false") return false;
  warnings_.push_back(
      formatted("{}='{}' is none of 1, on, true, 0, off and false. Using {}.", name, *value, fallback ? "on" : "off"));
  return fallback;
}

std::optional<uint64_t> Settings::count(const char* name, uint64_t largest, const std::string& otherwise) {
  const auto value = text(name);
  if (!value) return std::nullopt;
  if (const auto number = numberIn<uint64_t>(*value, 1, largest)) return number;
  warnings_.push_back(
      formatted("{}='{}' is not a whole number from 1 to {}. Using {}.", name, *value, largest, otherwise));
  return std::nullopt;
}

std::optional<double> Settings::number(const char* name, double least, double most, const std::string& otherwise) {
  const auto value = text(name);
  if (!value) return std::nullopt;
  if (const auto number = numberIn(*value, least, most)) return number;
  warnings_.push_back(formatted("{}='{}' is not a number from {:g} to {:g}, such as 2 or 2.5. Using {}.", name, *value,
                                least, most, otherwise));
  return std::nullopt;
}

}  // namespace laneway
