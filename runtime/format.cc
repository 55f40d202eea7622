#include "runtime/format.h"

namespace laneway {

std::string formattedFrom(fmt::string_view format, fmt::format_args args) { return fmt::vformat(format, args); }
void printFrom(std::FILE* stream, fmt::string_view format, fmt::format_args args) { fmt::vprint(stream, format, args); }

}  // namespace laneway
