#pragma once

#include <span>
#include <vector>

#include "absl/status/status.h"
#include "stepwell/v1/optimizer.pb.h"

namespace stepwell::optim {

// InvalidArgument unless the limit, if there is one, is positive and finite as a float32.
absl::Status ValidateClip(const v1::Clip& clip);

// The L2 norm over all tensors, given each one's sum of squares. Adds them in order.
double GlobalNorm(std::span<const double> sums_of_squares);

// The factor for each tensor's gradient under clipping by norm, min(1, limit / (norm + 1e-6)) as in
// PyTorch. Empty if `clip` is not by norm.
std::vector<float> ClipScales(const v1::Clip& clip, std::span<const double> sums_of_squares);

}  // namespace stepwell::optim
