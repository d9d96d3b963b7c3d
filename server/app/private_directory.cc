#include "server/app/private_directory.h"

#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <system_error>

#include "base/text.h"

namespace stepwell::server {
namespace {

namespace fs = std::filesystem;

// As docs/storage.md lists them, with those that hold data of format 1 until it is migrated.
constexpr std::array kVolumeEntries = {"label", "models", "scratch", "db", "journal"};

// Returns whether no other user has access to `path` now.
bool CloseToOthers(const fs::path& path) {
  constexpr mode_t kOthers = S_IRWXG | S_IRWXO;
  struct stat found {};
  if (stat(path.c_str(), &found) != 0 || (found.st_mode & kOthers) == 0) return true;
  if (found.st_uid != geteuid() || (found.st_mode & S_ISVTX) != 0) return false;
  return chmod(path.c_str(), found.st_mode & ALLPERMS & ~kOthers) == 0;
}

// What is inside is closed too, so that a copy that keeps modes is as private.
void CloseContents(const fs::path& folder) {
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; entry != end;
       entry.increment(error)) {
    if (!entry->is_symlink(error)) CloseToOthers(entry->path());
  }
}

}  // namespace

void MakeDataPrivate(const fs::path& directory) {
  const bool closed = CloseToOthers(directory);
  for (const char* name : kVolumeEntries) {
    const fs::path path = directory / name;
    if (!CloseToOthers(path) && !closed) {
      spdlog::warn("other users may be able to read {}; give it to the server's user",
                   Quoted(path));
    }
    CloseContents(path);
  }
}

}  // namespace stepwell::server
