// AdaGrad with one accumulator for each row of a table, which all but halves a table's size.

#include <cmath>

#include "base/status_macros.h"
#include "server/optim/gradient_kernels.h"
#include "server/optim/kernel_optimizer.h"
#include "server/optim/options.h"

namespace stepwell::optim {
namespace {

bool StepRowwiseAdagrad(const v1::RowwiseAdagrad& options, const ChunkStep& step) {
  const size_t width = step.state.row_width;
  size_t first = 0;
  bool finite = true;
  for (float& sum : step.state.Find("sum")->values->as<float>()) {
    const std::span<const float> g = step.grad.subspan(first, width);
    sum += static_cast<float>(SumOfSquares(g) / static_cast<double>(width));
    const double step_size = step.lr / (std::sqrt(double{sum}) + options.eps());
    AddScaled(step.param.subspan(first, width), g, static_cast<float>(-step_size));
    finite &= std::isfinite(sum);
    first += width;
  }
  return finite && std::isfinite(SumOfSquares(step.param));
}

}  // namespace

template <>
OptimizerOr FromOptions(const v1::RowwiseAdagrad& options) {
  RETURN_IF_ERROR(CheckOptions(options, {{"eps", kPositive}}));
  const auto initial = static_cast<float>(options.initial_accumulator_value());
  return WithKernel(options, {StepRowwiseAdagrad, {{"sum", initial, /*per_row=*/true}}});
}

}  // namespace stepwell::optim
