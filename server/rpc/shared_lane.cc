#include "server/rpc/shared_lane.h"

#include <algorithm>

#include "server/net/descriptor_budget.h"

namespace stepwell::server {
namespace {

// Below this size, sending data in gRPC's messages costs less than copying it through shared
// memory.
constexpr uint64_t kLeastShared = uint64_t{64} << 10;

// Small slots stay in cache, and large ones take fewer messages, so the client chooses a size
// within these bounds. There are enough slots for one side to fill while the other empties.
constexpr uint64_t kSmallestSlot = uint64_t{1} << 20;
constexpr uint64_t kLargestSlot = uint64_t{8} << 20;
constexpr uint64_t kMostSlots = 4;

bool MayKeep(uint32_t descriptor) {
  return MayKeepDescriptor(static_cast<int>(descriptor), DescriptorUse::kConnection);
}

}  // namespace

absl::Status SharedLane::Offer(uint64_t bytes, bool want_pipes, uint64_t preferred_slot_bytes) {
  // Pipes speed up even a small model. But they come with a ring, and when memory is tight the
  // tensors need that memory more.
  const bool worthwhile = bytes >= kLeastShared || (want_pipes && !stream_.is_tight());
  const uint64_t wanted = std::min(preferred_slot_bytes, bytes / kMostSlots);
  const uint64_t slot_bytes =
      std::clamp(wanted / kSmallestSlot * kSmallestSlot, kSmallestSlot, kLargestSlot);
  const uint64_t slots = std::min(bytes / slot_bytes + 1, kMostSlots);
  const bool first = !ring_;
  if (first && bytes > 0 && worthwhile) {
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
  if (first && ring_ && want_pipes) {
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

absl::Status SharedLane::UsePipes() {
  if (!offered_pipes_) return InvalidArgument("this stream has not been offered pipes");
  stream_.UsePipes(std::move(offered_pipes_));
  piped_ = true;
  return absl::OkStatus();
}

absl::Status SharedLane::Receive(const v1::SharedData* shared, bool last,
                                 absl::FunctionRef<absl::Status(Payload&)> consume) {
  if (shared != nullptr) {
    if (!ring_) return InvalidArgument("a frame refers to shared memory, and this stream has none");
    ASSIGN_OR_RETURN(const std::span<const std::byte> data, ring_->Find(*shared));
    stream_.payload() = Payload(data);
  }
  RETURN_IF_ERROR(stream_.Consume(consume));
  if (last) offered_pipes_.reset();
  if (last && ring_ && !piped_ && shared == nullptr) {  // The client could not attach.
    ring_.reset();
    ring_memory_.ShrinkTo(0);
    ring_share_.ShrinkTo(0);
  }
  if (last || shared == nullptr) return absl::OkStatus();
  v1::Update release;
  release.set_released(true);
  return stream_.Write(release);
}

}  // namespace stepwell::server
