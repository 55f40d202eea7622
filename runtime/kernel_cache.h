// The disk cache of compiled kernels.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "runtime/settings.h"

namespace laneway {

// A folder of this user's own under NCCL_EP_JIT_CACHE_DIR, XDG_CACHE_HOME, ~/.cache or /tmp, whichever is set first.
std::filesystem::path cacheFolder(Settings& settings);

// Why the folder cannot hold entries, and what to do, or nothing if it can.
std::optional<std::string> cacheProblem(const std::filesystem::path& folder);

bool isCached(const std::filesystem::path& folder, const std::string& key);

// Returns the bytes stored under `key`, or those of `make()`, which it stores.
//
// Of the threads and processes that ask for one key at once, one calls `make`. A file is used only if this user owns it
// and its folder, nobody else can write them, and its checksum covers this key and all of its bytes. Trouble with the
// folder costs a warning and the time of `make`, never an error.
std::string cached(const std::filesystem::path& folder, const std::string& key,
                   const std::function<std::string()>& make);

}  // namespace laneway
