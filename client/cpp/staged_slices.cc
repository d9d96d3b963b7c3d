#include "client/cpp/staged_slices.h"

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "client/cpp/call.h"
#include "proto/delta.h"
#include "proto/read_elements.h"
#include "proto/tensors.h"
#include "tensor/casts.h"

namespace stepwell {
inline namespace client {

void StoreElements(Payload& data, DType sent, DType held, std::span<std::byte> target) {
  if (sent == held) {
    data.Read(target);
  } else {
    ReadElements(data, sent, target);
  }
}

absl::Status StagedSlices::Add(const v1::Slice& slice, Payload& data, DType held,
                               std::span<std::byte> target) {
  Staged staged = {target, held, FromProto(slice.dtype()), slice.count(),
                   slice.encoded_bytes() > 0};
  const size_t width = ElementBytes(staged.sent);
  staged.bytes.resize(staged.is_delta ? slice.encoded_bytes() : staged.count * width);
  data.Read(staged.bytes);
  if (staged.is_delta) {
    const absl::StatusOr<Delta> delta = Delta::Parse(staged.bytes, width, staged.count);
    if (!delta.ok()) return BrokenProtocol(delta.status().message());
    const std::span<std::byte> trial = CopyAsSent(staged);
    fits_ = fits_ && delta->ApplyTo({&trial, 1});
    if (!delta->Touches(0, staged.count)) return absl::OkStatus();
  }
  staged_.push_back(std::move(staged));
  return absl::OkStatus();
}

void StagedSlices::Apply() {
  for (const Staged& staged : staged_) {
    std::span<const std::byte> elements = staged.bytes;
    if (staged.is_delta) {
      // It is parsed again, because a parsed delta can be many times the size of its elements.
      const auto delta = Delta::Parse(staged.bytes, ElementBytes(staged.sent), staged.count);
      const bool in_place = staged.sent == staged.held;
      const std::span<std::byte> base = in_place ? staged.target : CopyAsSent(staged);
      STEPWELL_CHECK(delta.ok() && delta->ApplyTo({&base, 1}));
      if (in_place) continue;
      elements = base;
    }
    Payload data(elements);
    StoreElements(data, staged.sent, staged.held, staged.target);
  }
}

std::span<std::byte> StagedSlices::CopyAsSent(const Staged& staged) {
  scratch_.resize(staged.count * ElementBytes(staged.sent));
  if (staged.sent == staged.held) {
    std::ranges::copy(staged.target, scratch_.begin());
  } else {
    EncodeFloats({reinterpret_cast<const float*>(staged.target.data()), staged.count}, staged.sent,
                 scratch_);
  }
  return scratch_;
}

}  // namespace client
}  // namespace stepwell
