#include "runtime/kernel_cache.h"

#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "emulator/scratch_folder.h"
#include "tests/catch.h"
#include "tests/configs.h"

namespace laneway {
namespace {

namespace fs = std::filesystem;

class Cache {
 public:
  // Whether the cache supplied the payload. Either way it must be the right one.
  bool hits(const std::string& key = "key") const {
    bool made = false;
    const std::string payload = "the cubin of " + key;
    CHECK(cached(folder, key, [&] {
            made = true;
            return std::string(payload);
          }) == payload);
    return !made;
  }

  std::vector<fs::path> files(const char* extension = ".kernel") const {
    std::vector<fs::path> found;
    std::copy_if(fs::directory_iterator(folder), {}, std::back_inserter(found),
                 [&](const fs::path& path) { return path.extension() == extension; });
    return found;
  }

  ScratchFolder scratch;
  fs::path folder = scratch.path() / "with blanks" / "cache";
};

}  // namespace

TEST_CASE("the cache keeps each key apart") {
  const Cache cache;
  CHECK_FALSE(cache.hits("one"));
  CHECK_FALSE(cache.hits("two"));
  CHECK(cache.hits("one"));
  CHECK(cache.hits("two"));
}

TEST_CASE("a damaged or foreign cache file is replaced") {
  const Cache cache;
  cache.hits();
  const fs::path entry = cache.files().at(0);
  SECTION("cut short") { fs::resize_file(entry, fs::file_size(entry) - 1); }
  SECTION("emptied") { fs::resize_file(entry, 0); }
  SECTION("altered") { std::fstream(entry).seekp(-3, std::ios::end) << 'X'; }
  SECTION("writable by others") { fs::permissions(entry, fs::perms::others_write, fs::perm_options::add); }
  SECTION("a link") {
    fs::rename(entry, cache.scratch.path() / "elsewhere");
    fs::create_symlink(cache.scratch.path() / "elsewhere", entry);
  }
  SECTION("that of another key") {
    fs::remove(entry);
    cache.hits("other");
    fs::rename(cache.files().at(0), entry);
  }
  CHECK_FALSE(cache.hits());
  CHECK(cache.hits());
}

TEST_CASE("a cache folder that cannot be trusted or opened only costs time") {
  const Cache cache;
  cache.hits();
  SECTION("writable by others") { fs::permissions(cache.folder, fs::perms::group_write, fs::perm_options::add); }
  SECTION("a file") {
    fs::remove_all(cache.folder);
    std::ofstream(cache.folder) << "not a folder";
  }
  CHECK_FALSE(cache.hits());
}

TEST_CASE("another user's cache is not used") {
  if (geteuid() != 0) return skip("only root can give a file away");
  const Cache cache;
  cache.hits();
  SECTION("the folder") { REQUIRE(chown(cache.folder.c_str(), 1, 1) == 0); }
  SECTION("the file") { REQUIRE(chown(cache.files().at(0).c_str(), 1, 1) == 0); }
  CHECK_FALSE(cache.hits());
}

TEST_CASE("a read-only cache is still read") {
  const Cache cache;
  cache.hits();
  fs::permissions(cache.folder, fs::perms::owner_write, fs::perm_options::remove);
  CHECK(cache.hits());
  CHECK_FALSE(cache.hits("other"));
  fs::permissions(cache.folder, fs::perms::owner_all);
}

TEST_CASE("a full disk leaves no part of a file in the cache") {
  const Cache cache;
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit tiny{.rlim_cur = 10, .rlim_max = before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tiny);
  const std::string payload = cached(cache.folder, "key", [] { return "payload"; });
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  std::clearerr(stderr);
  CHECK(payload == "payload");
  CHECK(cache.files().empty());
  CHECK(cache.files(".draft").empty());
}

TEST_CASE("the cache's folder follows the variables") {
  const auto parentWith = [](std::map<std::string, std::string> variables) {
    Settings settings = settingsWith(std::move(variables));
    return cacheFolder(settings).parent_path();
  };
  CHECK(parentWith({{"NCCL_EP_JIT_CACHE_DIR", "/a"}, {"XDG_CACHE_HOME", "/b"}, {"HOME", "/c"}}) == "/a");
  CHECK(parentWith({{"NCCL_EP_JIT_CACHE_DIR", ""}, {"XDG_CACHE_HOME", "/b"}, {"HOME", "/c"}}) == "/b");
  CHECK(parentWith({{"HOME", "/c"}}) == "/c/.cache");
  CHECK(parentWith({{"NCCL_EP_JIT_CACHE_DIR", "~/kernels"}, {"HOME", "/c"}}) == "/c/kernels");
  CHECK(parentWith({{"XDG_CACHE_HOME", "~"}, {"HOME", "/c"}}) == "/c");
  CHECK(parentWith({{"NCCL_EP_JIT_CACHE_DIR", "~/kernels"}}) == "/tmp");
}

}  // namespace laneway
