#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "client/cpp/connection.h"
#include "client/cpp/staged_slices.h"
#include "stepwell/tensors.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// Reads the first frame of an update into `frame`, past any Waiting messages, and takes its header.
absl::StatusOr<v1::Update::Header> ReadHeader(Call& call, v1::Update& frame, Wait& wait);

// Asks a follower for its part of the update that answered `request` with `claim`.
absl::StatusOr<std::unique_ptr<Call>> PullPart(const Connection& connection, size_t shard,
                                               const v1::PullRequest& request,
                                               const std::string& claim, absl::Time deadline);

// A client's copy of a model, which updates bring from one step to another. It trusts nothing that
// the server sends. For one thread at a time.
class Replica {
 public:
  // When an update's values reach the views.
  enum class Updates : uint8_t {
    // As they arrive, which saves a worker a copy in every step. After a failure the views may mix
    // two steps, until an update that was requested with held() succeeds.
    kInPlace,
    // Once the whole update has arrived, so that a failure leaves the views as they were.
    kAtomic,
  };

  explicit Replica(Updates updates) : updates_(updates) {}

  // Reads one update from `call`, and any Waiting messages before it. A delta that fails its
  // checksum is Unavailable, and empties held().
  absl::StatusOr<v1::Outcome> Receive(Call& call, Wait& wait);

  // Gets a follower's part of the update that has `claim`: reads its first frame into `first`, and
  // returns the call on which the rest comes.
  using ClaimPart = absl::FunctionRef<absl::StatusOr<Call*>(size_t shard, const std::string& claim,
                                                            v1::Update& first)>;
  // As above, from every shard at once. `lead` is the call to shard 0.
  absl::StatusOr<v1::Outcome> Receive(Call& lead, Wait& wait, const Connection& connection,
                                      ClaimPart claim);

  // Makes the Pull call, with retries. `request` need not say what is held.
  absl::Status Pull(const Connection& connection, v1::PullRequest request, Wait& wait);

  // What to tell the server that this copy holds. Empty if it needs everything.
  const std::optional<v1::Version>& held() const { return held_; }

  // Whether a provisional update was cut short, so that the values may be those of a step that has
  // been lost. A pull mends that.
  bool uncommitted() const { return uncommitted_; }
  // Whether `memory` is inside one of this copy's tensors.
  bool Holds(const void* memory) const;
  // As of the last complete update.
  const v1::Version& version() const { return version_; }
  bool finished() const { return finished_; }

  // A tensor's position in the model's list. One that was removed has none.
  std::optional<uint32_t> Find(const std::string& name) const;
  size_t size() const { return entries_.size(); }
  const v1::Tensor& tensor(uint32_t index) const { return entries_[index].tensor; }

  const ParamViews& params() const { return params_; }
  const BufferViews& buffers() const { return buffers_; }
  const PublishedViews& published() const { return published_; }
  const Shapes& shapes() const { return shapes_; }

 private:
  struct Entry {
    v1::Tensor tensor;
    uint64_t count = 0;
    std::shared_ptr<std::byte> memory;
    // How many elements the update under way has brought, from each shard.
    std::vector<uint64_t> received;
  };

  absl::Status Begin(const v1::Update::Header& header, size_t shards);
  absl::Status Relist(const v1::Update::Header& header);
  // `frame` is the first, and has been read. Different shards may be stored at once.
  absl::Status StorePart(size_t shard, Call& call, v1::Update& frame, absl::Time deadline);
  absl::Status Store(size_t shard, const v1::Slice& slice, Payload& data);
  absl::Status Complete(const v1::Update::Header& header);

  // The present entry whose memory suits `tensor`, which an update of `generation` lists at
  // `index`. Null if there is none.
  const Entry* Predecessor(const v1::Tensor& tensor, size_t index, uint64_t generation) const;
  // The entry for a listed tensor, with the memory of its predecessor if that is not null.
  static absl::StatusOr<Entry> NewEntry(const v1::Tensor& tensor, const Entry* predecessor);
  // Makes the views show `entries_`, which are of `generation`.
  void RebuildViews(uint64_t generation);

  // Whether the views must stay as they are until the update is complete. Before the first update
  // they show nothing, so that one needs no staging.
  bool StagesUpdate() const { return updates_ == Updates::kAtomic && version_.generation() != 0; }

  const Updates updates_;
  std::vector<Entry> entries_;
  // The entries that the views show, while `entries_` is the new list of a staged update.
  std::optional<std::vector<Entry>> shown_;
  std::vector<StagedSlices> staged_;  // By shard.
  uint64_t listed_generation_ = 0;    // The generation of the list that the views show.
  absl::flat_hash_map<std::string, uint32_t> positions_;
  ParamViews params_;
  BufferViews buffers_;
  PublishedViews published_;
  Shapes shapes_;

  std::optional<v1::Version> held_;
  v1::Version version_;
  bool uncommitted_ = false;
  bool finished_ = false;
  v1::Update frame_;  // Kept for its allocations.
};

}  // namespace client
}  // namespace stepwell
