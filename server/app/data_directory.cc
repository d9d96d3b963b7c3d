#include "server/app/data_directory.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <utility>

#include "absl/memory/memory.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/app/private_directory.h"
#include "storage/migrate/migrate.h"
#include "storage/rocksdb/rocks_stores.h"

namespace stepwell::server {

DataDirectory::DataDirectory(std::filesystem::path path)
    : path_(std::move(path)), files_(storage::NewPosixFileSystem([] {
        spdlog::info(
            "the data directory's file system refuses direct I/O, so large steps are slower");
      })) {}

absl::Status DataDirectory::About(const absl::Status& status) const {
  return Annotate(status, "data directory ", Quoted(path_));
}

absl::StatusOr<std::unique_ptr<DataDirectory>> DataDirectory::Take(
    const std::filesystem::path& path, uint64_t rocksdb_bytes, const RestoreOptions& restore) {
  auto directory = absl::WrapUnique(new DataDirectory(path));
  storage::FileSystem& files = *directory->files_;
  const auto prepare = [&] {
    RETURN_IF_ERROR(files.MakeDirectory(path));
    ASSIGN_OR_RETURN(directory->lock_, storage::LockDirectory(path));
    MakeDataPrivate(path);
    directory->stores_ = storage::NewRocksStores({.memory_bytes = rocksdb_bytes});
    RETURN_IF_ERROR(RestoreIfAsked(files, *directory->stores_, path, restore));
    return storage::MigrateIfNeeded(files, *directory->stores_, path);
  };
  RETURN_IF_ERROR(directory->About(prepare()));
  return directory;
}

absl::StatusOr<std::unique_ptr<storage::Volume>> DataDirectory::OpenVolume() {
  auto volume = storage::Volume::Open(*files_, *stores_, path_);
  RETURN_IF_ERROR(About(volume.ok() ? files_->MakeDirectory(scratch()) : volume.status()));
  return volume;
}

int64_t DataDirectory::Born() const {
  // Not the directory itself, which may be a mount point that outlasts its contents.
  struct statx info {};
  if (statx(AT_FDCWD, (path_ / storage::kModelsFolder).c_str(), 0, STATX_BTIME, &info) != 0 ||
      (info.stx_mask & STATX_BTIME) == 0) {
    return 0;
  }
  return absl::ToUnixNanos(absl::FromUnixSeconds(info.stx_btime.tv_sec) +
                           absl::Nanoseconds(info.stx_btime.tv_nsec));
}

}  // namespace stepwell::server
