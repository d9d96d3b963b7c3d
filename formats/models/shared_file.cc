#include "formats/models/shared_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <string>
#include <system_error>
#include <vector>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace stepwell::storage {
namespace {

std::filesystem::path InterimName(const std::filesystem::path& folder) {
  std::random_device random;
  return folder / absl::StrCat(kInterimPrefix, absl::Hex(random()), absl::Hex(random()));
}

}  // namespace

absl::Status FileError(int error) {
  const std::string reason = std::generic_category().message(error);
  if (error == ENOENT || error == ENOTDIR) return NotFound(reason);
  if (error == ENOSPC || error == EDQUOT || error == EFBIG) return ResourceExhausted(reason);
  return Unavailable(reason);
}

absl::StatusOr<std::shared_ptr<SharedFile>> SharedFile::Open(const std::filesystem::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return FileError(errno);
  struct stat facts = {};
  const bool regular = fstat(descriptor, &facts) == 0 && S_ISREG(facts.st_mode);
  auto file = std::make_shared<SharedFile>(descriptor, facts.st_size);
  if (regular) return file;
  return InvalidArgument("it is ", S_ISDIR(facts.st_mode) ? "a folder" : "not a regular file");
}

absl::StatusOr<std::shared_ptr<SharedFile>> SharedFile::Unnamed(
    const std::filesystem::path& folder) {
  return folder.empty() ? Temporary() : Create(folder, 0666);
}

absl::StatusOr<std::shared_ptr<SharedFile>> SharedFile::Create(const std::filesystem::path& folder,
                                                               mode_t mode) {
  int descriptor = open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
  if (descriptor >= 0) return std::make_shared<SharedFile>(descriptor, 0);
  const std::filesystem::path name = InterimName(folder);
  descriptor = open(name.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode);
  if (descriptor < 0) return FileError(errno);
  auto file = std::make_shared<SharedFile>(descriptor, 0);
  file->interim_name_ = name;
  return file;
}

absl::StatusOr<std::shared_ptr<SharedFile>> SharedFile::Temporary() {
  std::error_code no_folder;
  const std::filesystem::path folder = std::filesystem::temp_directory_path(no_folder);
  if (!folder.empty()) {
    // Other users can list this folder, and without O_TMPFILE the file has a name in it.
    if (auto on_disk = Create(folder, 0600); on_disk.ok()) return on_disk;
  }
  const int descriptor = memfd_create("stepwell", MFD_CLOEXEC);
  if (descriptor < 0) return FileError(errno);
  auto file = std::make_shared<SharedFile>(descriptor, 0);
  file->in_memory_ = true;
  return file;
}

absl::StatusOr<std::shared_ptr<SharedFile>> SharedFile::Drain(int descriptor) {
  ASSIGN_OR_RETURN(std::shared_ptr<SharedFile> file, Temporary());
  std::vector<std::byte> block(size_t{1} << 20);
  while (true) {
    const ssize_t got = read(descriptor, block.data(), block.size());
    if (got == 0) return file;
    if (got < 0 && errno != EINTR) return FileError(errno);
    if (got > 0) RETURN_IF_ERROR(Annotate(file->Append(std::span(block).first(got)), "$TMPDIR"));
  }
}

absl::Status SharedFile::CheckRoom(uint64_t size) const {
  constexpr uint64_t kLargestInMemory = uint64_t{1} << 30;
  if (!in_memory_ || size <= kLargestInMemory) return absl::OkStatus();
  return ResourceExhausted("it needs over ", FormatBytes(kLargestInMemory), " of scratch space; ",
                           "set TMPDIR to a folder that can be written to");
}

SharedFile::~SharedFile() {
  if (!interim_name_.empty()) unlink(interim_name_.c_str());
  close(descriptor_);
}

absl::Status SharedFile::Read(uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t got = pread(descriptor_, out.data(), out.size(), static_cast<off_t>(offset));
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return got == 0 ? StateLost("the file is cut short") : FileError(errno);
    offset += got;
    out = out.subspan(got);
  }
  return absl::OkStatus();
}

absl::Status SharedFile::Write(uint64_t offset, std::span<const std::byte> bytes) {
  RETURN_IF_ERROR(CheckRoom(offset + bytes.size()));
  while (!bytes.empty()) {
    const ssize_t put = pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (put < 0 && errno == EINTR) continue;
    if (put <= 0) return FileError(put == 0 ? EIO : errno);
    offset += put;
    size_ = std::max(size_, offset);
    bytes = bytes.subspan(put);
  }
  return absl::OkStatus();
}

absl::Status SharedFile::Grow(uint64_t size) {
  RETURN_IF_ERROR(CheckRoom(size));
  if (ftruncate(descriptor_, static_cast<off_t>(size)) != 0) return FileError(errno);
  size_ = size;
  return absl::OkStatus();
}

absl::Status SharedFile::Publish(const std::filesystem::path& path) {
  // What was private stays so. Not every file system has modes.
  if (struct stat old = {}; stat(path.c_str(), &old) == 0) fchmod(descriptor_, old.st_mode & 0777);
  if (fsync(descriptor_) != 0) return FileError(errno);
  if (interim_name_.empty()) {  // A link cannot replace a name, and a rename can.
    const std::filesystem::path name = InterimName(path.parent_path());
    const std::string self = absl::StrCat("/proc/self/fd/", descriptor_);
    if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      return FileError(errno);
    }
    interim_name_ = name;
  }
  if (rename(interim_name_.c_str(), path.c_str()) != 0) return FileError(errno);
  interim_name_.clear();
  return SyncFolder(path.parent_path());
}

absl::Status SyncFolder(const std::filesystem::path& path) {
  const int folder = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return FileError(errno);
  const SharedFile closer(folder, 0);
  return fsync(folder) == 0 || errno == EINVAL ? absl::OkStatus() : FileError(errno);
}

}  // namespace stepwell::storage
