#include "emulator/module.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "runtime/format.h"

namespace laneway::emulator {
namespace {

constexpr std::string_view kMagic = "emulated";

// The descriptor stays open, since the loader knows a library by its path and the number must not come back.
void* openFromMemory(const std::string& bytes) {
  const int descriptor = memfd_create("laneway-kernel", MFD_CLOEXEC);
  if (write(descriptor, bytes.data(), bytes.size()) != static_cast<ssize_t>(bytes.size())) return nullptr;
  return dlopen(formatted("/proc/{}/fd/{}", getpid(), descriptor).c_str(), RTLD_NOW | RTLD_LOCAL);
}

}  // namespace

std::string imageOf(const std::string& sharedObject) {
  const uint64_t size = sharedObject.size();
  return formatted("{}{}{}", kMagic, std::string_view(reinterpret_cast<const char*>(&size), sizeof(size)),
                   sharedObject);
}

Module* Module::load(const void* image) {
  static std::mutex mutex;
  static auto* const modules = new std::map<std::string, Module>;
  const char* at = static_cast<const char*>(image);
  if (std::string_view(at, kMagic.size()) != kMagic) return nullptr;
  uint64_t size = 0;
  std::memcpy(&size, at + kMagic.size(), sizeof(size));
  const std::string bytes(at + kMagic.size() + sizeof(size), size);
  const std::scoped_lock lock(mutex);
  if (const auto known = modules->find(bytes); known != modules->end()) return &known->second;
  void* library = openFromMemory(bytes);
  return library == nullptr ? nullptr : &modules->try_emplace(bytes, library).first->second;
}

const Function* Module::function(const std::string& name) {
  auto* entry = reinterpret_cast<void (*)(const void*)>(dlsym(library_, name.c_str()));
  if (entry == nullptr) return nullptr;
  const std::scoped_lock lock(mutex_);
  return &functions_.try_emplace(name, Function{entry, name, name.substr(0, name.find('_'))}).first->second;
}

}  // namespace laneway::emulator
