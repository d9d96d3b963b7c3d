// LAMB (You and others, 2020), as in Burn's Lamb: Adam's step, scaled so that its norm is the
// learning rate times the parameter's.

#define HWY_TARGET_INCLUDE "server/optim/lamb.cc"
#include "server/optim/optimizer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

// The step before it is scaled.
class Direction {
 public:
  Direction(const v1::Lamb& options, uint64_t steps)
      : m_correction_(static_cast<float>(1 / BiasCorrection(options.beta1(), steps))),
        v_correction_(static_cast<float>(1 / std::sqrt(BiasCorrection(options.beta2(), steps)))),
        eps_(static_cast<float>(options.eps())),
        weight_decay_(static_cast<float>(options.weight_decay())) {}

  template <class V>
  HWY_INLINE V Of(V p, V m, V v) const {
    return m_correction_ * m / (v_correction_ * hn::Sqrt(v) + eps_) + weight_decay_ * p;
  }

 private:
  float m_correction_;
  float v_correction_;
  float eps_;
  float weight_decay_;
};

class Lamb final : public WholeTensorOptimizer {
 public:
  explicit Lamb(v1::Lamb options) : options_(std::move(options)) {}

  SlotSpecs slots(size_t /*rank*/) const override { return {{"exp_avg"}, {"exp_avg_sq"}}; }

  // The directions are worked out twice, which is quicker than keeping them for a large tensor.
  bool Step(double lr, WholeTensor& tensor) const override {
    const Direction direction(options_, tensor.steps());
    ChunkSum param_squares(tensor);
    ChunkSum direction_squares(tensor);
    const bool finite = tensor.ForEachChunk([&](const ChunkStep& step, uint64_t first) HWY_ATTR {
      std::vector<float> directions(step.param.begin(), step.param.end());
      param_squares.AddSquares(first, directions);
      const bool moments_are_finite = UpdateMoments(direction, step, directions);
      direction_squares.AddSquares(first, directions);
      return moments_are_finite;
    });

    const double param_square = param_squares.total();
    const double direction_square = direction_squares.total();
    const bool trusts = options_.use_trust_ratio() && param_square > 0 && direction_square > 0;
    const auto step_size =
        static_cast<float>(trusts ? lr * std::sqrt(param_square / direction_square) : lr);
    return tensor.ForEachChunk([&](const ChunkStep& step, uint64_t /*first*/) HWY_ATTR {
      const float* exp_avg = step.slot("exp_avg");
      const float* exp_avg_sq = step.slot("exp_avg_sq");
      return ApplyRule(step, [=](auto slots, auto p, auto /*g*/) HWY_ATTR {
        return p - step_size * direction.Of(p, slots.Load(exp_avg), slots.Load(exp_avg_sq));
      });
    }) && finite;
  }

 private:
  // Also turns `values`, a copy of the parameter's, into their directions.
  bool UpdateMoments(const Direction& direction, const ChunkStep& step,
                     std::span<float> values) const {
    const Objective objective(options_.maximize(), /*weight_decay=*/0);
    const MovingAverage first(options_.beta1());
    const MovingAverage second(options_.beta2());
    float* exp_avg = step.slot("exp_avg");
    float* exp_avg_sq = step.slot("exp_avg_sq");
    return ApplyRule(step.Into(values), [=](auto slots, auto p, auto g) HWY_ATTR {
      g = objective.Gradient(p, g);
      const auto m = first.Of(slots.Load(exp_avg), g);
      const auto v = second.OfSquare(slots.Load(exp_avg_sq), g);
      slots.Store(exp_avg, m);
      slots.Store(exp_avg_sq, v);
      return direction.Of(p, m, v);
    });
  }

  const v1::Lamb options_;
};

OptimizerOr Make(const v1::Lamb& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  return std::make_unique<Lamb>(options);
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::Lamb);
