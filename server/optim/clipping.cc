#include "server/optim/clipping.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "server/optim/options.h"

namespace stepwell::optim {
namespace {

// The 1e-6 is PyTorch's, where Burn adds the smallest normal float. Journals and released results
// depend on it, so it serves for both.
float ScaleFor(double norm, double limit) {
  return static_cast<float>(std::min(1.0, limit / (norm + 1e-6)));
}

absl::Status CheckLimit(const char* name, double limit) {
  return CheckOptions("clip", {{name, limit, kPositive}});
}

}  // namespace

absl::Status ValidateClip(const v1::Clip& clip) {
  if (clip.has_norm()) return CheckLimit("norm", clip.norm());
  if (clip.has_tensor_norm()) return CheckLimit("tensor_norm", clip.tensor_norm());
  if (clip.has_value()) return CheckLimit("value", clip.value());
  return absl::OkStatus();
}

double GlobalNorm(std::span<const double> sums_of_squares) {
  return std::sqrt(std::accumulate(sums_of_squares.begin(), sums_of_squares.end(), 0.0));
}

std::vector<float> ClipScales(const v1::Clip& clip, std::span<const double> sums_of_squares) {
  std::vector<float> scales;
  if (clip.has_norm()) {
    scales.assign(sums_of_squares.size(), ScaleFor(GlobalNorm(sums_of_squares), clip.norm()));
  } else if (clip.has_tensor_norm()) {
    scales.reserve(sums_of_squares.size());
    for (const double sum : sums_of_squares) {
      scales.push_back(ScaleFor(std::sqrt(sum), clip.tensor_norm()));
    }
  }
  return scales;
}

}  // namespace stepwell::optim
