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
  // It builds on `previous`, the newest manifest of its series, which may be empty. `objects` are
  // those that the series has now.
  BackupDraft(Archive& archive, const BackupName& name, stored::BackupManifest previous,
              const ObjectStore::Listing& objects);

  // Uploads those of the model's files that the series lacks. After a failure the backup does not
  // have the model.
  absl::Status Add(uint64_t id, const HeldModel& model);
  // For a model that is damaged: keeps it as the previous backup has it, and notes the problem.
  void CarryOver(uint64_t id, const std::string& name, const absl::Status& why);

  bool has_models() const { return !manifest_.models().empty(); }
  // Whether it would restore just what the previous backup does.
  bool IsAsPrevious() const;
  // With all that has been added.
  stored::BackupManifest Manifest(const stored::VolumeLabel& label) const;

  // Removes the objects that it has written, as far as the store lets it. No manifest may name
  // them.
  void Discard();

 private:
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
