#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/commit/cluster.h"
#include "tensor/buffer.h"

namespace stepwell::server {

// The followers' replicas of one model, as its lead knows them. Every request carries the commit
// point, so a follower that missed a decision catches up before it does anything else.
//
// Calls that send block, and succeed at once on a server that is alone. Not thread-safe.
class RemoteReplicas {
 public:
  // The next chunk for a follower's shard, or null after its last.
  using NextChunk = absl::FunctionRef<absl::StatusOr<BufferRef>(size_t shard)>;

  explicit RemoteReplicas(Cluster& cluster) : cluster_(cluster) {}

  // Unavailable if a follower is known to be down. Any thread may call it.
  absl::Status CheckUp() const;
  // See Cluster::Listener. Any thread may call it.
  Cluster::Listener Listen(Cluster::Listener::Hear hear) const {
    return {cluster_, std::move(hear)};
  }
  // Whether every follower is at `point`, as far as the lead knows.
  bool AreAt(const peer::CommitPoint& point) const;
  // Whether the latest request has failed.
  bool failed() const { return !reached_; }
  // Whether a follower has lost steps that were not logged, so that the model must be rolled back.
  bool lost_steps() const { return lost_steps_; }
  // The latest StateLost, until a request succeeds.
  const absl::Status& loss() const { return loss_; }
  // What each follower last reported about its replica. Empty until they have answered.
  const std::vector<peer::Response>& figures() const { return figures_; }

  // Sends each follower its own request.
  absl::StatusOr<Cluster::Responses> SendEach(const peer::CommitPoint& point,
                                              std::vector<peer::Request> requests,
                                              Cluster::Meanwhile meanwhile = Cluster::Nothing);
  absl::StatusOr<Cluster::Responses> SendToAll(const peer::CommitPoint& point,
                                               const peer::Request& request,
                                               Cluster::Meanwhile meanwhile = Cluster::Nothing);
  // Sends each follower its chunks, a few megabytes to a request, with the last of them in its
  // entry of `requests`. `earlier` counts the requests already sent for this change.
  absl::StatusOr<Cluster::Responses> SendWithChunks(const peer::CommitPoint& point,
                                                    std::vector<peer::Request> requests,
                                                    NextChunk next, uint32_t earlier,
                                                    Cluster::Meanwhile meanwhile);

 private:
  Cluster& cluster_;
  // As of the latest request, if that succeeded.
  bool reached_ = true;
  uint64_t starts_ = 0;
  uint64_t ticket_ = 0;
  uint64_t generation_ = 0;
  uint64_t snapshot_ = 0;

  bool lost_steps_ = false;
  absl::Status loss_;
  std::vector<peer::Response> figures_;
};

}  // namespace stepwell::server
