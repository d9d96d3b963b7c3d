// The order of a restore, in which a crash may come between any two steps:
//
//   1. Write the marker. From here on, a server refuses the directory unless it is asked to
//      restore again.
//   2. Remove what an earlier attempt left, and copy every model.
//   3. Write the label.
//   4. Remove the marker, which commits.

#include "server/backup/restore.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/backup/archive.h"
#include "storage/volume/model_folder.h"
#include "storage/volume/volume.h"

namespace stepwell::server {
namespace {

using storage::FileSystem;

constexpr const char* kRestoreMarker = "restoring";

// The newest backup of each series. If `wanted` is not empty, only that backup or series counts.
absl::StatusOr<Archive::Manifests> ListCandidates(Archive& archive, const std::string& wanted) {
  ASSIGN_OR_RETURN(const Archive::Manifests all, archive.ListManifests());
  if (all.empty()) return NotFound("there is no backup there");
  std::map<uint64_t, BackupName> newest;
  for (const auto& [name, bytes] : all) {
    if (wanted.empty() || wanted == name.ToString() || wanted == SeriesName(name.series)) {
      newest[name.series] = name;
    }
  }
  if (newest.empty()) return NotFound("there is no backup or series ", Quoted(wanted), " there");
  Archive::Manifests candidates;
  for (const auto& [series, name] : newest) candidates[name] = all.at(name);
  return candidates;
}

// A restored server begins a new series but keeps its volume id, so series with the same id belong
// to one server.
absl::Status CheckOfOneServer(Archive& archive, const Archive::Manifests& candidates) {
  if (candidates.size() == 1) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<Archive::Summary> summaries, archive.Summarize(candidates));
  std::set<uint64_t> volumes;
  std::string choices;
  for (const Archive::Summary& each : summaries) {
    volumes.insert(each.volume);
    absl::StrAppend(&choices, choices.empty() ? "" : ", ", each.backup.name(), " (");
    if (each.volume == 0) {
      choices += "unreadable";
    } else if (each.backup.models().empty()) {
      choices += "no models";
    } else {
      absl::StrAppend(&choices, "with model ", Quoted(each.backup.models(0).name()));
    }
    choices += ")";
  }
  if (volumes.size() <= 1) return absl::OkStatus();
  return InvalidArgument(
      "it has the backups of several servers; choose one with --restore-backup: ", choices);
}

// The label of a restored shard. A follower's is derived from the lead's.
stored::VolumeLabel RestoredLabel(const stored::VolumeLabel& lead, uint32_t shard) {
  stored::VolumeLabel label = lead;
  // Generations are timestamps, so this covers those that the lost server issued after the backup.
  label.set_last_generation(
      std::max<uint64_t>(lead.last_generation(), absl::ToUnixMicros(absl::Now())));
  if (shard == 0) return label;
  label.set_id(lead.membership().volumes(static_cast<int>(shard) - 1));
  label.mutable_membership()->set_shard(shard);
  label.mutable_membership()->clear_volumes();
  return label;
}

// `copied` maps the id of each file restored so far to the key of a record that has it.
absl::Status RestoreRecord(Archive& archive, const stored::BackupManifest::Record& record,
                           storage::RecordStore& records,
                           std::map<std::string, std::string>& copied) {
  stored::RecordFiles files;
  files.set_key(record.key());
  for (const Archive::File& file : record.files()) *files.add_files() = file.file();
  ASSIGN_OR_RETURN(const std::unique_ptr<storage::RecordCopy> copy, records.BeginCopy(files));
  for (int index = 0; index < record.files_size(); ++index) {
    const Archive::File& file = record.files(index);
    const auto append = [&](std::span<const std::byte> next) { return copy->Append(index, next); };
    const auto earlier = copied.find(file.file().id());
    RETURN_IF_ERROR(earlier != copied.end() ? copy->Share(index, earlier->second)
                                            : archive.ReadObject(file, append));
  }
  RETURN_IF_ERROR(copy->Commit());
  for (const Archive::File& file : record.files()) copied.emplace(file.file().id(), record.key());
  return absl::OkStatus();
}

absl::Status RestoreModel(Archive& archive, const stored::BackupManifest::Model& model,
                          uint32_t shard, storage::Volume& volume) {
  storage::ModelFolder folder(volume, model.id());
  std::map<std::string, std::string> copied;
  for (const auto& record : model.shards(static_cast<int>(shard)).records()) {
    RETURN_IF_ERROR(RestoreRecord(archive, record, folder.records(), copied));
  }
  stored::CatalogEntry entry = model.entry();
  const uint64_t record = shard == 0 ? entry.snapshot().lead() : entry.snapshot().followers();
  ASSIGN_OR_RETURN(const stored::Manifest snapshot,
                   folder.records().Describe(storage::ModelFolder::StateKey(record)));
  // If a follower's record is from an earlier timeline, the follower creates the new log itself.
  if (snapshot.model().timeline() == entry.timeline()) {
    RETURN_IF_ERROR(folder.CreateLog(entry.timeline(), snapshot.model().log_position()).status());
  }
  if (shard > 0) return absl::OkStatus();
  for (const stored::CheckpointEntry& checkpoint : model.checkpoints()) {
    RETURN_IF_ERROR(folder.WriteCheckpoint(checkpoint));
  }
  entry.set_unlogged(true);  // Later steps are lost, so the first load begins a new generation.
  return folder.WriteEntry(entry);
}

class Restorer {
 public:
  Restorer(FileSystem& files, storage::RecordStores& stores, const FileSystem::Path& directory,
           const RestoreOptions& options, Archive& archive)
      : files_(files),
        stores_(stores),
        directory_(directory),
        options_(options),
        archive_(archive) {}

  absl::Status Run() {
    ASSIGN_OR_RETURN(const Archive::Manifests candidates,
                     ListCandidates(archive_, options_.backup));
    RETURN_IF_ERROR(CheckOfOneServer(archive_, candidates));
    const auto& [name, bytes] = *std::ranges::max_element(
        candidates, {}, [](const auto& each) { return each.first.unix_micros; });
    absl::Status status = Restore(name, bytes);
    if (!absl::IsDataLoss(status)) return status;
    return StateLost(status.message(),
                     "; repair that, or choose another backup with --restore-backup");
  }

 private:
  absl::Status Restore(const BackupName& name, uint64_t bytes) {
    ASSIGN_OR_RETURN(const stored::BackupManifest manifest, archive_.ReadManifest(name, bytes));
    if (ShardsOf(manifest) != options_.shards || options_.shard >= options_.shards) {
      return InvalidArgument("backup ", manifest.name(), " is of ", ShardsOf(manifest),
                             " shard(s), and this server is one of ", options_.shards,
                             "; restore it with as many shards, and reshard with `stepwell copy`");
    }
    // Every shard checks all the objects, so that none starts from a backup that another must
    // refuse.
    ASSIGN_OR_RETURN(const ObjectStore::Listing objects, archive_.ListObjects(name.series));
    for (const stored::BackupManifest::Model& model : manifest.models()) {
      for (const Archive::File* file : FilesOf(model)) RETURN_IF_ERROR(CheckListed(*file, objects));
    }
    spdlog::info("restoring backup {}", manifest.name());
    if (!manifest.problem().empty()) {
      spdlog::warn("backup {}: {}", manifest.name(), Quoted(manifest.problem()));
    }

    RETURN_IF_ERROR(files_.Open(directory_ / kRestoreMarker, FileSystem::Mode::kCreate).status());
    RETURN_IF_ERROR(files_.SyncDirectory(directory_));
    RETURN_IF_ERROR(RemoveData());
    absl::Status status = Fill(manifest);
    if (!status.ok() && !RemoveData().ok()) return status;
    status.Update(files_.Remove(directory_ / kRestoreMarker));
    status.Update(files_.SyncDirectory(directory_));
    return status;
  }

  absl::Status Fill(const stored::BackupManifest& manifest) {
    storage::Volume volume(files_, stores_, directory_,
                           RestoredLabel(manifest.label(), options_.shard));
    RETURN_IF_ERROR(files_.MakeDirectory(directory_ / storage::kModelsFolder));
    for (const stored::BackupManifest::Model& model : manifest.models()) {
      const std::string name = Quoted(model.entry().name());
      RETURN_IF_ERROR(
          Annotate(RestoreModel(archive_, model, options_.shard, volume), "model ", name));
      spdlog::info("restored model {} at step {}", name, model.step());
    }
    return volume.EditLabel([](stored::VolumeLabel& /*label*/) {});
  }

  absl::Status RemoveData() {
    RETURN_IF_ERROR(files_.Remove(directory_ / storage::kLabelFile));
    RETURN_IF_ERROR(files_.Remove(directory_ / storage::kModelsFolder));
    return files_.SyncDirectory(directory_);
  }

  FileSystem& files_;
  storage::RecordStores& stores_;
  const FileSystem::Path& directory_;
  const RestoreOptions& options_;
  Archive& archive_;
};

}  // namespace

absl::Status RestoreIfAsked(FileSystem& files, storage::RecordStores& stores,
                            const FileSystem::Path& directory, const RestoreOptions& options) {
  ASSIGN_OR_RETURN(std::vector<std::string> names, files.List(directory));
  const bool cut_short = std::ranges::count(names, kRestoreMarker) > 0;
  if (options.source.empty()) {
    if (cut_short) {
      return InvalidArgument("a restore into it was cut short; start with --restore-from again, ",
                             "or empty it");
    }
    if (options.backup.empty()) return absl::OkStatus();
    return InvalidArgument("--restore-backup needs --restore-from");
  }
  std::erase(names, "lost+found");  // The root of a new file system has this.
  if (!cut_short && !names.empty()) {
    return InvalidArgument("it has data (", Quoted(std::ranges::max(names)), "), which a restore ",
                           "never replaces; give an empty directory, or leave out --restore-from");
  }
  const absl::Notification never;
  absl::StatusOr<std::unique_ptr<ObjectStore>> store =
      OpenObjectStore(options.source, options.insecure, never);
  RETURN_IF_ERROR(Annotate(store.status(), "--restore-from"));
  Archive archive(*std::move(store));
  return Annotate(Restorer(files, stores, directory, options, archive).Run(),
                  "cannot restore from ", Quoted(options.source));
}

}  // namespace stepwell::server
