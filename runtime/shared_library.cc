#include "runtime/shared_library.h"

#include <dlfcn.h>

#include "runtime/error.h"

namespace laneway {

SharedLibrary::SharedLibrary(const char* probe, const std::vector<std::string>& files, const char* advice)
    : probe_(probe), advice_(advice), handle_(RTLD_DEFAULT) {
  if (dlsym(RTLD_DEFAULT, probe) == nullptr) open(files);
}

SharedLibrary::SharedLibrary(const std::filesystem::path& file, const char* advice) : advice_(advice) {
  open({std::filesystem::absolute(file)});
}

void SharedLibrary::open(const std::vector<std::string>& files) {
  std::string firstError;
  for (const std::string& file : files) {
    handle_ = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    if (firstError.empty()) firstError = dlerror();
  }
  fail(ncclSystemError, "cannot load {}. {}", firstError, advice_);
}

void* SharedLibrary::address(const char* name) const {
  void* found = dlsym(handle_, name);
  if (found != nullptr) return found;
  fail(ncclInvalidUsage, "the library {}lacks {}. {}", probe_ == nullptr ? "" : formatted("that provides {} ", probe_),
       name, advice_);
}

std::optional<SharedLibrary> SharedLibrary::replacedBy(const std::vector<std::string>& files) const {
  try {
    SharedLibrary other = *this;
    other.open(files);
    return other;
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::filesystem::path SharedLibrary::file() const {
  Dl_info info{};
  return dladdr(address(probe_), &info) == 0 ? "" : info.dli_fname;
}

void SharedLibrary::loadNeighbour(const std::string& name) const {
  dlopen(file().replace_filename(name).c_str(), RTLD_NOW | RTLD_LOCAL);
}

}  // namespace laneway
