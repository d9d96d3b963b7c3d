#include "client/cpp/download.h"

#include <utility>

#include "base/status_macros.h"
#include "client/cpp/messages.h"
#include "client/cpp/replica.h"
#include "proto/tensors.h"

namespace stepwell {
inline namespace client {

absl::StatusOr<Download> Download::Start(const Connection& connection,
                                         const v1::PullRequest& request, Wait& wait) {
  Download download(wait);
  download.sources_.resize(connection.shards());
  Source& lead = download.sources_.front();
  lead.call = connection.Start("Pull");
  RETURN_IF_ERROR(lead.call->WriteLast(request, wait.deadline));
  ASSIGN_OR_RETURN(download.header_, ReadHeader(*lead.call, lead.frame, wait));

  for (const v1::Tensor& tensor : download.header_.tensors()) {
    const size_t cuts = connection.shards() == 1 ? 0 : connection.shards() + 1;
    if (!CheckedElementCount(tensor) || !HasSoundCuts(tensor) ||
        std::cmp_not_equal(tensor.cuts_size(), cuts) || !v1::DType_IsValid(tensor.dtype())) {
      return BrokenProtocol(Describe(tensor), " has an impossible shape, type or layout");
    }
  }
  for (size_t shard = 1; shard < connection.shards(); ++shard) {
    ASSIGN_OR_RETURN(download.sources_[shard].call,
                     PullPart(connection, shard, request, download.header_.claim(), wait.deadline));
  }
  return download;
}

absl::Status Download::ReadTensor(Visitor visit) {
  const uint32_t index = next_tensor_;
  const v1::Tensor& tensor = header_.tensors(next_tensor_++);
  for (size_t shard = 0; shard < sources_.size(); ++shard) {
    Source& source = sources_[shard];
    Part rest = PartOf(tensor, shard);
    do {  // An empty part is one slice too.
      ASSIGN_OR_RETURN(const v1::Slice* slice, NextSlice(source));
      if (slice->index() != index || slice->offset() != rest.offset ||
          slice->count() > rest.count || slice->dtype() != tensor.dtype() ||
          slice->count() * ElementBytes(FromProto(tensor.dtype())) >
              source.call->payload().size()) {
        return BrokenProtocol("a slice of ", Describe(tensor), " is out of order or of range");
      }
      RETURN_IF_ERROR(visit(*slice, source.call->payload()));
      rest = {.offset = rest.offset + slice->count(), .count = rest.count - slice->count()};
    } while (rest.count > 0);
  }
  return absl::OkStatus();
}

absl::StatusOr<const v1::Slice*> Download::NextSlice(Source& source) const {
  while (source.next_slice == source.frame.slices_size()) {
    if (source.frame.last()) return BrokenProtocol("an update lacks values");
    RETURN_IF_ERROR(source.call->Read(source.frame, wait_->deadline));
    source.next_slice = 0;
  }
  return &source.frame.slices(source.next_slice++);
}

}  // namespace client
}  // namespace stepwell
