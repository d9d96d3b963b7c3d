#include "server/commit/remote_replicas.h"

#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/tables/table.h"

namespace stepwell::server {
namespace {

constexpr size_t kChunkBytesInARequest = size_t{4} << 20;

// Returns whether that was the last of the shard's chunks.
absl::StatusOr<bool> Fill(peer::Request::Chunks& chunks, size_t shard,
                          RemoteReplicas::NextChunk next) {
  for (size_t bytes = 0; bytes < kChunkBytesInARequest;) {
    ASSIGN_OR_RETURN(const BufferRef chunk, next(shard));
    if (!chunk) return true;
    chunks.add_chunks(chunk->bytes().data(), chunk->size());
    bytes += chunk->size();
  }
  return false;
}

}  // namespace

absl::Status RemoteReplicas::CheckUp() const {
  absl::Status health = cluster_.health();
  return absl::IsUnavailable(health) ? health : absl::OkStatus();
}

bool RemoteReplicas::AreAt(const peer::CommitPoint& point) const {
  return cluster_.followers() == 0 ||
         (reached_ && starts_ == cluster_.starts() && ticket_ == point.decision().ticket() &&
          generation_ == point.generation() && snapshot_ == point.snapshot());
}

absl::StatusOr<Cluster::Responses> RemoteReplicas::SendEach(const peer::CommitPoint& point,
                                                            std::vector<peer::Request> requests,
                                                            Cluster::Meanwhile meanwhile) {
  for (peer::Request& request : requests) *request.mutable_point() = point;
  starts_ = cluster_.starts();
  ticket_ = point.decision().ticket();
  generation_ = point.generation();
  snapshot_ = point.snapshot();
  absl::StatusOr<Cluster::Responses> responses = cluster_.Send(std::move(requests), meanwhile);
  reached_ = responses.ok();
  if (responses.ok()) {
    loss_ = absl::OkStatus();
    figures_.clear();
    for (const peer::Response& response : responses->by_follower) {
      peer::Response& figures = figures_.emplace_back();
      figures.set_diverged(response.diverged());
      figures.set_memory_bytes(response.memory_bytes());
      *figures.mutable_tables() = response.tables();
    }
  } else if (responses.status().code() == StateLost.code) {
    loss_ = responses.status();
  } else if (responses.status().code() == RolledBack.code && !IsFeedBroken(responses.status())) {
    // Workers hear of it once the new generation is committed.
    lost_steps_ = true;
    return Unavailable(responses.status().message());
  }
  return responses;
}

absl::StatusOr<Cluster::Responses> RemoteReplicas::SendToAll(const peer::CommitPoint& point,
                                                             const peer::Request& request,
                                                             Cluster::Meanwhile meanwhile) {
  return SendEach(point, std::vector(cluster_.followers(), request), meanwhile);
}

absl::StatusOr<Cluster::Responses> RemoteReplicas::SendWithChunks(
    const peer::CommitPoint& point, std::vector<peer::Request> requests, NextChunk next,
    uint32_t earlier, Cluster::Meanwhile meanwhile) {
  const auto send_all_but_the_last = [&]() -> absl::Status {
    for (;; ++earlier) {
      std::vector<peer::Request> parts(requests.size());
      bool last = true;
      for (size_t index = 0; index < parts.size(); ++index) {
        parts[index].mutable_catch_up();
        parts[index].mutable_chunks()->set_earlier(earlier);
        ASSIGN_OR_RETURN(const bool done, Fill(*parts[index].mutable_chunks(), index + 1, next));
        last &= done;
      }
      for (size_t index = 0; last && index < parts.size(); ++index) {
        requests[index].set_allocated_chunks(parts[index].release_chunks());
      }
      if (last) return absl::OkStatus();
      RETURN_IF_ERROR(SendEach(point, std::move(parts)).status());
    }
  };
  if (absl::Status status = send_all_but_the_last(); !status.ok()) {
    meanwhile(0);
    return status;
  }
  return SendEach(point, std::move(requests), meanwhile);
}

}  // namespace stepwell::server
