#pragma once

#include <span>

#include "absl/status/status.h"
#include "server/partition/tensor_list.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// InvalidArgument unless what the workers of a Sync round did to their own gradients comes to the
// same as doing it to the mean, whose norm is `mean_norm`. See v1::GradientEdits.
absl::Status CheckGradientEdits(std::span<const v1::Push* const> pushes, const TensorList& tensors,
                                double mean_norm);

}  // namespace stepwell::server
