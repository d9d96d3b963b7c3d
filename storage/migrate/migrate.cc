// The order of a migration, in which a crash may come between any two steps:
//
//   1. Copy every model to models/, and verify it. An earlier attempt's copies are removed first.
//   2. Rename the old database, and put a file in its place. Release 0.1 can no longer change it.
//   3. Write the label, which commits.
//   4. Remove the old data or, if some was damaged, give the database the name that it is kept by.

#include "storage/migrate/migrate.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "storage/format_version.h"
#include "storage/migrate/copy_models.h"

namespace stepwell::storage {
namespace {

using Path = FileSystem::Path;

constexpr const char* kDatabase = "db";
constexpr const char* kRetiredDatabase = "db.migrating";
constexpr const char* kKeptDatabase = "db.format-1";
constexpr const char* kDamageReport = "format-1-damage.txt";

absl::StatusOr<bool> Has(FileSystem& files, const Path& directory, std::string_view name) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, files.List(directory));
  return std::ranges::find(names, name) != names.end();
}

absl::Status WriteText(FileSystem& files, const Path& path, const std::string& text) {
  ASSIGN_OR_RETURN(const auto file, files.Open(path, FileSystem::Mode::kCreate));
  RETURN_IF_ERROR(file->Write(0, std::as_bytes(std::span(text))));
  RETURN_IF_ERROR(file->Sync());
  return files.SyncDirectory(path.parent_path());
}

absl::Status ShutOutOldRelease(FileSystem& files, const Path& directory) {
  RETURN_IF_ERROR(files.SyncDirectory(directory));  // The database has left that name for good.
  return WriteText(files, directory / kDatabase,
                   "This file keeps Stepwell 0.1 from opening a directory in a later format.\n");
}

// Step 1. Returns the label to write, which is empty if the old volume never had one.
absl::StatusOr<stored::VolumeLabel> CopyAll(FileSystem& files, RecordStores& stores,
                                            const Path& database) {
  const Path directory = database.parent_path();
  ASSIGN_OR_RETURN(const std::unique_ptr<OldVolume> old, OldVolume::Open(files, database));
  if (old == nullptr) return stored::VolumeLabel();
  stored::VolumeLabel label = old->label();
  label.DiscardUnknownFields();
  label.set_format_version(kFormatVersion);

  spdlog::info("Migrating {} from format 1", directory.string());
  // Format 1 emptied the last two at every start.
  for (const char* name : {kModelsFolder, kDamageReport, "rows", "incoming"}) {
    RETURN_IF_ERROR(files.Remove(directory / name));
  }
  Volume volume(files, stores, directory, label);
  const absl::StatusOr<std::vector<std::string>> damage = CopyModels(*old, volume);
  if (!damage.ok()) {
    files.Remove(directory / kModelsFolder).IgnoreError();  // Release 0.1 may need the room.
    return damage.status();
  }
  for (const std::string& line : *damage) spdlog::error("Could not migrate {}", line);
  if (!damage->empty()) {
    RETURN_IF_ERROR(
        WriteText(files, directory / kDamageReport, absl::StrJoin(*damage, "\n") + "\n"));
  }
  return label;
}

// Step 4. The database goes last, since it is the sign that there is more to do.
absl::Status ClearAway(FileSystem& files, const Path& directory) {
  RETURN_IF_ERROR(files.SyncDirectory(directory));  // A crash may have cut step 3 short.
  ASSIGN_OR_RETURN(const bool damaged, Has(files, directory, kDamageReport));
  if (damaged) {
    RETURN_IF_ERROR(files.Rename(directory / kRetiredDatabase, directory / kKeptDatabase));
    spdlog::warn("The data of format 1 is kept in {}; see {}", directory.string(), kDamageReport);
  } else {
    for (const char* name : {"journal", "witness", "flush-witness"}) {
      RETURN_IF_ERROR(files.Remove(directory / name));
    }
    RETURN_IF_ERROR(files.SyncDirectory(directory));
    RETURN_IF_ERROR(files.Remove(directory / kRetiredDatabase));
  }
  return files.SyncDirectory(directory);
}

absl::Status Migrate(FileSystem& files, RecordStores& stores, const Path& directory) {
  RETURN_IF_ERROR(files.MakeDirectory(directory));
  ASSIGN_OR_RETURN(const bool labelled, Has(files, directory, kLabelFile));
  ASSIGN_OR_RETURN(bool retired, Has(files, directory, kRetiredDatabase));
  // Only a file opens for writing, and only a directory lists.
  absl::Status as_file = files.Open(directory / kDatabase, FileSystem::Mode::kWrite).status();
  const bool live = !as_file.ok() && !absl::IsNotFound(as_file);
  if (live && !files.List(directory / kDatabase).ok()) return as_file;
  if (live && (labelled || retired)) {
    return StateLost("its folder \"", kDatabase, "\" is of format 1, and was added after the ",
                     "migration; put a backup into an empty directory instead");
  }

  stored::VolumeLabel label;
  if (!labelled && (retired || !as_file.ok())) {
    // With no database at all, this checks that none was lost.
    ASSIGN_OR_RETURN(label,
                     CopyAll(files, stores, directory / (retired ? kRetiredDatabase : kDatabase)));
  }
  if (live) {
    retired = label.format_version() != 0;
    RETURN_IF_ERROR(files.Rename(directory / kDatabase,
                                 directory / (retired ? kRetiredDatabase : kKeptDatabase)));
  }
  if (!as_file.ok()) RETURN_IF_ERROR(ShutOutOldRelease(files, directory));
  if (!retired) return absl::OkStatus();
  if (!labelled) {
    if (label.format_version() == 0) return StateLost("\"", kRetiredDatabase, "\" is empty");
    RETURN_IF_ERROR(files.SyncDirectory(directory));
    RETURN_IF_ERROR(WriteMessageFile(files, directory / kLabelFile, label));
  }
  return ClearAway(files, directory);
}

}  // namespace

absl::Status MigrateIfNeeded(FileSystem& files, RecordStores& stores, const Path& directory) {
  return Annotate(Migrate(files, stores, directory), "cannot bring it to format ", kFormatVersion);
}

}  // namespace stepwell::storage
