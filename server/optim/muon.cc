// Muon (Jordan and others, 2024), as in torch.optim.Muon: momentum, made nearly orthogonal by a
// Newton-Schulz iteration.

#include "server/optim/matrix.h"

#define HWY_TARGET_INCLUDE "server/optim/muon.cc"
#include "server/optim/optimizer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

class Muon final : public WholeTensorOptimizer {
 public:
  explicit Muon(v1::Muon options) : options_(std::move(options)) {}

  SlotSpecs slots(size_t /*rank*/) const override { return {{"momentum_buffer"}}; }

  absl::Status CheckShape(std::span<const uint64_t> shape) const override {
    if (shape.size() == 2) return absl::OkStatus();
    return InvalidArgument("muon steps only matrices; put the other parameters in a group with ",
                           "another optimizer, such as AdamW");
  }

  uint64_t ScratchBytes(std::span<const uint64_t> shape) const override {
    const uint64_t side = std::min(shape[0], shape[1]);
    return 2 * (shape[0] * shape[1] + side * side) * sizeof(float);
  }

  bool Step(double lr, WholeTensor& tensor) const override {
    Matrix update(tensor.shape()[0], tensor.shape()[1]);
    const auto part = [&](const ChunkStep& step, uint64_t first) {
      return update.values().subspan(first, step.param.size());
    };
    ChunkSum squares(tensor);
    const bool finite = tensor.ForEachChunk([&](const ChunkStep& step, uint64_t first) HWY_ATTR {
      std::ranges::fill(part(step, first), 0);
      const bool momentum_is_finite = UpdateMomentum(step.Into(part(step, first)));
      squares.AddSquares(first, part(step, first));
      return momentum_is_finite;
    });
    const double norm = std::max(std::sqrt(squares.total()), options_.eps());
    Scale(update.values(), static_cast<float>(std::min<double>(1 / norm, FLT_MAX)));
    Orthogonalize(update, tensor.for_each());

    const auto step_size = static_cast<float>(lr * RateFactor(update));
    const auto shrink = static_cast<float>(1 - lr * options_.weight_decay());
    return tensor.ForEachChunk([&](const ChunkStep& step, uint64_t first) HWY_ATTR {
      const float* direction = part(step, first).data();
      return ApplyRule(step, [=](auto slots, auto p, auto /*g*/) HWY_ATTR {
        return shrink * p - step_size * slots.Load(direction);
      });
    }) && finite;
  }

 private:
  // Leaves what is to be orthogonalized in the parameter's place.
  bool UpdateMomentum(const ChunkStep& step) const {
    const auto momentum = static_cast<float>(options_.momentum());
    const bool nesterov = options_.nesterov();
    const bool sums = options_.sgd_momentum();
    const double dampening = step.IsFresh("momentum_buffer") ? 0 : options_.dampening();
    const auto into_buffer = static_cast<float>(1 - (sums ? dampening : options_.momentum()));
    const auto into_update = static_cast<float>(sums ? 1 : 1 - options_.momentum());
    float* buffer = step.slot("momentum_buffer");
    return ApplyRule(step, [=](auto slots, auto /*p*/, auto g) HWY_ATTR {
      const auto m = momentum * slots.Load(buffer) + into_buffer * g;
      slots.Store(buffer, m);
      return nesterov ? momentum * m + into_update * g : m;
    });
  }

  // Each step sets x to (a + b G + c G^2) x, where G is x x^T. A tall x is multiplied from the
  // right instead, with x^T x for G, which comes to the same with smaller matrices.
  void Orthogonalize(Matrix& x, ForEachIndex for_each) const {
    const bool tall = x.rows() > x.columns();
    const size_t side = std::min(x.rows(), x.columns());
    Matrix gram(side, side);
    Matrix factor(side, side);
    Matrix next(x.rows(), x.columns());
    for (int step = 0; step < options_.ns_steps(); ++step) {
      MultiplyByTranspose(tall ? x.transposed() : x.view(), gram, for_each);
      MultiplyByTranspose(gram.transposed(), factor, for_each);
      Scale(factor.values(), static_cast<float>(options_.ns_c()));
      AddScaled(factor.values(), gram.values(), static_cast<float>(options_.ns_b()));
      for (size_t i = 0; i < side; ++i) factor.at(i, i) += static_cast<float>(options_.ns_a());
      Multiply(tall ? x.view() : factor.view(), tall ? factor.view() : x.view(), next, for_each);
      std::swap(x, next);
    }
  }

  double RateFactor(const Matrix& matrix) const {
    const auto rows = static_cast<double>(matrix.rows());
    const auto columns = static_cast<double>(matrix.columns());
    if (options_.match_rms_adamw()) return 0.2 * std::sqrt(std::max(rows, columns));
    return std::sqrt(std::max(rows / columns, options_.spectral_unclamped() ? 0.0 : 1.0));
  }

  const v1::Muon options_;
};

OptimizerOr Make(const v1::Muon& options) {
  RETURN_IF_ERROR(CheckOptions(options, {{"ns_a", kFinite},
                                         {"ns_b", kFinite},
                                         {"ns_c", kFinite},
                                         {"ns_steps", {0, 99, "in [0, 99]"}},
                                         {"dampening", kUpToOne}}));
  if (options.ns_steps() != std::floor(options.ns_steps())) {
    return InvalidArgument("muon.ns_steps is ", options.ns_steps(), ", but must be a whole number");
  }
  if (options.match_rms_adamw() && options.spectral_unclamped()) {
    return InvalidArgument("muon has both match_rms_adamw and spectral_unclamped; choose one");
  }
  return std::make_unique<Muon>(options);
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::Muon);
