#include "storage/rocksdb/disk.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "absl/strings/match.h"
#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::storage {

absl::Status FromRocks(const rocksdb::Status& status) {
  if (status.ok()) return absl::OkStatus();
  std::string message = status.ToString();
  std::ranges::replace(message, '\n', ' ');
  // RocksDB has no code for an exceeded quota, or for a disk that is full while it opens a
  // database. Only the system's text in the message shows those.
  const auto says = [&](int error) {
    return absl::StrContains(message, std::generic_category().message(error));
  };
  if (status.IsNoSpace() || says(ENOSPC) || says(EDQUOT)) {
    return ResourceExhausted("the disk is full: ", message);
  }
  const bool lost = status.IsCorruption() || status.IsPathNotFound() || status.IsNotSupported();
  return lost ? StateLost(message) : Unavailable(message);
}

void RocksDisk::RemoveAll::operator()(const Path* path) const {
  std::error_code ignored;  // The next process tries again.
  std::filesystem::remove_all(*path, ignored);
  delete path;
}

absl::Status RocksDisk::MakeDurably(const Path& directory) {
  if (env.FileExists(directory).ok() || !directory.has_relative_path()) return absl::OkStatus();
  const Path parent = directory.has_parent_path() ? directory.parent_path() : ".";
  RETURN_IF_ERROR(MakeDurably(parent));
  RETURN_IF_ERROR(FromRocks(env.CreateDirIfMissing(directory)));
  absl::Status synced = SyncDirectory(parent);
  if (!synced.ok()) env.DeleteDir(directory).PermitUncheckedError();
  return synced;
}

RocksDisk::Scratch RocksDisk::NameScratch(const Path& parent) {
  return Scratch(new Path(parent / absl::StrCat("_", run_, "_", ++scratches_)));
}

absl::StatusOr<RocksDisk::Scratch> RocksDisk::NewScratch(const Path& parent) {
  absl::ReleasableMutexLock lock(&making_);
  RETURN_IF_ERROR(MakeDurably(parent));
  lock.Release();
  Scratch scratch = NameScratch(parent);
  RETURN_IF_ERROR(FromRocks(env.CreateDir(*scratch)));
  return scratch;
}

absl::StatusOr<RocksDisk::Scratch> RocksDisk::Discard(const Path& directory) {
  Scratch scratch = NameScratch(directory.parent_path());
  RETURN_IF_ERROR(FromRocks(env.RenameFile(directory, *scratch)));
  return scratch;
}

void RocksDisk::Sweep(const Path& parent) const {
  for (const std::string& name : List(parent).value_or(std::vector<std::string>())) {
    if (!name.starts_with('_') || name.starts_with(absl::StrCat("_", run_, "_"))) continue;
    const Scratch left_over(new Path(parent / name));
  }
}

absl::StatusOr<std::vector<std::string>> RocksDisk::List(const Path& directory) const {
  std::vector<std::string> names;
  const rocksdb::Status status = env.GetChildren(directory, &names);
  // RocksDB also says NotFound of a directory that it may not read.
  std::error_code error;
  if (status.IsNotFound() && !std::filesystem::exists(directory, error) && !error) return names;
  RETURN_IF_ERROR(FromRocks(status));
  return names;
}

absl::Status RocksDisk::Read(const Path& file, uint64_t offset, std::span<std::byte> out) const {
  std::unique_ptr<rocksdb::RandomAccessFile> opened;
  RETURN_IF_ERROR(FromRocks(env.NewRandomAccessFile(file, &opened, {})));
  rocksdb::Slice got;
  char* const room = reinterpret_cast<char*>(out.data());
  RETURN_IF_ERROR(FromRocks(opened->Read(offset, out.size(), &got, room)));
  if (got.size() != out.size()) return StateLost(file.string(), " ends early");
  if (got.data() != room) std::copy_n(got.data(), got.size(), room);
  return absl::OkStatus();
}

absl::Status RocksDisk::SyncDirectory(const Path& directory) const {
  std::unique_ptr<rocksdb::Directory> handle;
  RETURN_IF_ERROR(FromRocks(env.NewDirectory(directory, &handle)));
  return FromRocks(handle->Fsync());
}

absl::Status RocksDisk::Link(const Path& from, const Path& to) const {
  if (env.LinkFile(from, to).ok()) return absl::OkStatus();
  std::unique_ptr<rocksdb::SequentialFile> source;
  std::unique_ptr<rocksdb::WritableFile> copy;
  RETURN_IF_ERROR(FromRocks(env.NewSequentialFile(from, &source, {})));
  RETURN_IF_ERROR(FromRocks(env.NewWritableFile(to, &copy, {})));
  std::vector<char> buffer(size_t{256} << 10);
  rocksdb::Slice piece;
  do {
    RETURN_IF_ERROR(FromRocks(source->Read(buffer.size(), &piece, buffer.data())));
    RETURN_IF_ERROR(FromRocks(copy->Append(piece)));
  } while (!piece.empty());
  RETURN_IF_ERROR(FromRocks(copy->Sync()));
  return FromRocks(copy->Close());
}

}  // namespace stepwell::storage
