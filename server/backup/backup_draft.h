#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "server/backup/archive.h"
#include "server/catalog/held_model.h"

namespace stepwell::server {

// A backup whose objects are being written. For one thread at a time; calls block.
class BackupDraft {
 public:
  // `previous` is the newest manifest of the series, and may be empty. `objects` lists the objects
  // that the series has now. The draft reuses those that `previous` names.
  BackupDraft(Archive& archive, const BackupName& name, stored::BackupManifest previous,
              const ObjectStore::Listing& objects);

  // Checks and uploads those of the model's files that the series lacks, and leaves out any
  // checkpoint that is damaged. DataLoss if the snapshot is. After a failure the backup does not
  // have the model. A failure of the store goes through BlameStore.
  absl::Status Add(uint64_t id, HeldModel& model);
  // Keeps a damaged model as the previous backup has it, if it does, and notes the problem.
  void CarryOver(uint64_t id, const std::string& name, const absl::Status& why);

  bool has_models() const { return !manifest_.models().empty(); }
  // Whether this backup would restore exactly what the previous one does.
  bool IsAsPrevious() const;
  // The manifest of every model added so far.
  stored::BackupManifest Manifest(const stored::VolumeLabel& label) const;

  // Removes the objects that this draft has written, and stops at the first failure. Call it only
  // if the manifest has not been written.
  void Discard();

 private:
  bool HasObjectFor(const stored::RecordFiles::File& file) const;
  absl::Status VerifyNewFiles(storage::HeldRecord& record) const;
  absl::StatusOr<Archive::File> Upload(storage::HeldRecord& record, int index);
  void NoteProblem(const std::string& problem);

  Archive& archive_;
  const BackupName name_;
  const stored::BackupManifest previous_;
  stored::BackupManifest manifest_;
  std::map<std::string, Archive::File> stored_;  // The files that have objects, by id.
  uint64_t objects_begun_ = 0;
};

}  // namespace stepwell::server
