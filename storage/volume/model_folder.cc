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

// A process that died may have created or removed files without syncing their directory, and a
// power cut could still undo that.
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
  return Replicate();
}

absl::Status ModelFolder::Unlist() {
  RETURN_IF_ERROR(volume_.Commit([&] {
    RETURN_IF_ERROR(files_.MakeDirectory(path_));
    ASSIGN_OR_RETURN(const std::vector<std::string> names, files_.List(path_));
    // A rename needs no room, so a full disk cannot refuse a delete.
    RETURN_IF_ERROR(std::ranges::count(names, kEntry) > 0
                        ? files_.Rename(path_ / kEntry, path_ / kUnlisted)
                        : files_.Open(path_ / kUnlisted, FileSystem::Mode::kCreate).status());
    return files_.SyncDirectory(path_);
  }));
  return Replicate();
}

absl::StatusOr<bool> ModelFolder::HasUnlistedMark() const {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, files_.List(path_));
  return std::ranges::count(names, kUnlisted) > 0;
}

bool ModelFolder::IsUnlisted() const {
  if (HasUnlistedMark().value_or(false)) return true;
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
  RETURN_IF_ERROR(Write(path_ / kCheckpoints / std::to_string(created), checkpoint));
  return Replicate();
}

absl::Status ModelFolder::RemoveCheckpoint(uint64_t created) {
  RETURN_IF_ERROR(volume_.Commit([&] {
    RETURN_IF_ERROR(files_.Remove(path_ / kCheckpoints / std::to_string(created)));
    return files_.SyncDirectory(path_ / kCheckpoints);
  }));
  return Replicate();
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

FileSystem::Path ModelFolder::LogPath(uint64_t timeline) const {
  return path_ / kLogs / std::to_string(timeline);
}

absl::StatusOr<std::unique_ptr<Log>> ModelFolder::CreateLog(uint64_t timeline, uint64_t after) {
  RETURN_IF_ERROR(volume_.health());
  const absl::MutexLock lock(&logs_mu_);
  shared_logs_.erase(timeline);
  return Log::Create(files_, LogPath(timeline), after);
}

absl::StatusOr<std::unique_ptr<Log>> ModelFolder::OpenLog(uint64_t timeline, uint64_t after) {
  const absl::MutexLock lock(&logs_mu_);
  shared_logs_.erase(timeline);
  return Log::Open(files_, LogPath(timeline), after);
}

absl::StatusOr<std::unique_ptr<Log>> ModelFolder::OpenWholeLog(uint64_t timeline) {
  const absl::MutexLock lock(&logs_mu_);
  shared_logs_.erase(timeline);
  return Log::OpenWhole(files_, LogPath(timeline), /*read_only=*/false);
}

absl::StatusOr<std::vector<uint64_t>> ModelFolder::ListLogs() const {
  const absl::MutexLock lock(&logs_mu_);
  return ListNumbers(files_, path_ / kLogs);
}

absl::Status ModelFolder::RemoveLog(uint64_t timeline) {
  const absl::MutexLock lock(&logs_mu_);
  shared_logs_.erase(timeline);
  return files_.Remove(LogPath(timeline));
}

absl::Status ModelFolder::RemoveLogsBefore(uint64_t timeline) {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> timelines, ListLogs());
  for (const uint64_t each : timelines) {
    if (each < timeline) RETURN_IF_ERROR(RemoveLog(each));
  }
  return absl::OkStatus();
}

void ModelFolder::ShareLog(uint64_t timeline, const std::shared_ptr<Log>& log) {
  const absl::MutexLock lock(&logs_mu_);
  shared_logs_[timeline] = log;
}

bool ModelFolder::SharesALog() const {
  const absl::MutexLock lock(&logs_mu_);
  return !shared_logs_.empty();
}

absl::StatusOr<std::shared_ptr<Log>> ModelFolder::ReadLog(uint64_t timeline) {
  const absl::MutexLock lock(&logs_mu_);
  if (const auto shared = shared_logs_.find(timeline); shared != shared_logs_.end()) {
    if (std::shared_ptr<Log> log = shared->second.lock()) return log;
  }
  return Log::OpenWhole(files_, LogPath(timeline), /*read_only=*/true);
}

absl::Status ModelFolder::Replicate(peer::Tidying tidying) {
  return volume_.Replicate([&](Mirror& mirror) { return mirror.CopyFolder(*this, tidying); });
}

absl::Status ModelFolder::ReplicateRecord(const std::string& key) {
  return volume_.Replicate([&](Mirror& mirror) { return mirror.CopyRecord(*this, key); });
}

absl::Status ModelFolder::ReplicateLog(uint64_t timeline, const std::shared_ptr<Log>& log) {
  return volume_.Replicate([&](Mirror& mirror) { return mirror.CopyLog(*this, timeline, log); });
}

absl::Status ModelFolder::RemoveAll() {
  RETURN_IF_ERROR(volume_.health());  // An entry that is in doubt may yet need the rest.
  RETURN_IF_ERROR(SyncIfPresent(files_, path_));
  const absl::StatusOr<std::vector<std::string>> names = files_.List(path_);
  if (absl::IsNotFound(names.status())) return absl::OkStatus();
  RETURN_IF_ERROR(names.status());
  // The mark comes first and goes last, or what a crash left would look like a damaged model. A
  // follower's folder has none yet, and a full disk must not keep it from being removed.
  if (std::ranges::count(*names, kUnlisted) == 0) {
    const absl::Status marked = files_.Open(path_ / kUnlisted, FileSystem::Mode::kCreate).status();
    if (!absl::IsResourceExhausted(marked)) RETURN_IF_ERROR(marked);
    RETURN_IF_ERROR(files_.SyncDirectory(path_));
  }
  for (const std::string& name : *names) {
    if (name != kUnlisted) RETURN_IF_ERROR(files_.Remove(path_ / name));
  }
  RETURN_IF_ERROR(files_.SyncDirectory(path_));
  RETURN_IF_ERROR(files_.Remove(path_));
  return Replicate();
}

}  // namespace stepwell::storage
