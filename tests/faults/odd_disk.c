// Preloaded into a server, this makes its disk behave as some that a test cannot mount.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/statvfs.h>
#include <unistd.h>

// As on virtiofs, the best size for a write is 256 times the unit that blocks are counted in.
int statvfs(const char* path, struct statvfs* info) {
  const int result = ((typeof(&statvfs))dlsym(RTLD_NEXT, "statvfs"))(path, info);
  if (result == 0) info->f_bsize = 256 * info->f_frsize;
  return result;
}

// No file may reserve more room while the file $QUOTA_USED_UP exists.
int fallocate(int fd, int mode, off_t offset, off_t size) {
  if (access(getenv("QUOTA_USED_UP"), F_OK) == 0) {
    errno = EDQUOT;
    return -1;
  }
  return ((typeof(&fallocate))dlsym(RTLD_NEXT, "fallocate"))(fd, mode, offset, size);
}
