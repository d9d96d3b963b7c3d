#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/model/registry.h"
#include "server/rpc/frame_stream.h"

namespace stepwell::server {

// What each call of stepwell.v1.ParameterServer does; service.proto has their contracts. Errors
// name the model and the worker. Thread-safe; every call runs on its own thread, and may block.
class Handlers {
 public:
  Handlers(Registry& registry, Observer& observer) : registry_(registry), observer_(observer) {}

  absl::Status Open(FrameStream& stream);
  absl::Status Step(FrameStream& stream);
  absl::Status Pull(FrameStream& stream);
  absl::Status Upload(FrameStream& stream);

  absl::StatusOr<v1::CloseResponse> Close(const v1::CloseRequest& request);
  absl::StatusOr<v1::GetStatusResponse> GetStatus(const v1::GetStatusRequest& request);
  absl::StatusOr<v1::Checkpoint> CreateCheckpoint(const v1::CreateCheckpointRequest& request);
  absl::StatusOr<v1::ListCheckpointsResponse> ListCheckpoints(
      const v1::ListCheckpointsRequest& request);
  absl::StatusOr<v1::DeleteCheckpointResponse> DeleteCheckpoint(
      const v1::DeleteCheckpointRequest& request);
  absl::StatusOr<v1::RestoreResponse> Restore(const v1::RestoreRequest& request);
  absl::StatusOr<v1::DeleteResponse> Delete(const v1::DeleteRequest& request);

 private:
  absl::Status ServePull(FrameStream& stream, const v1::PullRequest& request);
  absl::Status ServeUpload(FrameStream& stream, const v1::UploadRequest& request);

  Registry& registry_;
  Observer& observer_;
};

}  // namespace stepwell::server
