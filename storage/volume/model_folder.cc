#include "storage/volume/model_folder.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"

namespace stepwell::storage {
namespace {

constexpr const char* kEntry = "entry";
constexpr const char* kUnlisted = "unlisted";
constexpr const char* kCheckpoints = "checkpoints";
constexpr const char* kLogs = "logs";
constexpr const char* kStatePrefix = "state/";

// A process that died may have left names that a power cut would still take back or bring back.
absl::Status SyncIfPresent(FileSystem& files, const FileSystem::Path& directory) {
  const absl::Status synced = files.SyncDirectory(directory);
  return absl::IsNotFound(synced) ? absl::OkStatus() : synced;
}

}  // namespace

ModelFolder::ModelFolder(Volume& volume, uint64_t model)
    : volume_(volume),
      files_(volume.files_),
      id_(model),
      path_(volume.directory_ / kModelsFolder / std::to_string(model)),
      records_(volume.stores_.Open(path_ / "records")) {}

absl::Status ModelFolder::Write(const FileSystem::Path& path,
                                const google::protobuf::MessageLite& message) {
  return volume_.Commit([&] {
    RETURN_IF_ERROR(files_.MakeDirectory(path.parent_path()));
    return WriteMessageFile(files_, path, message);
  });
}

absl::StatusOr<stored::CatalogEntry> ModelFolder::ReadEntry() const {
  stored::CatalogEntry entry;
  RETURN_IF_ERROR(ReadMessageFile(files_, path_ / kEntry, entry));
  return entry;
}

absl::Status ModelFolder::WriteEntry(const stored::CatalogEntry& entry) {
  RETURN_IF_ERROR(Write(path_ / kEntry, entry));
  files_.Remove(path_ / kUnlisted).IgnoreError();  // It means nothing beside an entry.
  return absl::OkStatus();
}

absl::Status ModelFolder::Unlist() {
  return volume_.Commit([&] {
    RETURN_IF_ERROR(files_.MakeDirectory(path_));
    ASSIGN_OR_RETURN(const std::vector<std::string> names, files_.List(path_));
    // A rename needs no room, so a full disk cannot refuse a delete.
    RETURN_IF_ERROR(std::ranges::count(names, kEntry) > 0
                        ? files_.Rename(path_ / kEntry, path_ / kUnlisted)
                        : files_.Open(path_ / kUnlisted, FileSystem::Mode::kCreate).status());
    return files_.SyncDirectory(path_);
  });
}

bool ModelFolder::IsUnlisted() const {
  const absl::StatusOr<std::vector<std::string>> names = files_.List(path_);
  if (names.ok() && std::ranges::count(*names, kUnlisted) > 0) return true;
  // An upload that outlives a delete makes the folder again. Every model has a state record.
  const absl::StatusOr<std::vector<uint64_t>> states = ListStates();
  return states.ok() && states->empty();
}

absl::Status ModelFolder::Settle() const {
  RETURN_IF_ERROR(SyncIfPresent(files_, path_));
  return SyncIfPresent(files_, path_ / kCheckpoints);
}

absl::StatusOr<std::vector<uint64_t>> ModelFolder::ListCheckpoints() const {
  return ListNumbers(files_, path_ / kCheckpoints);
}

absl::StatusOr<stored::CheckpointEntry> ModelFolder::ReadCheckpoint(uint64_t created) const {
  stored::CheckpointEntry checkpoint;
  RETURN_IF_ERROR(
      ReadMessageFile(files_, path_ / kCheckpoints / std::to_string(created), checkpoint));
  return checkpoint;
}

absl::Status ModelFolder::WriteCheckpoint(const stored::CheckpointEntry& checkpoint) {
  const int64_t created = checkpoint.checkpoint().created_unix_micros();
  return Write(path_ / kCheckpoints / std::to_string(created), checkpoint);
}

absl::Status ModelFolder::RemoveCheckpoint(uint64_t created) {
  return volume_.Commit([&] {
    RETURN_IF_ERROR(files_.Remove(path_ / kCheckpoints / std::to_string(created)));
    return files_.SyncDirectory(path_ / kCheckpoints);
  });
}

std::string ModelFolder::StateKey(uint64_t record) { return absl::StrCat(kStatePrefix, record); }

absl::StatusOr<std::vector<uint64_t>> ModelFolder::ListStates() const {
  ASSIGN_OR_RETURN(const std::vector<std::string> keys, records_->List(kStatePrefix));
  std::vector<uint64_t> numbers;
  for (const std::string& key : keys) {
    uint64_t number = 0;
    if (absl::SimpleAtoi(absl::StripPrefix(key, kStatePrefix), &number)) numbers.push_back(number);
  }
  std::ranges::sort(numbers);
  return numbers;
}

absl::StatusOr<std::unique_ptr<Log>> ModelFolder::CreateLog(uint64_t timeline, uint64_t after) {
  RETURN_IF_ERROR(volume_.health());
  return Log::Create(files_, path_ / kLogs / std::to_string(timeline), after);
}

absl::StatusOr<std::unique_ptr<Log>> ModelFolder::OpenLog(uint64_t timeline, uint64_t after) {
  return Log::Open(files_, path_ / kLogs / std::to_string(timeline), after);
}

absl::Status ModelFolder::RemoveLogsBefore(uint64_t timeline) {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> timelines, ListNumbers(files_, path_ / kLogs));
  for (const uint64_t each : timelines) {
    if (each < timeline) RETURN_IF_ERROR(files_.Remove(path_ / kLogs / std::to_string(each)));
  }
  return absl::OkStatus();
}

absl::Status ModelFolder::RemoveAll() {
  RETURN_IF_ERROR(volume_.health());  // An entry that is in doubt may yet need the rest.
  RETURN_IF_ERROR(SyncIfPresent(files_, path_));
  const absl::StatusOr<std::vector<std::string>> names = files_.List(path_);
  if (absl::IsNotFound(names.status())) return absl::OkStatus();
  RETURN_IF_ERROR(names.status());
  // The mark goes last, or what a crash left would look like a model that has lost its entry.
  for (const std::string& name : *names) {
    if (name != kUnlisted) RETURN_IF_ERROR(files_.Remove(path_ / name));
  }
  RETURN_IF_ERROR(files_.SyncDirectory(path_));
  return files_.Remove(path_);
}

}  // namespace stepwell::storage
