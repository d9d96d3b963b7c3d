// AdaGrad with one accumulator for each row of a table, which all but halves a table's size.

#include <cmath>

#include "server/optim/gradient_kernels.h"
#include "server/optim/kernel_optimizer.h"

namespace stepwell::optim {
namespace {

bool StepRowwiseAdagrad(const v1::RowwiseAdagrad& options, double lr, std::span<float> param,
                        std::span<const float> grad, State& state) {
  const size_t width = state.row_width;
  size_t first = 0;
  bool finite = true;
  for (float& sum : state.Find("sum")->values->as<float>()) {
    const std::span<const float> g = grad.subspan(first, width);
    sum += static_cast<float>(SumOfSquares(g) / static_cast<double>(width));
    const double step_size = lr / (std::sqrt(double{sum}) + options.eps());
    AddScaled(param.subspan(first, width), g, static_cast<float>(-step_size));
    finite &= std::isfinite(sum);
    first += width;
  }
  return finite && std::isfinite(SumOfSquares(param));
}

}  // namespace

template <>
OptimizerOr FromOptions(const v1::RowwiseAdagrad& options) {
  RETURN_IF_ERROR(CheckOptions(
      "rowwise_adagrad",
      {{"eps", options.eps(), kPositive},
       {"initial_accumulator_value", options.initial_accumulator_value(), kNonNegative}}));
  const auto initial = static_cast<float>(options.initial_accumulator_value());
  return WithKernel(options, {{"sum", initial, /*per_row=*/true}}, StepRowwiseAdagrad);
}

}  // namespace stepwell::optim
