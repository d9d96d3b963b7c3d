#include "server/backup/backup_draft.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace stepwell::server {

BackupDraft::BackupDraft(Archive& archive, const BackupName& name, stored::BackupManifest previous,
                         const ObjectStore::Listing& objects)
    : archive_(archive), name_(name), previous_(std::move(previous)) {
  manifest_.set_format_version(kBackupFormatVersion);
  manifest_.set_name(name.ToString());
  for (const stored::BackupManifest::Model& model : previous_.models()) {
    for (const Archive::File* file : FilesOf(model)) {
      if (CheckListed(*file, objects).ok()) stored_[file->file().id()] = *file;
    }
  }
}

absl::Status BackupDraft::Add(uint64_t id, HeldModel& model) {
  stored::BackupManifest::Model added;
  added.set_id(id);
  *added.mutable_entry() = model.entry;
  added.mutable_entry()->clear_unlogged();  // This flag changes even when the model does not.
  added.set_step(model.step);
  for (size_t left = model.records.size(); left > 0; --left) added.add_shards();

  // The lead's files go last, because only the lead holds its files without a time limit.
  for (size_t shard = model.records.size(); shard-- > 0;) {
    for (std::unique_ptr<storage::HeldRecord>& held : std::exchange(model.records[shard], {})) {
      const absl::Status sound = VerifyNewFiles(*held);
      if (absl::IsDataLoss(sound)) continue;
      RETURN_IF_ERROR(sound);
      auto& record = *added.mutable_shards(static_cast<int>(shard))->add_records();
      record.set_key(held->files().key());
      for (int index = 0; index < held->files().files_size(); ++index) {
        ASSIGN_OR_RETURN(*record.add_files(), Upload(*held, index));
      }
      model.records[shard].push_back(std::move(held));
    }
  }
  RETURN_IF_ERROR(LeaveOutIncomplete(model));
  *added.mutable_checkpoints() = {model.checkpoints.begin(), model.checkpoints.end()};
  *manifest_.add_models() = std::move(added);
  for (const std::string& checkpoint : model.damaged_checkpoints) {
    NoteProblem(absl::StrCat("it lacks the damaged checkpoint ", Quoted(checkpoint), " of model ",
                             Quoted(model.entry.name())));
  }
  return absl::OkStatus();
}

bool BackupDraft::HasObjectFor(const stored::RecordFiles::File& file) const {
  const auto found = stored_.find(file.id());
  return found != stored_.end() && found->second.file().bytes() == file.bytes();
}

// Were a damaged file uploaded, retention would in time remove every backup that can be restored.
absl::Status BackupDraft::VerifyNewFiles(storage::HeldRecord& record) const {
  for (int index = 0; index < record.files().files_size(); ++index) {
    if (!HasObjectFor(record.files().files(index))) RETURN_IF_ERROR(record.Verify(index));
  }
  return absl::OkStatus();
}

absl::StatusOr<Archive::File> BackupDraft::Upload(storage::HeldRecord& record, int index) {
  const stored::RecordFiles::File& source = record.files().files(index);
  const bool reusable = HasObjectFor(source);
  Archive::File file = reusable ? stored_.at(source.id()) : Archive::File();
  *file.mutable_file() = source;  // Another record may have it under another name.
  if (reusable) return file;

  uint64_t offset = 0;
  absl::Status last_read;
  const auto read = [&](std::span<std::byte> next) {
    last_read = record.Read(index, std::exchange(offset, offset + next.size()), next);
    return last_read;
  };
  file.set_object(name_.Object(objects_begun_++));
  absl::StatusOr<uint64_t> written = archive_.WriteObject(file.object(), source.bytes(), read);
  // A failed read, such as from a follower that is down, is not the store's fault.
  if (last_read.ok()) written = BlameStore(std::move(written));
  ASSIGN_OR_RETURN(const uint64_t checksum, std::move(written));
  file.set_checksum(checksum);
  manifest_.set_uploaded_bytes(manifest_.uploaded_bytes() + source.bytes());
  stored_[source.id()] = file;
  return file;
}

void BackupDraft::CarryOver(uint64_t id, const std::string& name, const absl::Status& why) {
  const auto earlier =
      std::ranges::find(previous_.models(), id, &stored::BackupManifest::Model::id);
  const auto is_stored = [&](const Archive::File* file) {
    const auto found = stored_.find(file->file().id());
    return found != stored_.end() && found->second.object() == file->object();
  };
  if (earlier == previous_.models().end() || !std::ranges::all_of(FilesOf(*earlier), is_stored)) {
    return NoteProblem(absl::StrCat("it lacks model ", Quoted(name), " (", why.message(), ")"));
  }
  *manifest_.add_models() = *earlier;
  NoteProblem(absl::StrCat("it has model ", Quoted(name),
                           " only as an earlier backup did, at step ", earlier->step(), " (",
                           why.message(), ")"));
}

void BackupDraft::NoteProblem(const std::string& problem) {
  absl::StrAppend(manifest_.mutable_problem(), manifest_.problem().empty() ? "" : "; ", problem);
}

bool BackupDraft::IsAsPrevious() const {
  const auto bytes = [](const auto& model) { return model.SerializeAsString(); };
  return manifest_.problem().empty() == previous_.problem().empty() &&
         std::ranges::equal(manifest_.models(), previous_.models(), {}, bytes, bytes);
}

stored::BackupManifest BackupDraft::Manifest(const stored::VolumeLabel& label) const {
  stored::BackupManifest manifest = manifest_;
  *manifest.mutable_label() = label;
  return manifest;
}

void BackupDraft::Discard() {
  for (uint64_t number = 0; number < objects_begun_; ++number) {
    if (!archive_.RemoveObject(name_.Object(number)).ok()) return;
  }
}

}  // namespace stepwell::server
