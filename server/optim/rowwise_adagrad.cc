// AdaGrad with one accumulator for each row of a table, which all but halves a table's size.

#include <cmath>
#include <memory>
#include <utility>

#include "base/status_macros.h"
#include "server/optim/gradient_kernels.h"
#include "server/optim/options.h"
#include "stepwell/v1/optimizer.pb.h"

namespace stepwell::optim {
namespace {

class RowwiseAdagrad final : public SimpleOptimizer {
 public:
  explicit RowwiseAdagrad(v1::RowwiseAdagrad options) : options_(std::move(options)) {}

  SlotSpecs slots() const override {
    return {{"sum", static_cast<float>(options_.initial_accumulator_value()), /*per_row=*/true}};
  }

  bool Step(double lr, std::span<float> param, std::span<const float> grad,
            State& state) const override {
    const size_t width = state.row_width;
    size_t first = 0;
    bool finite = true;
    for (float& sum : state.Find("sum")->values->as<float>()) {
      const std::span<const float> g = grad.subspan(first, width);
      sum += static_cast<float>(SumOfSquares(g) / static_cast<double>(width));
      const double step_size = lr / (std::sqrt(double{sum}) + options_.eps());
      AddScaled(param.subspan(first, width), g, static_cast<float>(-step_size));
      finite &= std::isfinite(sum);
      first += width;
    }
    return finite && std::isfinite(SumOfSquares(param));
  }

 private:
  const v1::RowwiseAdagrad options_;
};

}  // namespace

template <>
OptimizerOr FromOptions(const v1::RowwiseAdagrad& options) {
  RETURN_IF_ERROR(CheckOptions(
      "rowwise_adagrad",
      {{"eps", options.eps(), Range::kPositive},
       {"initial_accumulator_value", options.initial_accumulator_value(), Range::kNonNegative}}));
  return std::make_unique<const RowwiseAdagrad>(options);
}

}  // namespace stepwell::optim
