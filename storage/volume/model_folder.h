#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "stepwell/stored/records.pb.h"
#include "storage/log/log.h"
#include "storage/volume/volume.h"

namespace stepwell::storage {

// All that one server stores of one model. A follower has only records and logs, since the lead
// alone knows which of them count. Thread-safe; calls block. A model has one of these at a time,
// which Volume::Folder sees to.
class ModelFolder {
 public:
  // Does no I/O. The folder is made by the first write to it.
  ModelFolder(Volume& volume, uint64_t model);

  uint64_t id() const { return id_; }

  // The model exists exactly while it has an entry, so these commit its creation, each snapshot
  // and restore, and its deletion. NotFound if there is none.
  absl::StatusOr<stored::CatalogEntry> ReadEntry() const;
  absl::Status WriteEntry(const stored::CatalogEntry& entry);
  // Durably replaces any entry with a mark that says the folder holds no model. It comes before a
  // creation, and commits a deletion. A folder with neither an entry nor the mark has been damaged.
  absl::Status Unlist();
  bool IsUnlisted() const;
  absl::StatusOr<bool> HasUnlistedMark() const;

  // Syncs the entry and the checkpoints, which a process that died may have left unsynced. Call it
  // before the model is used, but not before the server listens: a start must not take a sync for
  // each model.
  absl::Status Settle() const;

  // A checkpoint is identified by its time of creation, which must be unique in the model. Removing
  // one needs no room on the disk.
  absl::StatusOr<std::vector<uint64_t>> ListCheckpoints() const;
  absl::StatusOr<stored::CheckpointEntry> ReadCheckpoint(uint64_t created) const;
  absl::Status WriteCheckpoint(const stored::CheckpointEntry& checkpoint);
  absl::Status RemoveCheckpoint(uint64_t created);

  // The records of its states, by number, and its blobs.
  RecordStore& records() const { return *records_; }
  static std::string StateKey(uint64_t record);
  absl::StatusOr<std::vector<uint64_t>> ListStates() const;

  // Each timeline has a log of its own. See Log.
  absl::StatusOr<std::unique_ptr<Log>> CreateLog(uint64_t timeline, uint64_t after = 0);
  absl::StatusOr<std::unique_ptr<Log>> OpenLog(uint64_t timeline, uint64_t after);
  absl::StatusOr<std::unique_ptr<Log>> OpenWholeLog(uint64_t timeline);
  absl::StatusOr<std::vector<uint64_t>> ListLogs() const;
  absl::Status RemoveLog(uint64_t timeline);
  absl::Status RemoveLogsBefore(uint64_t timeline);

  // Lets others read the log that is being written, until it is opened anew.
  void ShareLog(uint64_t timeline, const std::shared_ptr<Log>& log) ABSL_LOCKS_EXCLUDED(logs_mu_);
  bool SharesALog() const ABSL_LOCKS_EXCLUDED(logs_mu_);
  // Returns the shared log of `timeline` or, if there is none, opens the log on the disk read-only.
  absl::StatusOr<std::shared_ptr<Log>> ReadLog(uint64_t timeline) ABSL_LOCKS_EXCLUDED(logs_mu_);

  // These have the volume's mirror, if any, copy the folder, one record or one log. Changes to the
  // entry and the checkpoints are copied automatically, but changes to records and logs are not. A
  // failure makes the volume unhealthy.
  absl::Status Replicate(peer::Tidying tidying = peer::TIDYING_UNSPECIFIED);
  absl::Status ReplicateRecord(const std::string& key);
  absl::Status ReplicateLog(uint64_t timeline, const std::shared_ptr<Log>& log);

  // Removes the folder, which has no entry.
  absl::Status RemoveAll();

 private:
  absl::Status Write(const FileSystem::Path& path, const google::protobuf::MessageLite& message);

  FileSystem::Path LogPath(uint64_t timeline) const;

  Volume& volume_;
  FileSystem& files_;
  const uint64_t id_;
  const FileSystem::Path path_;
  const std::unique_ptr<RecordStore> records_;

  mutable absl::Mutex logs_mu_;  // Held while a log is opened, which may change its files.
  std::map<uint64_t, std::weak_ptr<Log>> shared_logs_ ABSL_GUARDED_BY(logs_mu_);
};

}  // namespace stepwell::storage
