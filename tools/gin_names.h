// GIN's backends, as the command names them.
#pragma once

#include <map>
#include <string>

#include "runtime/gin_backend.h"

namespace laneway {

inline std::map<std::string, GinBackend> ginNames() {
  return {{"proxy", GinBackend::kProxy},
          {"gdaki", GinBackend::kGdaki},
          {"gpi", GinBackend::kGpi},
          {"efa", GinBackend::kEfa}};
}

}  // namespace laneway
