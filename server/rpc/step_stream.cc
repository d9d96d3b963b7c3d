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

// A smaller model's values ride along in a message for less than a second copy would cost.
constexpr uint64_t kLeastShared = uint64_t{64} << 10;

// Small slots stay in cache, and large ones take fewer messages, so the client chooses within
// these. There are enough of them for one side to fill while the other empties.
constexpr uint64_t kSmallestSlot = uint64_t{1} << 20;
constexpr uint64_t kLargestSlot = uint64_t{8} << 20;
constexpr uint64_t kMostSlots = 4;

bool MayKeep(const SharedRing& ring) {
  const auto descriptor = static_cast<int>(ring.offer().descriptor_number());
  return MayKeepDescriptor(descriptor, DescriptorUse::kConnection);
}

}  // namespace

absl::Status StepStream::Serve(v1::StepRequest& frame) {
  for (bool more = true; more;) {
    if (frame.want_shared_memory()) {
      RETURN_IF_ERROR(OfferSharedMemory(frame.preferred_slot_bytes()));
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

absl::Status StepStream::OfferSharedMemory(uint64_t preferred_slot_bytes) {
  ASSIGN_OR_RETURN(const auto empty_push, target_.BeginPush());
  uint64_t bytes = 0;
  if (empty_push) {
    for (const v1::Tensor& tensor : empty_push->tensors().all()) bytes += ByteCount(tensor);
  }
  const uint64_t slot_bytes = std::clamp(
      std::min(preferred_slot_bytes, bytes + kSmallestSlot) / kSmallestSlot * kSmallestSlot,
      kSmallestSlot, kLargestSlot);
  const uint64_t slots = std::min(bytes / slot_bytes + 1, kMostSlots);

  if (!ring_ && bytes >= kLeastShared) {
    auto share = workspace_.ring_share.TryReserve(slots * slot_bytes);
    MemoryBudget::Reservation memory(workspace_.budget);
    auto ring = SharedRing::Create(slots, slot_bytes);
    if (share && ring.ok() && MayKeep(**ring) && memory.TryGrowIntoSpare(slots * slot_bytes)) {
      ring_share_ = *std::move(share);
      ring_memory_ = std::move(memory);
      ring_ = *std::move(ring);
    }
  }
  v1::Update answer;
  *answer.mutable_shared_memory() = ring_ ? ring_->offer() : v1::SharedMemory();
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
  if (ring_ && !last_frame.has_shared()) {  // The client could not attach.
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
