#pragma once

#include <memory>

#include "absl/status/status.h"
#include "proto/shared_ring.h"
#include "server/model/model.h"
#include "server/rpc/frame_stream.h"

namespace stepwell::server {

// One worker's Step call: pushes in, and updates out.
class StepStream {
 public:
  // Any shared memory is charged to `workspace`.
  StepStream(FrameStream& stream, Model& model, const v1::Session& session, Workspace& workspace)
      : stream_(stream), model_(model), session_(session), workspace_(workspace) {}

  // Serves pushes until the client has no more. `frame` is the stream's first message.
  absl::Status Serve(v1::StepRequest& frame);

 private:
  absl::Status OfferSharedMemory(uint64_t preferred_slot_bytes);
  absl::Status Stage(const v1::StepRequest& frame);
  absl::Status Answer(v1::StepRequest& last_frame);

  FrameStream& stream_;
  Model& model_;
  const v1::Session& session_;
  Workspace& workspace_;
  std::unique_ptr<StagedValues> values_;  // Of the push under way.
  MemoryBudget::Reservation ring_memory_;
  MemoryBudget::Reservation ring_share_;
  std::unique_ptr<SharedRing> ring_;
};

}  // namespace stepwell::server
