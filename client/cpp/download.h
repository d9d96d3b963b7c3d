#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/cpp/connection.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// One whole step of a model as it streams in from all its shards, in the order of its tensors and
// their elements. It holds one frame for each shard. For one thread at a time; after a failure it
// is of no further use.
class Download {
 public:
  // Must consume the slice's bytes, which are next in `data`.
  using Visitor = absl::FunctionRef<absl::Status(const v1::Slice& slice, Payload& data)>;

  // One attempt. `request` says nothing of what is held. `wait` must outlive the download.
  static absl::StatusOr<Download> Start(const Connection& connection,
                                        const v1::PullRequest& request, Wait& wait);

  const v1::Update::Header& header() const { return header_; }

  // Visits the slices of the next tensor, which have its own dtype and together make all of it.
  absl::Status ReadTensor(Visitor visit);

 private:
  struct Source {
    std::unique_ptr<Call> call;
    v1::Update frame;
    int next_slice = 0;
  };

  explicit Download(Wait& wait) : wait_(&wait) {}

  absl::StatusOr<const v1::Slice*> NextSlice(Source& source) const;

  Wait* wait_;
  v1::Update::Header header_;
  std::vector<Source> sources_;  // By shard.
  int next_tensor_ = 0;
};

}  // namespace client
}  // namespace stepwell
