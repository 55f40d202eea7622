// Finding the driver, NCCL and NVRTC at run time, so that the library loads on a machine that has none of them.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace laneway {

// A library that stays loaded for the life of the process.
class SharedLibrary {
 public:
  // Takes the copy that the process already has: one that exports `probe` globally, or one that is loaded as the first
  // of `files`. Otherwise it loads the first of `files` that opens. `advice` ends the message if none does.
  SharedLibrary(const char* probe, const std::vector<std::string>& files, const char* advice);

  // Loads that very file, even if the process has another with the same names.
  SharedLibrary(const std::filesystem::path& file, const char* advice);

  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(address(name));
  }

  // The first of `files` that opens, whatever the process has.
  std::optional<SharedLibrary> replacedBy(const std::vector<std::string>& files) const;

  // Where it was loaded from. Only for a library with a probe.
  std::filesystem::path file() const;

  // Loads a file from this library's folder, if it is there.
  void loadNeighbour(const std::string& name) const;

 private:
  void open(const std::vector<std::string>& files);
  void* address(const char* name) const;

  const char* probe_ = nullptr;
  const char* advice_;
  void* handle_ = nullptr;
};

}  // namespace laneway

// Declares a member of a function table, which has a SharedLibrary named `library`. The name is expanded first, because
// the vendors' headers map some names to versioned symbols.
#define LANEWAY_IMPORT(name) decltype(&::name) name = library.find<decltype(::name)>(LANEWAY_TEXT(name))
#define LANEWAY_TEXT(name) #name
