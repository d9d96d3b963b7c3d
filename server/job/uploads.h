// Adding tensors or optimizer state to a model that exists. A call that fails has changed nothing.

#pragma once

#include "absl/status/status.h"
#include "server/commit/committer.h"

namespace stepwell::server {

// Checks an upload, and reserves its memory, before any of it is sent. `groups` are as in
// v1::UploadRequest.
absl::Status BeginUpload(const TensorList& upload, const Groups& groups, Committer& committer);

// Commits what the model does not have yet. Blocks.
absl::Status FinishUpload(StagedValues& values, const Groups& groups, Committer& committer);

}  // namespace stepwell::server
