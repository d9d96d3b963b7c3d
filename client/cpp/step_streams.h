#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/connection.h"
#include "client/cpp/push.h"
#include "client/cpp/replica.h"

namespace stepwell {
inline namespace client {

// A worker's Step calls, one to each shard, kept from one push to the next. They borrow nothing
// between pushes. For one thread at a time.
class StepStreams {
 public:
  // The arguments must outlive it.
  StepStreams(const Connection& connection, const v1::OpenResponse::Opened& seat)
      : connection_(connection), seat_(seat), streams_(connection.shards()) {}

  // One attempt to send `push` and bring `replica` to the step that answers it.
  absl::StatusOr<v1::Outcome> Exchange(const Push& push, Replica& replica, Wait& wait);

  void Drop();

 private:
  struct Stream {
    std::unique_ptr<Call> call;
    v1::StepRequest frame;       // Kept for its allocations.
    bool answers_ahead = false;  // As in v1::Push, for the push under way.
  };

  absl::StatusOr<v1::Outcome> Converse(const Push& push, Replica& replica, Wait& wait);
  absl::Status WriteValues(size_t shard, std::span<const Outgoing> values,
                           std::span<const RowSpan> rows, absl::Time deadline);
  absl::Status StagePart(size_t shard, const Push& push, std::span<const RowSpan> rows,
                         const Replica& replica, absl::Time deadline);
  // As Replica::ClaimPart.
  absl::StatusOr<Call*> ClaimPart(size_t shard, const std::string& claim, v1::Update& first,
                                  absl::Time deadline);

  const Connection& connection_;
  const v1::OpenResponse::Opened& seat_;
  std::vector<Stream> streams_;
};

}  // namespace client
}  // namespace stepwell
