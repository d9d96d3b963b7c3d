#include "storage/rocksdb/folder.h"

#include <memory>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/status_macros.h"
#include "storage/rocksdb/rocks_status.h"

namespace stepwell::storage {

absl::Status SyncDirectory(rocksdb::Env& env, const std::filesystem::path& directory) {
  std::unique_ptr<rocksdb::Directory> handle;
  RETURN_IF_ERROR(FromRocks(env.NewDirectory(directory, &handle)));
  return FromRocks(handle->Fsync());
}

absl::Status Folder::Sweep(const std::set<uint64_t>& keep) const {
  RETURN_IF_ERROR(FromRocks(env_.CreateDirIfMissing(path_)));
  RETURN_IF_ERROR(SyncDirectory(env_, path_.parent_path()));
  std::vector<std::string> names;
  RETURN_IF_ERROR(FromRocks(env_.GetChildren(path_, &names)));
  for (const std::string& name : names) {
    uint64_t number = 0;
    if (absl::SimpleAtoi(name, &number) && !keep.contains(number)) Discard(number);
  }
  return absl::OkStatus();
}

void Folder::Discard(uint64_t number) const { WarnIfNotFreed(env_.DeleteFile(File(number))); }

}  // namespace stepwell::storage
