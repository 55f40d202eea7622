// GIN's backends, as the command names them.
#pragma once

#include <map>
#include <string>

#include "runtime/nccl_api.h"

namespace laneway {

inline std::map<std::string, ncclGinType_t> ginNames() {
  return {{"proxy", NCCL_GIN_TYPE_PROXY},
          {"gdaki", NCCL_GIN_TYPE_GDAKI},
          {"gpi", NCCL_GIN_TYPE_GPI},
          {"efa", NCCL_GIN_TYPE_EFA_GDA}};
}

}  // namespace laneway
