#include "runtime/kernel_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <chrono>
#include <optional>
#include <random>
#include <system_error>
#include <thread>

#include "runtime/format.h"
#include "runtime/log.h"

namespace laneway {
namespace {

using namespace std::chrono_literals;

constexpr size_t kDigestChars = 32;
constexpr off_t kLargestEntry = off_t{256} << 20;
// Longer than any compilation. After it, the holder of a lock is taken to be stuck.
constexpr auto kLockPatience = 60s;

// A file descriptor, which may have failed to open.
class File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(const File& folder, const std::string& name, int flags)
      : File(openat(folder.get(), name.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, S_IRUSR | S_IWUSR)) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  int get() const { return descriptor_; }

  // Its size, if it is of this type and nobody but this user can write it.
  std::optional<off_t> privateSize(mode_t type) const {
    struct stat status{};
    if (fstat(descriptor_, &status) != 0 || (status.st_mode & S_IFMT) != type) return std::nullopt;
    if (status.st_uid != geteuid() || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) return std::nullopt;
    return status.st_size;
  }

 private:
  int descriptor_;
};

std::string digest(const std::string& bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return formatted("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string entryName(const std::string& key) { return digest(key) + ".kernel"; }

// An entry is the digest of the key and the payload, then the payload.
std::optional<std::string> readEntry(const File& folder, const std::string& name, const std::string& key) {
  const File file(folder, name, O_RDONLY);
  const off_t size = file.privateSize(S_IFREG).value_or(0);
  if (size <= static_cast<off_t>(kDigestChars) || size > kLargestEntry) return std::nullopt;
  std::string entry(size, '\0');
  if (read(file.get(), entry.data(), entry.size()) != size) return std::nullopt;
  std::string payload = entry.substr(kDigestChars);
  if (!entry.starts_with(digest(key + payload))) return std::nullopt;
  return payload;
}

// Readers see the whole entry or none, since it gets its name last.
bool writeEntry(const File& folder, const std::string& name, const std::string& key, const std::string& payload) {
  const std::string draft = formatted("{}.{:08x}.draft", name, std::random_device()());
  const std::string entry = digest(key + payload) + payload;
  const File file(folder, draft, O_WRONLY | O_CREAT | O_EXCL);
  if (write(file.get(), entry.data(), entry.size()) == static_cast<ssize_t>(entry.size()) &&
      renameat(folder.get(), draft.c_str(), folder.get(), name.c_str()) == 0) {
    return true;
  }
  unlinkat(folder.get(), draft.c_str(), 0);
  return false;
}

// The lock only saves work, so any failure to get it is ignored. It ends when the file is closed or its holder dies.
void tryToLock(const File& lock) {
  const auto deadline = std::chrono::steady_clock::now() + kLockPatience;
  while (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(5ms);
  }
}

int openFolder(const std::filesystem::path& path) {
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  mkdir(path.c_str(), S_IRWXU);
  return open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

std::string unusable(const std::filesystem::path& path, std::string_view reason) {
  return formatted(
      "the kernel cache {} {}, so every start compiles. Set NCCL_EP_JIT_CACHE_DIR to a folder that you can write.",
      path.string(), reason);
}
constexpr std::string_view kReadOnly = "cannot be written";

std::optional<std::string> readingProblem(const std::filesystem::path& path, const File& opened) {
  if (opened.privateSize(S_IFDIR)) return std::nullopt;
  return unusable(path, opened.get() < 0 ? "cannot be opened" : "is not private to this user");
}

}  // namespace

std::filesystem::path cacheFolder(Settings& settings) {
  const std::string own = formatted("laneway-{}", geteuid());
  for (const auto& base : {settings.text("NCCL_EP_JIT_CACHE_DIR"), settings.text("XDG_CACHE_HOME"), {"~/.cache"}}) {
    if (!base) continue;
    // No shell has expanded the ~ of a quoted value, or of one in a container's settings.
    if (*base != "~" && !base->starts_with("~/")) return std::filesystem::path(*base) / own;
    if (const auto home = settings.text("HOME")) return std::filesystem::path(*home + base->substr(1)) / own;
  }
  return std::filesystem::path("/tmp") / own;
}

std::optional<std::string> cacheProblem(const std::filesystem::path& folder) {
  const File opened(openFolder(folder));
  if (auto problem = readingProblem(folder, opened)) return problem;
  const std::string probe = formatted("{}.probe", getpid());
  if (!writeEntry(opened, probe, "", "")) return unusable(folder, kReadOnly);
  unlinkat(opened.get(), probe.c_str(), 0);
  return std::nullopt;
}

bool isCached(const std::filesystem::path& folder, const std::string& key) {
  return readEntry(File(openFolder(folder)), entryName(key), key).has_value();
}

std::string cached(const std::filesystem::path& folder, const std::string& key,
                   const std::function<std::string()>& make) {
  const File opened(openFolder(folder));
  if (const auto problem = readingProblem(folder, opened)) {
    logWarningOnce(*problem);
    return make();
  }
  const std::string name = entryName(key);
  if (auto payload = readEntry(opened, name, key)) return std::move(*payload);
  const File lock(opened, name + ".lock", O_RDWR | O_CREAT);
  tryToLock(lock);
  if (auto payload = readEntry(opened, name, key)) return std::move(*payload);
  std::string payload = make();
  if (!writeEntry(opened, name, key, payload)) logWarningOnce(unusable(folder, kReadOnly));
  return payload;
}

}  // namespace laneway
