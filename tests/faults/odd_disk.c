// Preloaded into a server, this makes its disk behave as some that a test cannot mount.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>

// Whether the folder $ODD_DISK has a file of that name.
static int IsOn(const char* fault) {
  const int folder = open(getenv("ODD_DISK"), O_DIRECTORY);
  const int found = faccessat(folder, fault, F_OK, 0) == 0;
  close(folder);
  return found;
}

static int Fail(int error) {
  errno = error;
  return -1;
}

// As on virtiofs, the best size for a write is 256 times the unit that blocks are counted in.
int statvfs(const char* path, struct statvfs* info) {
  const int result = ((typeof(&statvfs))dlsym(RTLD_NEXT, "statvfs"))(path, info);
  if (result == 0) info->f_bsize = 256 * info->f_frsize;
  return result;
}

int fallocate(int fd, int mode, off_t offset, off_t size) {
  if (IsOn("quota-used-up")) return Fail(EDQUOT);
  return ((typeof(&fallocate))dlsym(RTLD_NEXT, "fallocate"))(fd, mode, offset, size);
}

// With "reserved-room-gone" it is like a file system that copies on write, and is full.
ssize_t pwritev(int fd, const struct iovec* pieces, int count, off_t offset) {
  while (IsOn("writes-stall")) usleep(1000);
  if (IsOn("reserved-room-gone")) return Fail(ENOSPC);
  if (IsOn("no-direct-io") && (fcntl(fd, F_GETFL) & O_DIRECT) != 0) return Fail(EINVAL);
  return ((typeof(&pwritev))dlsym(RTLD_NEXT, "pwritev"))(fd, pieces, count, offset);
}

int fdatasync(int fd) {
  while (IsOn("syncs-stall")) usleep(1000);
  if (IsOn("syncs-fail")) return Fail(EIO);
  return ((typeof(&fdatasync))dlsym(RTLD_NEXT, "fdatasync"))(fd);
}
