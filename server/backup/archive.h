#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/backup/backup_name.h"
#include "server/backup/object_store.h"
#include "stepwell/stored/backup.pb.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// Goes up with any change to how a backup is laid out.
inline constexpr uint32_t kBackupFormatVersion = 1;

// The backups in an object store, in the format of docs/backups.md. Thread-safe, and every call
// blocks. An error names its object. Damage is DataLoss, and the rest is typed as ObjectStore's.
class Archive {
 public:
  using File = stored::BackupManifest::File;
  // The sizes of manifests, by their backups.
  using Manifests = std::map<BackupName, uint64_t>;

  // What a manifest says, short of its files.
  struct Summary {
    BackupName name;
    v1::Backup backup;
    uint64_t volume = 0;  // The id of the lead's. 0 if the manifest cannot be used.
  };

  explicit Archive(std::unique_ptr<ObjectStore> store) : store_(std::move(store)) {}

  // Those of one series, or of all.
  absl::StatusOr<Manifests> ListManifests(std::optional<uint64_t> series = std::nullopt);
  // A manifest that this returns is consistent, and names only objects of its own series.
  // Unimplemented if it, or its records, are of a newer format.
  absl::StatusOr<stored::BackupManifest> ReadManifest(const BackupName& name, uint64_t bytes);
  absl::Status WriteManifest(const stored::BackupManifest& manifest);
  absl::Status RemoveManifest(const BackupName& name);
  // Reads each, and keeps their order. One that is damaged or too new has that as its problem.
  absl::StatusOr<std::vector<Summary>> Summarize(const Manifests& manifests);

  absl::StatusOr<ObjectStore::Listing> ListObjects(uint64_t series);
  // Returns the object's checksum.
  absl::StatusOr<uint64_t> WriteObject(const std::string& object, uint64_t bytes,
                                       ObjectStore::Source source);
  // Damage shows only once `sink` has had all the bytes.
  absl::Status ReadObject(const File& file, ObjectStore::Sink sink);
  absl::Status RemoveObject(const std::string& object);

 private:
  const std::unique_ptr<ObjectStore> store_;
};

// Whether a failure to read or hold something is of the data, so that a retry would fail too.
bool IsUnusable(const absl::Status& failure);

// On all shards, with a file that records share once for each.
std::vector<const Archive::File*> FilesOf(const stored::BackupManifest::Model& model);

// DataLoss, naming the file's object, unless `objects` has that with the right size.
absl::Status CheckListed(const Archive::File& file, const ObjectStore::Listing& objects);

// The number of shards that the backup was taken of.
uint32_t ShardsOf(const stored::BackupManifest& manifest);

v1::Backup DescribeBackup(const BackupName& name, const stored::BackupManifest& manifest);

}  // namespace stepwell::server
