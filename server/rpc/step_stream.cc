#include "server/rpc/step_stream.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"
#include "server/net/descriptor_budget.h"
#include "server/rpc/frame_sinks.h"

namespace stepwell::server {
namespace {

// A smaller model's values ride along in gRPC's messages for less than a second copy would cost.
constexpr uint64_t kLeastShared = uint64_t{64} << 10;

// Small slots stay in cache, and large ones take fewer messages, so the client chooses within
// these. There are enough of them for one side to fill while the other empties.
constexpr uint64_t kSmallestSlot = uint64_t{1} << 20;
constexpr uint64_t kLargestSlot = uint64_t{8} << 20;
constexpr uint64_t kMostSlots = 4;
// What a push is taken to have, if the model has tables.
constexpr uint64_t kUsualRowBytes = 3 * kSmallestSlot;

bool MayKeep(uint32_t descriptor) {
  return MayKeepDescriptor(static_cast<int>(descriptor), DescriptorUse::kConnection);
}

}  // namespace

absl::Status StepStream::Serve(v1::StepRequest& frame) {
  for (bool more = true; more;) {
    if (frame.want_shared_memory()) {
      RETURN_IF_ERROR(OfferSharedMemory(frame));
    } else if (frame.use_pipes()) {
      if (!offered_pipes_) return InvalidArgument("this stream has not been offered pipes");
      stream_.UsePipes(std::move(offered_pipes_));
      piped_ = true;
    } else if (!frame.claim().empty()) {
      ASSIGN_OR_RETURN(Reading reading, target_.Fetch(frame.claim()));
      RETURN_IF_ERROR(Send(std::move(reading)));
    } else if (!frame.released()) {  // Those that the last update did not need to wait for.
      RETURN_IF_ERROR(Stage(frame));
      if (frame.has_push()) RETURN_IF_ERROR(Answer(frame));
    }
    ASSIGN_OR_RETURN(more, in_push_ && !ring_ ? stream_.ReadInTurn(frame) : stream_.Read(frame));
  }
  if (!in_push_) return absl::OkStatus();
  if (values_) RETURN_IF_ERROR(values_->Finish());
  return InvalidArgument("the stream ended in the middle of a push, which was dropped; set `push` ",
                         "on a push's last frame");
}

absl::Status StepStream::OfferSharedMemory(const v1::StepRequest& request) {
  ASSIGN_OR_RETURN(const auto empty_push, target_.BeginPush());
  uint64_t bytes = 0;
  if (empty_push) {
    for (const v1::Tensor& tensor : empty_push->tensors().all()) bytes += ByteCount(tensor);
  }
  // Pipes make any model quicker, but where memory is tight its tensors need it more.
  const bool worthwhile = bytes >= kLeastShared || (request.want_pipes() && !stream_.is_tight());
  if (empty_push && !empty_push->tensors().tables().empty()) bytes += kUsualRowBytes;
  const uint64_t wanted = std::min(request.preferred_slot_bytes(), bytes / kMostSlots);
  const uint64_t slot_bytes =
      std::clamp(wanted / kSmallestSlot * kSmallestSlot, kSmallestSlot, kLargestSlot);
  const uint64_t slots = std::min(bytes / slot_bytes + 1, kMostSlots);
  const bool first = !ring_;
  if (first && empty_push && worthwhile) {
    auto share = workspace_.ring_share.TryReserve(slots * slot_bytes);
    MemoryBudget::Reservation memory(workspace_.budget);
    auto ring = SharedRing::Create(slots, slot_bytes);
    if (share && ring.ok() && MayKeep((*ring)->offer().descriptor_number()) &&
        memory.TryGrowIntoSpare(slots * slot_bytes)) {
      ring_share_ = *std::move(share);
      ring_memory_ = std::move(memory);
      ring_ = *std::move(ring);
    }
  }

  v1::Update answer;
  v1::SharedMemory& offer = *answer.mutable_shared_memory();
  if (ring_) offer = ring_->offer();
  if (first && ring_ && request.want_pipes()) {
    auto pipes = MessagePipes::Create(offer);
    if (pipes.ok() && MayKeep(std::max(offer.requests().descriptor_number(),
                                       offer.updates().descriptor_number()))) {
      offered_pipes_ = *std::move(pipes);
    } else {
      offer = ring_->offer();
    }
  }
  return stream_.Write(answer);
}

absl::Status StepStream::Stage(const v1::StepRequest& frame) {
  if (!std::exchange(in_push_, true)) {
    ASSIGN_OR_RETURN(values_, target_.BeginPush());
  }
  if (frame.has_shared()) {
    if (!ring_) return InvalidArgument("a frame refers to shared memory, and this stream has none");
    ASSIGN_OR_RETURN(const std::span<const std::byte> data, ring_->Find(frame.shared()));
    stream_.payload() = Payload(data);
  }
  if (values_) RETURN_IF_ERROR(stream_.Stage(frame.slices(), *values_));
  if (!frame.has_shared() || frame.has_push()) return absl::OkStatus();
  v1::Update release;
  release.set_released(true);
  return stream_.Write(release);
}

absl::Status StepStream::Answer(v1::StepRequest& last_frame) {
  offered_pipes_.reset();
  if (ring_ && !piped_ && !last_frame.has_shared()) {  // The client could not attach.
    ring_.reset();
    ring_memory_.ShrinkTo(0);
    ring_share_.ShrinkTo(0);
  }
  in_push_ = false;
  encoding_ = last_frame.push().encoding();
  Waiter waiter = stream_.MakeWaiter<v1::Update>();
  ASSIGN_OR_RETURN(std::optional<Reading> reading,
                   target_.Push(std::move(*last_frame.mutable_push()), std::move(values_), waiter));
  if (reading) return Send(*std::move(reading));
  v1::Update staged;
  staged.set_staged(true);
  return stream_.Write(staged);
}

absl::Status StepStream::Send(Reading reading) {
  if (!ring_) return stream_.Send(std::move(reading), encoding_);
  SharedSink sink(stream_, *ring_);
  return stream_.Send(std::move(reading), encoding_, sink);
}

}  // namespace stepwell::server
