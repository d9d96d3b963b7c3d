#include "storage/volume/model_folder.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"

namespace stepwell::storage {
namespace {

constexpr const char* kEntry = "entry";
constexpr const char* kCheckpoints = "checkpoints";
constexpr const char* kLogs = "logs";
constexpr const char* kStatePrefix = "state/";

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

absl::Status ModelFolder::Remove(const FileSystem::Path& path) {
  return volume_.Commit([&] {
    RETURN_IF_ERROR(files_.Remove(path));
    return files_.SyncDirectory(path.parent_path());
  });
}

absl::StatusOr<stored::CatalogEntry> ModelFolder::ReadEntry() const {
  stored::CatalogEntry entry;
  RETURN_IF_ERROR(ReadMessageFile(files_, path_ / kEntry, entry));
  return entry;
}

absl::Status ModelFolder::WriteEntry(const stored::CatalogEntry& entry) {
  return Write(path_ / kEntry, entry);
}

absl::Status ModelFolder::RemoveEntry() { return Remove(path_ / kEntry); }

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
  return Remove(path_ / kCheckpoints / std::to_string(created));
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
  return files_.Remove(path_);
}

}  // namespace stepwell::storage
