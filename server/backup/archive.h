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

// The backups in an object store, in the format that docs/storage.md describes. Thread-safe, and
// every call blocks. An error names its object. Damage is DataLoss, and other errors have the same
// codes as ObjectStore's.
class Archive {
 public:
  using File = stored::BackupManifest::File;
  // The size of each backup's manifest.
  using Manifests = std::map<BackupName, uint64_t>;

  // What a manifest says, without its list of files.
  struct Summary {
    BackupName name;
    v1::Backup backup;
    uint64_t volume = 0;  // The id of the lead's volume. 0 if the manifest cannot be used.
  };

  explicit Archive(std::unique_ptr<ObjectStore> store) : store_(std::move(store)) {}

  // Lists the manifests of one series, or of every series.
  absl::StatusOr<Manifests> ListManifests(std::optional<uint64_t> series = std::nullopt);
  // A manifest that this returns is consistent, and names only objects of its own series. Fails
  // with Unimplemented if the manifest or its records have a newer format.
  absl::StatusOr<stored::BackupManifest> ReadManifest(const BackupName& name, uint64_t bytes);
  absl::Status WriteManifest(const stored::BackupManifest& manifest);
  absl::Status RemoveManifest(const BackupName& name);
  // Reads each manifest, in order. If one is damaged or too new, its summary's problem says so.
  absl::StatusOr<std::vector<Summary>> Summarize(const Manifests& manifests);

  absl::StatusOr<ObjectStore::Listing> ListObjects(uint64_t series);
  // Returns the object's checksum.
  absl::StatusOr<uint64_t> WriteObject(const std::string& object, uint64_t bytes,
                                       ObjectStore::Source source);
  // The checksum is verified at the end, so `sink` may be given damaged bytes before this fails.
  absl::Status ReadObject(const File& file, ObjectStore::Sink sink);
  absl::Status RemoveObject(const std::string& object);

 private:
  const std::unique_ptr<ObjectStore> store_;
};

// Whether `failure` means that the data is damaged or too new, so that a retry would fail too.
bool IsUnusable(const absl::Status& failure);

// Turns the store's Unavailable into InvalidArgument, for a server that is taking or listing
// backups. The store has already been retried, and a client would retry Unavailable until it timed
// out.
absl::Status BlameStore(const absl::Status& status);

template <typename T>
absl::StatusOr<T> BlameStore(absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return BlameStore(result.status());
}

// The model's files on all shards. A file that several records share appears once for each.
std::vector<const Archive::File*> FilesOf(const stored::BackupManifest::Model& model);

// Fails with DataLoss unless `objects` lists the file's object with the right size.
absl::Status CheckListed(const Archive::File& file, const ObjectStore::Listing& objects);

// The number of shards that the backup was taken of.
uint32_t ShardsOf(const stored::BackupManifest& manifest);

v1::Backup DescribeBackup(const BackupName& name, const stored::BackupManifest& manifest);

}  // namespace stepwell::server
