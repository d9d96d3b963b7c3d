#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "stepwell/stored/records.pb.h"
#include "storage/file_system.h"
#include "storage/record_store.h"
#include "storage/volume/mirror.h"

namespace stepwell::storage {

// Where a data directory has its labels, and a folder for each model.
inline constexpr const char* kLabelFile = "label";
inline constexpr const char* kCopyLabelFile = "copy";
inline constexpr const char* kModelsFolder = "models";

// A server's data directory. Each model has a folder that stands alone, so damage stays in one.
// Thread-safe, and calls may block unless they say otherwise.
class Volume {
 public:
  // Labels the directory if it is new. Fails if its label is damaged, or of a newer format. `files`
  // and `stores` must outlive the volume.
  static absl::StatusOr<std::unique_ptr<Volume>> Open(FileSystem& files, RecordStores& stores,
                                                      const FileSystem::Path& directory);

  // Writes nothing, so `label` is not saved until it is edited.
  Volume(FileSystem& files, RecordStores& stores, FileSystem::Path directory,
         const stored::VolumeLabel& label);

  // As last saved. Does not block.
  stored::VolumeLabel label() const ABSL_LOCKS_EXCLUDED(mu_);
  // Changes the label durably.
  absl::Status EditLabel(absl::FunctionRef<void(stored::VolumeLabel&)> edit)
      ABSL_LOCKS_EXCLUDED(edit_mu_);

  // Sends every later commit to `mirror` too, and gives later frames this `term`. Call it before
  // the first commit. `mirror` must outlive the commits.
  void MirrorTo(Mirror& mirror, uint64_t term);
  bool mirrored() const { return mirror_ != nullptr; }
  uint64_t term() const { return term_; }

  // The copy label belongs to this directory alone, and is not mirrored. It reads as empty if there
  // is none.
  absl::StatusOr<stored::CopyLabel> ReadCopyLabel() const;
  absl::Status WriteCopyLabel(const stored::CopyLabel& label);

  // Returns the model's folder, which is the same object for as long as anyone holds it. It must
  // not outlive the volume. Does no I/O.
  std::shared_ptr<ModelFolder> Folder(uint64_t model) ABSL_LOCKS_EXCLUDED(mu_);
  // The ids of the models that have folders, rising.
  absl::StatusOr<std::vector<uint64_t>> ListModels() const;

  // Cheap enough to ask at every step.
  uint64_t CapacityBytes() const { return files_.SpaceOf(directory_).capacity; }
  uint64_t FreeBytes() const { return files_.SpaceOf(directory_).free; }
  VolumeStats Stats() const;

  // Not OK once a commit has failed in a way that leaves its outcome in doubt. From then on reads
  // work and commits fail with Unavailable, until the volume is opened again. Does not block.
  absl::Status health() const ABSL_LOCKS_EXCLUDED(mu_);
  // Runs a write that commits something, if the volume is healthy. ResourceExhausted means that
  // nothing changed. Any other failure makes the volume unhealthy.
  absl::Status Commit(absl::FunctionRef<absl::Status()> write) ABSL_LOCKS_EXCLUDED(mu_);

  // These detect a disk that hangs, on a mirrored volume. TimeWrite runs `write` and notes when it
  // began, as Commit does. stalled_for is how long the oldest unfinished write has run, and does
  // not block.
  absl::Status TimeWrite(absl::FunctionRef<absl::Status()> write) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Duration stalled_for() const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  friend class ModelFolder;

  absl::Status Replicate(absl::FunctionRef<absl::Status(Mirror&)> copy);

  FileSystem& files_;
  RecordStores& stores_;
  const FileSystem::Path directory_;
  std::atomic<Mirror*> mirror_ = nullptr;
  std::atomic<uint64_t> term_ = 0;

  absl::Mutex edit_mu_ ABSL_ACQUIRED_BEFORE(mu_);  // Keeps edits of the label in order.
  mutable absl::Mutex mu_;
  stored::VolumeLabel label_ ABSL_GUARDED_BY(mu_);
  absl::Status health_ ABSL_GUARDED_BY(mu_);
  std::list<absl::Time> writes_ ABSL_GUARDED_BY(mu_);  // When each began, oldest first.
  std::map<uint64_t, std::weak_ptr<ModelFolder>> folders_ ABSL_GUARDED_BY(mu_);
};

// The names in `directory` that are numbers, rising. None if there is no such directory.
absl::StatusOr<std::vector<uint64_t>> ListNumbers(FileSystem& files,
                                                  const FileSystem::Path& directory);

}  // namespace stepwell::storage
