#include "server/catalog/checkpoints.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "server/commit/row_lookup.h"
#include "server/job/blob_store.h"
#include "server/job/job_message.h"
#include "server/replica/records.h"

namespace stepwell::server {
namespace {

constexpr size_t kCheckpointsSummarized = 5;

// The size of a record on all the shards, as if it shared no file with another.
uint64_t SizeOf(const stored::Manifest& manifest) {
  uint64_t bytes = 0;
  for (const v1::TableStatus& table : manifest.status().tables()) bytes += table.bytes();
  for (const v1::Tensor& tensor : manifest.tensors()) {
    bytes += ElementCount(tensor) * ElementBytes(FromProto(tensor.dtype()));
  }
  return bytes;
}

}  // namespace

Checkpoints::Checkpoints(Cluster& cluster, std::shared_ptr<storage::ModelFolder> folder,
                         std::string model)
    : cluster_(cluster),
      context_(cluster.context()),
      folder_(std::move(folder)),
      model_(std::move(model)) {}

absl::Status Checkpoints::Load() {
  RETURN_IF_ERROR(folder_->Settle());
  ASSIGN_OR_RETURN(const std::vector<uint64_t> times, folder_->ListCheckpoints());
  std::vector<stored::CheckpointEntry> entries;
  for (const uint64_t created : times) {
    absl::StatusOr<stored::CheckpointEntry> entry = folder_->ReadCheckpoint(created);
    if (absl::IsDataLoss(entry.status())) {
      v1::Checkpoint& damaged = *entry.emplace().mutable_checkpoint();
      damaged.set_name(absl::StrCat("damaged-", created));
      damaged.set_created_unix_micros(static_cast<int64_t>(created));
    }
    ASSIGN_OR_RETURN(entries.emplace_back(), std::move(entry));
  }
  const absl::MutexLock lock(&mu_);
  entries_ = std::move(entries);
  return absl::OkStatus();
}

std::vector<stored::CheckpointEntry> Checkpoints::List() const {
  const absl::MutexLock lock(&mu_);
  return entries_;
}

absl::StatusOr<stored::CheckpointEntry> Checkpoints::Find(const std::string& name) const {
  const absl::MutexLock lock(&mu_);
  for (const stored::CheckpointEntry& entry : entries_) {
    if (entry.checkpoint().name() == name) return entry;
  }
  return NotFound("there is no checkpoint ", Quoted(name));
}

CheckpointSummary Checkpoints::Summarize() const {
  const absl::MutexLock lock(&mu_);
  CheckpointSummary summary{.count = entries_.size()};
  for (const stored::CheckpointEntry& entry : std::views::reverse(entries_)) {
    summary.bytes += entry.checkpoint().bytes();
    if (summary.latest.size() < kCheckpointsSummarized)
      summary.latest.push_back(entry.checkpoint());
  }
  return summary;
}

absl::StatusOr<v1::Checkpoint> Checkpoints::Add(stored::CheckpointEntry entry) {
  ASSIGN_OR_RETURN(const auto manifest, DescribeRecord(context_, *folder_, entry.record().lead()));
  v1::Checkpoint& checkpoint = *entry.mutable_checkpoint();
  checkpoint.set_step(manifest.model().rounds().step());
  checkpoint.set_bytes(SizeOf(manifest));
  const CheckpointSummary others = Summarize();
  const int64_t latest = others.latest.empty() ? 0 : others.latest.front().created_unix_micros();
  checkpoint.set_created_unix_micros(std::max(absl::ToUnixMicros(absl::Now()), latest + 1));
  RETURN_IF_ERROR(folder_->WriteCheckpoint(entry));
  const absl::MutexLock lock(&mu_);
  return entries_.emplace_back(std::move(entry)).checkpoint();
}

absl::Status Checkpoints::Remove(const std::string& name) {
  ASSIGN_OR_RETURN(const stored::CheckpointEntry doomed, Find(name));
  RETURN_IF_ERROR(folder_->RemoveCheckpoint(doomed.checkpoint().created_unix_micros()));
  CloseTables();
  const absl::MutexLock lock(&mu_);
  std::erase_if(entries_, [&](const auto& entry) { return entry.checkpoint().name() == name; });
  return absl::OkStatus();
}

peer::Request Checkpoints::NewRequest() const { return RequestAbout(folder_->id(), model_); }

absl::Status Checkpoints::Explain(const absl::Status& failure,
                                  const stored::CheckpointEntry& read) const {
  const std::string& name = read.checkpoint().name();
  ASSIGN_OR_RETURN(const stored::CheckpointEntry now, Find(name));
  if (now.record().lead() == read.record().lead()) {
    return absl::IsDataLoss(failure) ? Annotate(failure, "checkpoint ", Quoted(name)) : failure;
  }
  return Unavailable("the checkpoint was replaced while it was read");
}

absl::StatusOr<Reading> Checkpoints::Read(const v1::PullRequest& request) const {
  ASSIGN_OR_RETURN(const stored::CheckpointEntry checkpoint, Find(request.checkpoint()));
  const auto read = [&]() -> absl::StatusOr<Reading> {
    peer::Request open = NewRequest();
    open.mutable_open()->set_record(checkpoint.record().lead());
    open.mutable_open()->set_optimizer_state(request.optimizer_state());
    open.mutable_open()->set_rows(request.rows());
    if (request.has_scan()) *open.mutable_open()->mutable_scan() = request.scan();
    stored::Manifest manifest;
    ASSIGN_OR_RETURN(PinnedTensors pinned, PinRecord(context_, folder_, open.open(), &manifest));
    const stored::ModelHeader& header = manifest.model();
    if (request.list_only()) return Listing(pinned.list, VersionOf(header, *pinned.list));
    Reading reading;
    if (request.has_scan()) {
      ASSIGN_OR_RETURN(reading.header, BeginScan(request.scan(), header, *pinned.list));
    }
    if (request.encoding().attachments()) {
      *reading.header.mutable_attachments() = header.attachments();
      reading.header.set_all_attachments(true);
    }
    if (request.has_contents()) {
      RETURN_IF_ERROR(BlobStore(context_, folder_).AddContents(header, request, reading));
    }
    if (WantsOnlyContents(request)) return reading;
    reading.tensors = std::move(pinned);
    if (cluster_.followers() > 0) {
      open.mutable_open()->set_record(checkpoint.record().followers());
      ASSIGN_OR_RETURN(const Cluster::Responses opened, cluster_.SendToAll(open));
      peer::Claim claim;
      claim.set_model(folder_->id());
      claim.set_pin(opened.ticket);
      reading.header.set_claim(claim.SerializeAsString());
    }
    *reading.header.mutable_version() = VersionOf(header, *reading.tensors.list);
    reading.header.set_finished(true);  // It will never have a later step.
    if (request.job()) {
      ASSIGN_OR_RETURN(*reading.header.mutable_job(), JobOf(header));
    }
    return reading;
  };
  absl::StatusOr<Reading> reading = read();
  if (!reading.ok()) return Explain(reading.status(), checkpoint);
  return reading;
}

absl::StatusOr<Reading> Checkpoints::LookUp(const v1::LookupRequest& request,
                                            const RowQuery& query) const {
  ASSIGN_OR_RETURN(const stored::CheckpointEntry checkpoint, Find(request.checkpoint()));
  const stored::RecordNumbers& record = checkpoint.record();
  const auto ask_followers = [&](std::vector<peer::Request> requests,
                                 Cluster::Meanwhile meanwhile) {
    for (peer::Request& each : requests) {
      each.MergeFrom(NewRequest());
      each.mutable_look_up()->set_record(record.followers());
    }
    return cluster_.Send(std::move(requests), meanwhile);
  };
  const auto look_up = [&]() -> absl::StatusOr<Reading> {
    ASSIGN_OR_RETURN(const auto own, tables_.Open(record.lead()));
    ASSIGN_OR_RETURN(ResolvedQuery resolved,
                     query.Resolve(own->tensors, request, context_.workspace));
    const auto look_here = [&](std::span<const RowRequest> requests) {
      return own->LookUp(requests, resolved.form);
    };
    ASSIGN_OR_RETURN(const auto found, LookUpRows(resolved, {look_here, ask_followers}, context_));
    return RowReading(std::move(resolved).Answer(found), own->version);
  };
  absl::StatusOr<Reading> reading = look_up();
  if (!reading.ok()) return Explain(reading.status(), checkpoint);
  return reading;
}

absl::StatusOr<stored::Manifest> Checkpoints::Verify(
    const stored::CheckpointEntry& checkpoint) const {
  const stored::RecordNumbers& record = checkpoint.record();
  peer::Request request = NewRequest();
  request.mutable_verify()->set_record(record.followers());
  absl::Status status;
  cluster_.EndEpoch();
  const auto verified = cluster_.SendToAll(request, [&](uint64_t /*ticket*/) {
    status =
        AsLoss(folder_->records().Verify(storage::ModelFolder::StateKey(record.lead())), context_);
  });
  status.Update(verified.status());
  RETURN_IF_ERROR(Annotate(status, "checkpoint ", Quoted(checkpoint.checkpoint().name())));
  return DescribeRecord(context_, *folder_, record.lead());
}

}  // namespace stepwell::server
