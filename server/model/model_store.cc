#include "server/model/model_store.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"

namespace stepwell::server {
namespace {

constexpr const char* kSnapshots = "snapshot/";
constexpr const char* kCheckpoints = "checkpoint/";

// The model ids in the keys under `prefix`.
absl::StatusOr<std::set<uint64_t>> ListIds(storage::Recorder& recorder, const char* prefix) {
  ASSIGN_OR_RETURN(const std::vector<std::string> keys, recorder.List(prefix));
  std::set<uint64_t> ids;
  for (const std::string& key : keys) {
    const std::vector<std::string> parts = absl::StrSplit(key, '/');
    uint64_t id = 0;
    if (!absl::SimpleAtoi(parts[1], &id)) return StateLost("a record has the key ", Quoted(key));
    ids.insert(id);
  }
  return ids;
}

// The recorder's NotFound names a key, which users never see.
template <typename T>
absl::StatusOr<T> NamingCheckpoint(absl::StatusOr<T> result, const std::string& name) {
  if (!absl::IsNotFound(result.status())) return result;
  return NotFound("there is no checkpoint ", Quoted(name));
}

}  // namespace

absl::StatusOr<std::vector<uint64_t>> ModelStore::ListAndSweep(storage::Volume& volume) {
  ASSIGN_OR_RETURN(const std::set<uint64_t> models, ListIds(volume.recorder(), kSnapshots));
  ASSIGN_OR_RETURN(std::set<uint64_t> others, ListIds(volume.recorder(), kCheckpoints));
  ASSIGN_OR_RETURN(const std::vector<uint64_t> journaled, volume.journal().Models());
  others.insert(journaled.begin(), journaled.end());
  for (const uint64_t id : others) {
    if (!models.contains(id)) RETURN_IF_ERROR(ModelStore(volume, id).RemoveRemains());
  }
  return std::vector(models.begin(), models.end());
}

absl::StatusOr<storage::LoadedRecord> ModelStore::LoadSnapshot(Device& device) const {
  return volume_.recorder().Load(SnapshotKey(), device);
}

absl::Status ModelStore::SaveSnapshot(stored::Manifest manifest, ChunkSource& chunks) const {
  return volume_.recorder().Record(SnapshotKey(), std::move(manifest), chunks);
}

absl::StatusOr<std::vector<v1::Checkpoint>> ModelStore::ListCheckpoints() const {
  ASSIGN_OR_RETURN(const auto keys, volume_.recorder().List(CheckpointKey("")));
  std::vector<v1::Checkpoint> checkpoints;
  for (const std::string& key : keys) {
    const absl::StatusOr<stored::Manifest> manifest = volume_.recorder().Describe(key);
    if (absl::IsNotFound(manifest.status())) continue;  // Removed since it was listed.
    RETURN_IF_ERROR(manifest.status());
    checkpoints.push_back(manifest->checkpoint());
  }
  std::ranges::sort(checkpoints, {}, &v1::Checkpoint::created_unix_micros);
  return checkpoints;
}

absl::StatusOr<stored::Manifest> ModelStore::DescribeCheckpoint(const std::string& name) const {
  return NamingCheckpoint(volume_.recorder().Describe(CheckpointKey(name)), name);
}

absl::StatusOr<storage::LoadedRecord> ModelStore::LoadCheckpoint(const std::string& name,
                                                                 Device& device) const {
  return NamingCheckpoint(volume_.recorder().Load(CheckpointKey(name), device), name);
}

absl::StatusOr<Reading> ModelStore::ReadCheckpoint(const std::string& name, bool with_state,
                                                   Device& device) const {
  ASSIGN_OR_RETURN(storage::LoadedRecord record, LoadCheckpoint(name, device));
  auto& specs = *record.manifest.mutable_tensors();
  if (!with_state) {
    specs.erase(std::find_if(specs.begin(), specs.end(),
                             [](const v1::Tensor& spec) { return spec.role() == v1::ROLE_STATE; }),
                specs.end());
  }
  Reading reading;
  ASSIGN_OR_RETURN(reading.tensors.list, TensorList::Create(specs));
  reading.tensors.included.resize(specs.size());
  std::iota(reading.tensors.included.begin(), reading.tensors.included.end(), 0);
  reading.tensors.chunks = std::move(record.chunks);

  v1::Version& version = *reading.header.mutable_version();
  version.set_generation(record.manifest.model().generation());
  version.set_step(record.manifest.model().rounds().step());
  version.set_tensors(reading.tensors.list->values().size());
  reading.header.set_finished(true);  // It will never have a later step.
  return reading;
}

absl::StatusOr<v1::Checkpoint> ModelStore::SaveCheckpoint(stored::Manifest manifest,
                                                          ChunkSource& chunks) const {
  v1::Checkpoint checkpoint = manifest.checkpoint();
  checkpoint.set_step(manifest.model().rounds().step());
  checkpoint.set_created_unix_micros(absl::ToUnixMicros(absl::Now()));
  for (const v1::Tensor& tensor : manifest.tensors()) {
    checkpoint.set_bytes(checkpoint.bytes() + ByteCount(tensor));
  }
  *manifest.mutable_checkpoint() = checkpoint;
  RETURN_IF_ERROR(
      volume_.recorder().Record(CheckpointKey(checkpoint.name()), std::move(manifest), chunks));
  return checkpoint;
}

absl::Status ModelStore::RemoveCheckpoint(const std::string& name) const {
  RETURN_IF_ERROR(DescribeCheckpoint(name).status());
  return volume_.recorder().Remove(CheckpointKey(name));
}

absl::Status ModelStore::RemoveSnapshot() const { return volume_.recorder().Remove(SnapshotKey()); }

absl::Status ModelStore::RemoveRemains() const {
  ASSIGN_OR_RETURN(const auto keys, volume_.recorder().List(CheckpointKey("")));
  for (const std::string& key : keys) RETURN_IF_ERROR(volume_.recorder().Remove(key));
  volume_.journal().Cut(id_);
  return volume_.journal().Truncate(id_, std::numeric_limits<uint64_t>::max());
}

std::string ModelStore::SnapshotKey() const { return absl::StrCat(kSnapshots, id_); }

std::string ModelStore::CheckpointKey(const std::string& name) const {
  return absl::StrCat(kCheckpoints, id_, "/", name);
}

}  // namespace stepwell::server
