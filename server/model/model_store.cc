#include "server/model/model_store.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "server/model/attachments.h"
#include "server/model/job.h"
#include "server/model/row_lookup.h"
#include "server/shard/change.h"

namespace stepwell::server {
namespace {

constexpr const char* kSnapshots = "snapshot/";
constexpr const char* kCheckpoints = "checkpoint/";

// The recorder's NotFound names a key, which users never see.
template <typename T>
absl::StatusOr<T> NamingCheckpoint(absl::StatusOr<T> result, const std::string& name) {
  if (!absl::IsNotFound(result.status())) return result;
  return NotFound("there is no checkpoint ", Quoted(name));
}

v1::Version VersionOf(const stored::ModelHeader& header, const TensorList& tensors) {
  v1::Version version;
  version.set_generation(header.generation());
  version.set_step(header.rounds().step());
  version.set_tensors(tensors.values().size());
  version.set_revision(header.revision());
  return version;
}

}  // namespace

absl::StatusOr<std::set<uint64_t>> ListIds(storage::Recorder& recorder, const std::string& prefix) {
  ASSIGN_OR_RETURN(const std::vector<std::string> keys, recorder.List(prefix));
  std::set<uint64_t> ids;
  for (const std::string& key : keys) {
    const std::vector<std::string> parts = absl::StrSplit(key.substr(prefix.size()), '/');
    uint64_t id = 0;
    if (!absl::SimpleAtoi(parts[0], &id)) return StateLost("a record has the key ", Quoted(key));
    ids.insert(id);
  }
  return ids;
}

absl::StatusOr<std::vector<uint64_t>> ModelStore::ListAndSweep(Cluster& cluster) {
  storage::Volume& volume = cluster.context().volume;
  ASSIGN_OR_RETURN(const std::set<uint64_t> models, ListIds(volume.recorder(), kSnapshots));
  ASSIGN_OR_RETURN(std::set<uint64_t> others, ListIds(volume.recorder(), kCheckpoints));
  ASSIGN_OR_RETURN(const std::vector<uint64_t> journaled, volume.journal().Models());
  others.insert(journaled.begin(), journaled.end());
  ASSIGN_OR_RETURN(const std::set<uint64_t> with_blobs,
                   ListIds(volume.recorder(), BlobStore::kPrefix));
  others.insert(with_blobs.begin(), with_blobs.end());
  for (const uint64_t id : others) {
    if (!models.contains(id)) RETURN_IF_ERROR(ModelStore(cluster, id).RemoveRemains());
  }
  return std::vector(models.begin(), models.end());
}

absl::Status ModelStore::Save(const std::string& key, const Image& image) const {
  if (image.remote_capture != 0) {
    peer::Order order;
    order.mutable_anchor()->set_model(id_);
    order.mutable_anchor()->set_name(image.manifest.model().name());
    order.mutable_save()->set_capture(image.remote_capture);
    order.mutable_save()->set_checkpoint(key != SnapshotKey());
    RETURN_IF_ERROR(cluster_.SendToAll(order).status());
  }
  cluster_.context().Pass(Point::kSaved);
  return volume_.recorder().Record(key, image.manifest, *image.chunks);
}

absl::StatusOr<storage::LoadedRecord> ModelStore::LoadSnapshot() const {
  return volume_.recorder().Load(SnapshotKey(), cluster_.context().workspace.device);
}

absl::Status ModelStore::SaveSnapshot(const Image& image) const {
  RETURN_IF_ERROR(Save(SnapshotKey(), image));
  cluster_.context().Pass(Point::kRecorded);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<stored::Manifest>> ModelStore::DescribeCheckpoints() const {
  ASSIGN_OR_RETURN(const auto keys, volume_.recorder().List(CheckpointKey("")));
  std::vector<stored::Manifest> manifests;
  for (const std::string& key : keys) {
    absl::StatusOr<stored::Manifest> manifest = volume_.recorder().Describe(key);
    if (absl::IsNotFound(manifest.status())) continue;  // Removed since it was listed.
    RETURN_IF_ERROR(manifest.status());
    manifest->clear_tensors();
    manifests.push_back(*std::move(manifest));
  }
  return manifests;
}

absl::StatusOr<std::vector<v1::Checkpoint>> ModelStore::ListCheckpoints() const {
  ASSIGN_OR_RETURN(const std::vector<stored::Manifest> manifests, DescribeCheckpoints());
  std::vector<v1::Checkpoint> checkpoints;
  checkpoints.reserve(manifests.size());
  for (const stored::Manifest& manifest : manifests) checkpoints.push_back(manifest.checkpoint());
  std::ranges::sort(checkpoints, {}, &v1::Checkpoint::created_unix_micros);
  return checkpoints;
}

absl::StatusOr<stored::Manifest> ModelStore::DescribeCheckpoint(const std::string& name) const {
  return NamingCheckpoint(volume_.recorder().Describe(CheckpointKey(name)), name);
}

absl::StatusOr<storage::LoadedRecord> ModelStore::LoadCheckpoint(const std::string& name) const {
  return NamingCheckpoint(
      volume_.recorder().Load(CheckpointKey(name), cluster_.context().workspace.device), name);
}

absl::StatusOr<Reading> ModelStore::ReadCheckpoint(const v1::PullRequest& request) const {
  ASSIGN_OR_RETURN(storage::LoadedRecord record, LoadCheckpoint(request.checkpoint()));
  const stored::ModelHeader& header = record.manifest.model();
  Reading reading;
  if (request.encoding().attachments()) {
    *reading.header.mutable_attachments() = header.attachments();
    reading.header.set_all_attachments(true);
  }
  if (request.has_contents()) RETURN_IF_ERROR(blobs_.AddContents(header, request, reading));
  if (WantsOnlyContents(request)) return reading;
  ASSIGN_OR_RETURN(reading.tensors, PinRecord(record.manifest, std::move(record.chunks),
                                              request.optimizer_state(), request.rows()));
  if (cluster_.followers() > 0) {
    peer::Order order;
    order.mutable_anchor()->set_model(id_);
    order.mutable_anchor()->set_name(header.name());
    order.mutable_open()->set_record(header.ticket());
    order.mutable_open()->set_optimizer_state(request.optimizer_state());
    order.mutable_open()->set_rows(request.rows());
    ASSIGN_OR_RETURN(const Cluster::Reports reports, cluster_.SendToAll(order));
    peer::Claim claim;
    claim.set_model(id_);
    claim.set_pin(reports.ticket);
    reading.header.set_claim(claim.SerializeAsString());
  }

  *reading.header.mutable_version() = VersionOf(header, *reading.tensors.list);
  reading.header.set_finished(true);  // It will never have a later step.
  if (request.job()) {
    ASSIGN_OR_RETURN(*reading.header.mutable_job(), JobOf(header));
  }
  return reading;
}

absl::StatusOr<Reading> ModelStore::LookUpInCheckpoint(const std::string& name,
                                                       const RowQuery& query, bool records) const {
  ASSIGN_OR_RETURN(const stored::Manifest manifest, DescribeCheckpoint(name));
  ASSIGN_OR_RETURN(const TensorListRef tensors, TensorList::Create(manifest.tensors()));
  const auto look_here = [&](std::span<const RowBatch> ids, v1::Rows::Form form) -> RowsOr {
    ASSIGN_OR_RETURN(storage::LoadedRecord record, LoadCheckpoint(name));
    if (record.manifest.checkpoint().created_unix_micros() !=
        manifest.checkpoint().created_unix_micros()) {
      return Unavailable("the checkpoint was replaced while it was read");
    }
    return LookUpInRecord(std::move(record), ids, form, cluster_.context().workspace.rows);
  };
  const auto ask_followers = [&](std::vector<peer::Order> orders,
                                 absl::FunctionRef<void()> meanwhile) {
    for (peer::Order& order : orders) {
      order.mutable_anchor()->set_model(id_);
      order.mutable_anchor()->set_name(manifest.model().name());
      order.mutable_look_up()->set_record(manifest.model().ticket());
    }
    return cluster_.Send(std::move(orders), meanwhile);
  };
  return LookUpRows(query, records,
                    {tensors, VersionOf(manifest.model(), *tensors), look_here, ask_followers},
                    cluster_.context());
}

absl::StatusOr<v1::Checkpoint> ModelStore::SaveCheckpoint(Image image) const {
  const absl::Cleanup count = [this] { ++checkpoint_edits_; };
  v1::Checkpoint& checkpoint = *image.manifest.mutable_checkpoint();
  checkpoint.set_step(image.manifest.model().rounds().step());
  checkpoint.set_created_unix_micros(absl::ToUnixMicros(absl::Now()));
  checkpoint.set_bytes(image.row_bytes);
  for (const v1::Tensor& tensor : image.manifest.tensors()) {
    checkpoint.set_bytes(checkpoint.bytes() +
                         ElementCount(tensor) * ElementBytes(FromProto(tensor.dtype())));
  }
  RETURN_IF_ERROR(Save(CheckpointKey(checkpoint.name()), image));
  return checkpoint;
}

absl::Status ModelStore::PruneFollowers(peer::Order&& order) const {
  ASSIGN_OR_RETURN(const std::vector<stored::Manifest> manifests, DescribeCheckpoints());
  for (const stored::Manifest& manifest : manifests) {
    order.mutable_prune()->add_checkpoints(manifest.model().ticket());
  }
  return cluster_.SendToAll(order).status();
}

absl::Status ModelStore::PruneBlobs(const std::vector<std::string>& keys,
                                    const stored::ModelHeader& current) const {
  ASSIGN_OR_RETURN(std::vector<stored::Manifest> records, DescribeCheckpoints());
  ASSIGN_OR_RETURN(records.emplace_back(), volume_.recorder().Describe(SnapshotKey()));
  std::set<std::string> needed;
  ListBlobs(current, needed);
  for (const stored::Manifest& record : records) ListBlobs(record.model(), needed);
  return blobs_.Prune(keys, needed, current);
}

absl::Status ModelStore::RemoveCheckpoint(const std::string& name) const {
  const absl::Cleanup count = [this] { ++checkpoint_edits_; };
  RETURN_IF_ERROR(DescribeCheckpoint(name).status());
  return volume_.recorder().Remove(CheckpointKey(name));
}

absl::Status ModelStore::RemoveSnapshot() const { return volume_.recorder().Remove(SnapshotKey()); }

absl::Status ModelStore::RemoveRemains() const {
  ASSIGN_OR_RETURN(const auto keys, volume_.recorder().List(CheckpointKey("")));
  for (const std::string& key : keys) RETURN_IF_ERROR(volume_.recorder().Remove(key));
  RETURN_IF_ERROR(blobs_.RemoveAll());
  volume_.journal().Cut(id_);
  return volume_.journal().Truncate(id_, std::numeric_limits<uint64_t>::max());
}

std::string ModelStore::SnapshotKey() const { return absl::StrCat(kSnapshots, id_); }

std::string ModelStore::CheckpointKey(const std::string& name) const {
  return absl::StrCat(kCheckpoints, id_, "/", name);
}

}  // namespace stepwell::server
