// fmt's format and print, compiled once. Calling fmt's own would optimize all of it again in each file.
#pragma once

#include <fmt/format.h>

#include <cstdio>
#include <string>

namespace laneway {

std::string formattedFrom(fmt::string_view format, fmt::format_args args);
void printFrom(std::FILE* stream, fmt::string_view format, fmt::format_args args);

template <class... Args>
std::string formatted(fmt::format_string<Args...> format, Args&&... args) {
  return formattedFrom(format, fmt::make_format_args(args...));
}

template <class... Args>
void printTo(std::FILE* stream, fmt::format_string<Args...> format, Args&&... args) {
  printFrom(stream, format, fmt::make_format_args(args...));
}

}  // namespace laneway
