#include "server/model/remote_parts.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"
#include "server/model/shard_link.h"
#include "tensor/chunks.h"

namespace stepwell::server {
namespace {

// For each follower, in one order.
constexpr size_t kUploadBatchBytes = size_t{2} << 20;
constexpr size_t kParcelBytes = size_t{4} << 20;

// One follower's share of an upload, handed over a batch at a time.
class UploadFeed {
 public:
  UploadFeed(std::span<const v1::Tensor> tensors, size_t shard)
      : tensors_(tensors), shard_(shard) {}

  bool done() const { return position_ == tensors_.size(); }

  absl::Status Fill(peer::Order::Upload& upload, RemoteParts::TakeChunk take) {
    for (size_t bytes = 0; !done() && bytes < kUploadBatchBytes;) {
      const Part part = PartOf(tensors_[position_], shard_);
      if (chunk_ == ChunkCount(part.count)) {
        ++position_;
        chunk_ = 0;
        continue;
      }
      ASSIGN_OR_RETURN(const BufferRef chunk,
                       take(position_, part.offset / kChunkElements + chunk_++));
      upload.add_chunks(chunk->bytes().data(), chunk->size());
      bytes += chunk->size();
    }
    return absl::OkStatus();
  }

 private:
  std::span<const v1::Tensor> tensors_;
  size_t shard_;
  size_t position_ = 0;
  size_t chunk_ = 0;  // Of the part.
};

}  // namespace

RemoteParts::RemoteParts(Cluster& cluster, const stored::ModelHeader& header, size_t slots)
    : cluster_(cluster) {
  anchor_.set_model(header.id());
  anchor_.set_name(header.name());
  anchor_.set_generation(header.generation());
  anchor_.set_snapshot(header.ticket());
  anchor_.mutable_decision()->set_ticket(header.ticket());
  anchor_.set_slots(slots);
}

void RemoteParts::Decide(const stored::JournalEntry& entry) {
  anchor_.mutable_decision()->set_ticket(entry.ticket());
  *anchor_.mutable_decision()->mutable_clip_scales() = entry.stepped().clip_scales();
  settled_ = false;
}

void RemoteParts::SetSnapshot(uint64_t record) {
  if (record != anchor_.snapshot()) settled_ = false;
  anchor_.set_snapshot(record);
}

absl::StatusOr<Cluster::Reports> RemoteParts::Give(const peer::Order& order,
                                                   absl::FunctionRef<void()> meanwhile) {
  return GiveEach(std::vector(cluster_.followers(), order), meanwhile);
}

absl::StatusOr<Cluster::Reports> RemoteParts::GiveWithRows(
    const peer::Order& order, const std::vector<std::vector<RowBatch>>& by_shard,
    absl::FunctionRef<void()> meanwhile) {
  const size_t batches = by_shard.front().size();  // As many for every shard.
  for (size_t next = 0, earlier = 0;; ++earlier) {
    std::vector<peer::Order> orders(cluster_.followers());
    for (size_t bytes = 0; next < batches && bytes < kParcelBytes; ++next) {
      size_t largest = 0;
      for (size_t index = 0; index < orders.size(); ++index) {
        const Buffer& rows = *by_shard[index + 1][next].buffer();
        orders[index].mutable_parcel()->add_batches(rows.bytes().data(), rows.size());
        largest = std::max(largest, rows.size());
      }
      bytes += largest;
    }
    const bool last = next == batches;
    for (peer::Order& each : orders) {
      each.mutable_parcel()->set_earlier(earlier);
      each.mutable_settle();
      if (last) each.MergeFrom(order);
    }
    if (last) return GiveEach(std::move(orders), meanwhile);
    if (auto reports = GiveEach(std::move(orders), [] {}); !reports.ok()) {
      meanwhile();
      return reports;
    }
  }
}

absl::Status RemoteParts::Settle(absl::FunctionRef<void()> meanwhile) {
  peer::Order order;
  order.mutable_settle();
  return Give(order, meanwhile).status();
}

absl::StatusOr<Cluster::Reports> RemoteParts::ProposeAmendments(const stored::Uploaded& uploaded) {
  peer::Order order;
  *order.mutable_upload()->mutable_amended() = uploaded.amended();
  order.mutable_upload()->set_last(true);
  return Give(order);
}

absl::StatusOr<uint64_t> RemoteParts::ProposeUpload(std::span<const v1::Tensor> tensors,
                                                    TakeChunk take) {
  std::vector<UploadFeed> feeds;
  for (size_t shard = 1; shard <= cluster_.followers(); ++shard) feeds.emplace_back(tensors, shard);

  for (uint64_t first_ticket = 0;;) {
    std::vector<peer::Order> orders(feeds.size());
    bool last = true;
    for (size_t index = 0; index < feeds.size(); ++index) {
      peer::Order::Upload& upload = *orders[index].mutable_upload();
      upload.set_first_ticket(first_ticket);
      for (const v1::Tensor& tensor : tensors.first(first_ticket == 0 ? tensors.size() : 0)) {
        (*upload.add_tensors() = tensor).set_shard(index + 1);
      }
      RETURN_IF_ERROR(feeds[index].Fill(upload, take));
      last &= feeds[index].done();
    }
    for (peer::Order& order : orders) order.mutable_upload()->set_last(last);
    ASSIGN_OR_RETURN(const Cluster::Reports reports, GiveEach(std::move(orders), [] {}));
    if (last) return reports.ticket;
    if (first_ticket == 0) first_ticket = reports.ticket;
  }
}

absl::StatusOr<Cluster::Reports> RemoteParts::GiveEach(std::vector<peer::Order> orders,
                                                       absl::FunctionRef<void()> meanwhile) {
  for (peer::Order& order : orders) *order.mutable_anchor() = anchor_;
  if (!orders.empty() && cluster_.context().journaling()) {
    const peer::Order& order = orders.front();
    proposed_ = IsProposal(order) || (proposed_ && !order.has_capture());
  }
  starts_ = cluster_.starts();
  absl::StatusOr<Cluster::Reports> reports = cluster_.Send(std::move(orders), meanwhile);
  settled_ = reports.ok();
  if (reports.ok()) {
    loss_ = absl::OkStatus();
    tables_.clear();
    memory_bytes_ = 0;
    for (const peer::Report& report : reports->by_follower) {
      diverged_ |= report.diverged();
      tables_.emplace_back(report.tables().begin(), report.tables().end());
      memory_bytes_ += report.memory_bytes();
    }
  } else if (reports.status().code() == StateLost.code) {
    loss_ = reports.status();
  } else if (reports.status().code() == RolledBack.code) {
    // Workers hear of it once the new generation is committed.
    lost_steps_ = true;
    return Unavailable(reports.status().message());
  }
  return reports;
}

}  // namespace stepwell::server
