#include "storage/file_system.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <system_error>
#include <utility>

#include "absl/base/call_once.h"
#include "absl/container/inlined_vector.h"
#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::storage {
namespace {

// A smaller write gains nothing by bypassing the page cache.
constexpr size_t kDirectBytes = size_t{256} << 10;
// The first write to a block that fallocate has reserved changes metadata, which the next sync must
// then write too. So when a file grows by at most this much, as it does for small writes, its new
// blocks are filled with real zeros.
constexpr uint64_t kFilledBytes = uint64_t{1} << 20;

absl::Status FromErrno(int error, const char* action, const FileSystem::Path& path) {
  if (error == 0) return absl::OkStatus();
  const std::string message = absl::StrCat("cannot ", action, " ", path.string(), ": ",
                                           std::generic_category().message(error));
  if (error == ENOSPC || error == EDQUOT) return ResourceExhausted(message);
  return error == ENOENT ? NotFound(message) : Unavailable(message);
}

// Makes a system call until no signal interrupts it, and returns its error or 0.
int ErrnoOf(const auto& call) {
  while (call() < 0) {
    if (errno != EINTR) return errno;
  }
  return 0;
}

// Takes `bytes` off the front of `vectors`.
void Consume(std::span<iovec>& vectors, size_t bytes) {
  for (; !vectors.empty() && bytes >= vectors.front().iov_len; vectors = vectors.subspan(1)) {
    bytes -= vectors.front().iov_len;
  }
  if (bytes == 0) return;
  iovec& first = vectors.front();
  first = {static_cast<std::byte*>(first.iov_base) + bytes, first.iov_len - bytes};
}

class PosixFile final : public File {
 public:
  PosixFile(int fd, FileSystem::Path path, std::function<void()> on_no_direct_io = nullptr)
      : fd_(fd), path_(std::move(path)), on_no_direct_io_(std::move(on_no_direct_io)) {}
  PosixFile(const PosixFile&) = delete;
  PosixFile& operator=(const PosixFile&) = delete;
  ~PosixFile() override { close(fd_); }

  absl::StatusOr<uint64_t> Size() override {
    struct stat info {};
    if (fstat(fd_, &info) != 0) return FromErrno(errno, "measure", path_);
    return info.st_size;
  }

  absl::Status Read(uint64_t offset, std::span<std::byte> out) override {
    SetDirect(false);
    for (ssize_t got = 0; !out.empty(); offset += got, out = out.subspan(got)) {
      const auto call = [&] { return got = pread(fd_, out.data(), out.size(), offset); };
      RETURN_IF_ERROR(FromErrno(ErrnoOf(call), "read", path_));
      if (got == 0) return StateLost(path_.string(), " ends early");
    }
    return absl::OkStatus();
  }

  absl::Status Write(uint64_t offset, std::span<const std::byte> bytes) override {
    return WritePieces(offset, {&bytes, 1});
  }

  absl::Status WritePieces(uint64_t offset,
                           std::span<const std::span<const std::byte>> pieces) override {
    absl::InlinedVector<iovec, 4> vectors;
    uint64_t bytes = 0;
    uint64_t alignment = offset;
    for (const std::span<const std::byte> piece : pieces) {
      vectors.push_back({const_cast<std::byte*>(piece.data()), piece.size()});
      bytes += piece.size();
      alignment |= piece.size() | reinterpret_cast<uintptr_t>(piece.data());
    }
    const bool large = bytes >= kDirectBytes;
    for (std::span<iovec> rest(vectors); bytes > 0;) {
      SetDirect(large && allows_direct_ && (alignment | offset) % kBlockBytes == 0);
      const int count = std::min<int>(rest.size(), IOV_MAX);
      ssize_t put = 0;
      const int error = ErrnoOf([&] { return put = pwritev(fd_, rest.data(), count, offset); });
      if (error == EINVAL && direct_ && allows_direct_) {
        GiveUpDirect();
        continue;
      }
      RETURN_IF_ERROR(FromErrno(error, "write", path_));
      // Starts writing back now, so that the sync has less to wait for.
      if (large && !direct_) sync_file_range(fd_, offset, put, SYNC_FILE_RANGE_WRITE);
      offset += put;
      bytes -= put;
      Consume(rest, put);
    }
    return absl::OkStatus();
  }

  absl::Status Resize(uint64_t size) override {
    ASSIGN_OR_RETURN(const uint64_t old, Size());
    if (size <= old) return SetSize(size);
    const int error = ErrnoOf([&] { return fallocate(fd_, 0, old, size - old); });
    if (error == EOPNOTSUPP || error == ENOSYS) return SetSize(size);
    absl::Status status = FromErrno(error, "extend", path_);
    if (status.ok() && size - old <= kFilledBytes) {
      status = Write(old, std::vector<std::byte>(size - old));
    }
    if (!status.ok()) SetSize(old).IgnoreError();  // Frees any blocks that it did get.
    return status;
  }

  absl::Status Sync() override { return SyncWith(fdatasync); }

  absl::Status SyncWith(int (*sync)(int)) {
    const int error = ErrnoOf([&] { return sync(fd_); });
    if (error == 0) return absl::OkStatus();
    // Linux marks the pages that it failed to write as clean. Recovery must not read them.
    posix_fadvise(fd_, 0, 0, POSIX_FADV_DONTNEED);
    return Unavailable(FromErrno(error, "sync", path_).message());
  }

 private:
  absl::Status SetSize(uint64_t size) {
    return FromErrno(ErrnoOf([&] { return ftruncate(fd_, size); }), "resize", path_);
  }

  void SetDirect(bool direct) {
    if (direct == direct_) return;
    if (fcntl(fd_, F_SETFL, direct ? O_DIRECT : 0) != 0) GiveUpDirect();
    direct_ = direct && allows_direct_;
  }

  void GiveUpDirect() {
    allows_direct_ = false;
    on_no_direct_io_();
  }

  const int fd_;
  const FileSystem::Path path_;
  const std::function<void()> on_no_direct_io_;
  bool direct_ = false;
  bool allows_direct_ = true;
};

class PosixFileSystem final : public FileSystem {
 public:
  explicit PosixFileSystem(std::function<void()> on_no_direct_io)
      : on_no_direct_io_(std::move(on_no_direct_io)) {}

  absl::StatusOr<std::unique_ptr<File>> Open(const Path& path, Mode mode) override {
    const int flags = (mode == Mode::kRead ? O_RDONLY : O_RDWR) |
                      (mode == Mode::kCreate ? O_CREAT | O_TRUNC : 0) | O_CLOEXEC;
    int fd = -1;
    RETURN_IF_ERROR(
        FromErrno(ErrnoOf([&] { return fd = open(path.c_str(), flags, 0600); }), "open", path));
    return std::make_unique<PosixFile>(fd, path,
                                       [this] { absl::call_once(told_, on_no_direct_io_); });
  }

  absl::Status Rename(const Path& from, const Path& to) override {
    return FromErrno(ErrnoOf([&] { return rename(from.c_str(), to.c_str()); }), "rename", from);
  }

  absl::Status MakeDirectory(const Path& path) override {
    const Path parent = path.has_parent_path() ? path.parent_path() : ".";
    if (access(path.c_str(), F_OK) == 0) {
      // The process that made the directory may have died before it synced the parent. A parent
      // that we cannot write to needs no sync, since we cannot have made the directory.
      return access(parent.c_str(), R_OK | W_OK) == 0 ? SyncDirectory(parent) : absl::OkStatus();
    }
    if (errno == ENOENT && parent != path) RETURN_IF_ERROR(MakeDirectory(parent));
    const int error = ErrnoOf([&] { return mkdir(path.c_str(), 0700); });
    return error == 0 || error == EEXIST ? SyncDirectory(parent) : FromErrno(error, "create", path);
  }

  absl::StatusOr<std::vector<std::string>> List(const Path& directory) override {
    std::vector<std::string> names;
    std::error_code error;
    for (std::filesystem::directory_iterator it(directory, error), end; !error && it != end;
         it.increment(error)) {
      names.push_back(it->path().filename());
    }
    RETURN_IF_ERROR(FromErrno(error.value(), "list", directory));
    return names;
  }

  absl::Status Remove(const Path& path) override {
    std::error_code error;
    std::filesystem::remove_all(path, error);
    return FromErrno(error.value(), "remove", path);
  }

  absl::Status SyncDirectory(const Path& directory) override {
    const int fd = open(directory.empty() ? "." : directory.c_str(), O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) return FromErrno(errno, "open", directory);
    return PosixFile(fd, directory).SyncWith(fsync);
  }

  Space SpaceOf(const Path& directory) override {
    struct statvfs info {};
    if (statvfs(directory.c_str(), &info) != 0 || info.f_blocks == 0) return {};
    return {.capacity = info.f_blocks * info.f_frsize, .free = info.f_bavail * info.f_frsize};
  }

 private:
  const std::function<void()> on_no_direct_io_;
  absl::once_flag told_;
};

}  // namespace

absl::Status File::WritePieces(uint64_t offset,
                               std::span<const std::span<const std::byte>> pieces) {
  for (const std::span<const std::byte> piece : pieces) {
    RETURN_IF_ERROR(Write(std::exchange(offset, offset + piece.size()), piece));
  }
  return absl::OkStatus();
}

std::unique_ptr<FileSystem> NewPosixFileSystem(std::function<void()> on_no_direct_io) {
  return std::make_unique<PosixFileSystem>(std::move(on_no_direct_io));
}

absl::StatusOr<DirectoryLock> LockDirectory(const FileSystem::Path& directory) {
  const int fd = open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (fd < 0) return Unavailable(std::generic_category().message(errno));
  DirectoryLock lock(nullptr, [fd](const void* /*nothing*/) {
    flock(fd, LOCK_UN);  // Closing is not enough while a forked child shares the descriptor.
    close(fd);
  });
  // Any other failure means a file system that cannot lock directories, as NFS cannot.
  if (flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return Unavailable("locked by another process; stop it, or choose another directory");
  }
  return lock;
}

}  // namespace stepwell::storage
