#include "server/partition/scratch_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>
#include <system_error>

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/net/descriptor_budget.h"
#include "server/partition/limits.h"
#include "server/tables/shortages.h"

namespace stepwell::server {
namespace {

absl::Status ScratchError(int error) {
  if (error == ENOSPC || error == EDQUOT || error == EFBIG) {
    return ShortOfMemory("the values fit neither in the server's memory nor on its disk; ",
                         kRaiseMemoryLimit, " or free some disk space");
  }
  return Unavailable("the server cannot use a scratch file: ",
                     std::generic_category().message(error));
}

// Repeats pread or pwrite until all of `bytes` has moved.
template <typename Byte, typename Transfer>
absl::Status TransferAll(Transfer transfer, int descriptor, uint64_t offset,
                         std::span<Byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t moved =
        transfer(descriptor, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return ScratchError(moved == 0 ? EIO : errno);
    offset += moved;
    bytes = bytes.subspan(moved);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<ScratchFile>> ScratchFile::Create(
    const std::filesystem::path& directory) {
  std::string path = directory / "push-XXXXXX";
  const int descriptor = mkostemp(path.data(), O_CLOEXEC);
  if (descriptor < 0) return ScratchError(errno);
  unlink(path.c_str());
  auto file = std::make_unique<ScratchFile>(descriptor);
  if (!MayKeepDescriptor(descriptor, DescriptorUse::kSpill)) return ScratchError(EMFILE);
  return file;
}

ScratchFile::~ScratchFile() { close(descriptor_); }

absl::Status ScratchFile::CheckRoom(size_t size) const {
  // A disk that is filled to the last byte fails everyone's commits, and deletes with them.
  struct statvfs disk = {};
  if (fstatvfs(descriptor_, &disk) != 0) return ScratchError(errno);
  if (disk.f_bavail * disk.f_frsize < size + kDiskMargin) return ScratchError(ENOSPC);
  return absl::OkStatus();
}

absl::StatusOr<std::byte*> ScratchFile::Map(size_t size) const {
  RETURN_IF_ERROR(CheckRoom(size));
  // Without reserved blocks, a full disk would end the process with SIGBUS at a store to memory.
  int error = EINTR;
  while (error == EINTR) error = posix_fallocate(descriptor_, 0, static_cast<off_t>(size));
  if (error != 0) return ScratchError(error);
  void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  if (start == MAP_FAILED) return ScratchError(errno);
  return static_cast<std::byte*>(start);
}

absl::Status ScratchFile::Write(uint64_t offset, std::span<const std::byte> bytes) const {
  RETURN_IF_ERROR(CheckRoom(bytes.size()));
  return TransferAll(pwrite, descriptor_, offset, bytes);
}

absl::Status ScratchFile::Read(uint64_t offset, std::span<std::byte> out) const {
  return TransferAll(pread, descriptor_, offset, out);
}

}  // namespace stepwell::server
