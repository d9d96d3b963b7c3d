#include "storage/directory_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/errors.h"

namespace stepwell::storage {

absl::StatusOr<DirectoryLock> DirectoryLock::Acquire(const std::filesystem::path& directory) {
  DirectoryLock lock(open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (lock.descriptor_ < 0) return Unavailable(std::generic_category().message(errno));
  // Any other failure means a file system that cannot lock directories, as NFS cannot.
  if (flock(lock.descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return Unavailable("locked by another process; stop it, or choose another directory");
  }
  return lock;
}

DirectoryLock::~DirectoryLock() {
  if (descriptor_ < 0) return;
  // Closing is not enough while a forked child shares the descriptor.
  flock(descriptor_, LOCK_UN);
  close(descriptor_);
}

}  // namespace stepwell::storage
