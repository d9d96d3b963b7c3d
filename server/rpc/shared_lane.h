#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/shared_ring.h"
#include "server/rpc/frame_sinks.h"
#include "server/rpc/frame_stream.h"

namespace stepwell::server {

// The shared memory and the pipes of one Step or Lookup stream, if its client asks for them and
// gets them. v1::SharedMemory has the rules. A Request is that stream's kind of message.
class SharedLane {
 public:
  // About how much data each request or answer has. 0 if the stream is to get no memory.
  using UsualBytes = absl::FunctionRef<absl::StatusOr<uint64_t>()>;

  // The memory is charged to `workspace`.
  SharedLane(FrameStream& stream, Workspace& workspace) : stream_(stream), workspace_(workspace) {}

  bool has_memory() const { return ring_ != nullptr; }

  // Handles `message` if it is about shared memory or pipes and carries no frame. Returns whether
  // it was.
  template <typename Request>
  absl::StatusOr<bool> Negotiate(const Request& message, UsualBytes usual_bytes) {
    if (message.want_shared_memory()) {
      ASSIGN_OR_RETURN(const uint64_t bytes, usual_bytes());
      RETURN_IF_ERROR(Offer(bytes, message.want_pipes(), message.preferred_slot_bytes()));
    } else if (message.use_pipes()) {
      RETURN_IF_ERROR(UsePipes());
    }
    // A release can arrive here after the end of its update, and is then ignored.
    return message.want_shared_memory() || message.use_pipes() || message.released();
  }

  // Passes a frame's data to `consume`, from the message or from shared memory. `last` says whether
  // the frame ends its request.
  template <typename Request>
  absl::Status Receive(const Request& frame, bool last,
                       absl::FunctionRef<absl::Status(Payload&)> consume) {
    return Receive(frame.has_shared() ? &frame.shared() : nullptr, last, consume);
  }

  template <typename Request>
  absl::Status Send(Reading reading, const v1::Encoding& encoding) {
    if (!ring_) return stream_.Send(std::move(reading), encoding);
    SharedSink<Request> sink(stream_, *ring_);
    return stream_.Send(std::move(reading), encoding, sink);
  }

 private:
  absl::Status Offer(uint64_t bytes, bool want_pipes, uint64_t preferred_slot_bytes);
  absl::Status UsePipes();
  absl::Status Receive(const v1::SharedData* shared, bool last,
                       absl::FunctionRef<absl::Status(Payload&)> consume);

  FrameStream& stream_;
  Workspace& workspace_;
  MemoryBudget::Reservation ring_memory_;
  MemoryBudget::Reservation ring_share_;
  std::unique_ptr<SharedRing> ring_;
  std::unique_ptr<MessagePipes> offered_pipes_;
  bool piped_ = false;
};

}  // namespace stepwell::server
