#include "server/job/gradient_edits.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "base/errors.h"
#include "proto/error_detail.h"

namespace stepwell::server {
namespace {

// Whether two measured numbers differ by more than float32's rounding explains. False if either is
// NaN.
bool DifferBeyondRounding(double a, double b) {
  constexpr double kTolerance = 2e-5;
  return std::abs(a - b) > kTolerance * std::max(std::abs(a), std::abs(b));
}

absl::Status EditsDiffer(const std::string& tensor) {
  return WithDetail(InvalidArgument("the workers clipped or changed their own gradients, which is ",
                                    "not the same as changing the mean; clip on the server"),
                    v1::ErrorDetail::REASON_GRADIENT_EDITS_DIFFER, tensor);
}

}  // namespace

absl::Status CheckGradientEdits(std::span<const v1::Push* const> pushes, const TensorList& tensors,
                                double mean_norm) {
  std::vector<const v1::GradientEdits*> edits;
  for (const v1::Push* push : pushes) {
    if (!push->skip() && push->has_gradient_edits()) edits.push_back(&push->gradient_edits());
  }
  if (edits.size() < 2) return absl::OkStatus();

  std::vector<float> agreed(tensors.size(), std::numeric_limits<float>::quiet_NaN());
  for (const v1::GradientEdits* each : edits) {
    for (int index = 0; index < std::min<ptrdiff_t>(each->factors_size(), std::ssize(agreed));
         ++index) {
      const float factor = each->factors(index);
      if (DifferBeyondRounding(factor, agreed[index])) return EditsDiffer(tensors[index].name());
      if (std::isnan(agreed[index])) agreed[index] = factor;
    }
  }
  const double norm = edits.front()->norm();
  const auto has_that_norm = [&](const v1::GradientEdits* each) {
    return !DifferBeyondRounding(each->norm(), norm);
  };
  const bool clipped = norm > 0 && std::ranges::all_of(edits, has_that_norm) &&
                       DifferBeyondRounding(norm, mean_norm);
  return clipped ? EditsDiffer("") : absl::OkStatus();
}

}  // namespace stepwell::server
