// Adafactor (Shazeer and Stern, 2018), as in torch.optim.Adafactor. A parameter of two or more
// dimensions is a stack of matrices, and keeps the mean squared gradient of each row and column.

#define HWY_TARGET_INCLUDE "server/optim/adafactor.cc"
#include "server/optim/optimizer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

// The variances of such a parameter.
class Factors {
 public:
  explicit Factors(std::span<const uint64_t> shape)
      : height_(shape[shape.size() - 2]), width_(shape.back()) {}

  // Moves the slots towards this step's means by `weight`. Returns false if one is not finite.
  bool Update(const v1::Adafactor& options, double weight, WholeTensor& tensor) {
    rows_ = tensor.ReadSlot("row_var");
    columns_ = tensor.ReadSlot("col_var");
    std::vector<double> row_sums(rows_.size());
    std::vector<double> column_sums(columns_.size());
    tensor.ForEachChunkInOrder([&](const ChunkStep& step, uint64_t first) HWY_ATTR {
      ForEachRun(first, step.grad.size(), [&](const Run& run) HWY_ATTR {
        const std::span<const float> grad = step.grad.subspan(run.offset, run.count);
        row_sums[run.row] += SumOfSquares(grad);
        AddSquares(grad, &column_sums[run.column]);
      });
      return true;
    });
    const auto blend = [&](std::span<float> means, std::span<const double> sums, uint64_t count) {
      for (size_t i = 0; i < means.size(); ++i) {
        const double mean = sums[i] / static_cast<double>(count) + options.square_eps();
        means[i] = static_cast<float>(means[i] + weight * (mean - means[i]));
      }
      return std::isfinite(SumOfSquares(means));
    };
    const bool rows_are_finite = blend(rows_, row_sums, width_);
    const bool columns_are_finite = blend(columns_, column_sums, height_);
    tensor.WriteSlot("row_var", rows_);
    tensor.WriteSlot("col_var", columns_);
    Invert(options.eps1());
    return rows_are_finite && columns_are_finite;
  }

  // After that: one over the root of the variance, for the elements from `first` on.
  void Expand(uint64_t first, std::span<float> scales) const {
    ForEachRun(first, scales.size(), [&](const Run& run) HWY_ATTR {
      ForEachPosition(run.count, [&](auto at) HWY_ATTR {
        at.Store(&scales[run.offset], rows_[run.row] * at.Load(&columns_[run.column]));
      });
    });
  }

 private:
  // Elements of one chunk that are in one row.
  struct Run {
    size_t offset;  // In the chunk.
    size_t count;
    uint64_t row;     // In "row_var".
    uint64_t column;  // Of the first, in "col_var".
  };

  template <class Visit>
  HWY_INLINE void ForEachRun(uint64_t first, size_t count, Visit visit) const {
    uint64_t row = first / width_;
    uint64_t column = first % width_;
    for (size_t offset = 0; offset < count; ++row, column = 0) {
      const size_t length = std::min<uint64_t>(width_ - column, count - offset);
      visit(Run{offset, length, row, row / height_ * width_ + column});
      offset += length;
    }
  }

  static HWY_INLINE void AddSquares(std::span<const float> values, double* sums) {
    const hn::ScalableTag<double> d;
    size_t i = 0;
    for (; i + hn::Lanes(d) <= values.size(); i += hn::Lanes(d)) {
      const auto wide = hn::PromoteTo(d, hn::LoadU(hn::Rebind<float, decltype(d)>(), &values[i]));
      hn::StoreU(hn::LoadU(d, sums + i) + wide * wide, d, sums + i);
    }
    for (; i < values.size(); ++i) sums[i] += double{values[i]} * values[i];
  }

  // An element's variance is its row's times its column's, over the mean of the rows'. The roots
  // are taken first, since that product can be too small for a float.
  void Invert(double least_mean) {
    for (size_t start = 0; start < rows_.size(); start += height_) {
      const std::span<float> rows = std::span(rows_).subspan(start, height_);
      double sum = 0;
      for (const float row : rows) sum += row;
      const double mean = std::max(sum / static_cast<double>(height_), least_mean);
      for (float& row : rows) row = static_cast<float>(std::sqrt(mean / row));
    }
    for (float& column : columns_) column = static_cast<float>(1 / std::sqrt(double{column}));
  }

  uint64_t height_;
  uint64_t width_;
  std::vector<float> rows_;
  std::vector<float> columns_;
};

class Adafactor final : public WholeTensorOptimizer {
 public:
  explicit Adafactor(v1::Adafactor options) : options_(std::move(options)) {}

  SlotSpecs slots(size_t rank) const override {
    return rank < 2 ? SlotSpecs{{"variance"}} : SlotSpecs{{"row_var"}, {"col_var"}};
  }

  uint64_t ScratchBytes(std::span<const uint64_t> shape) const override {
    if (shape.size() < 2) return 0;
    uint64_t factors = shape[shape.size() - 2] + shape.back();
    for (const uint64_t dimension : shape.first(shape.size() - 2)) factors *= dimension;
    return factors * (sizeof(float) + sizeof(double));
  }

  bool Step(double lr, WholeTensor& tensor) const override {
    const auto steps = static_cast<double>(tensor.steps());
    const double weight = RealPower(steps, options_.beta2_decay());
    std::optional<Factors> factors;
    const bool finite = tensor.shape().size() < 2
                            ? UpdateVariances(weight, tensor)
                            : factors.emplace(tensor.shape()).Update(options_, weight, tensor);

    ChunkSum param_squares(tensor);
    ChunkSum update_squares(tensor);
    tensor.ForEachChunk([&](const ChunkStep& step, uint64_t first) HWY_ATTR {
      param_squares.AddSquares(first, step.param);
      update_squares.AddSquares(first, Updates(factors, step, first));
      return true;
    });
    const auto rms = [&](const ChunkSum& squares) {
      return std::sqrt(squares.total() / static_cast<double>(tensor.elements()));
    };
    double rate = options_.relative_step() ? std::min(lr, 1 / std::sqrt(steps)) : lr;
    if (options_.scale_parameter()) rate *= std::max(options_.eps2(), rms(param_squares));
    rate /= std::max(1.0, rms(update_squares) / options_.d());

    const auto step_size = static_cast<float>(options_.maximize() ? -rate : rate);
    const auto shrink = static_cast<float>(1 - lr * options_.weight_decay());
    return tensor.ForEachChunk([&](const ChunkStep& step, uint64_t first) HWY_ATTR {
      const std::vector<float> updates = Updates(factors, step, first);
      return ApplyRule(step, [=, update = updates.data()](auto slots, auto p, auto /*g*/)
                                 HWY_ATTR { return shrink * p - step_size * slots.Load(update); });
    }) && finite;
  }

 private:
  bool UpdateVariances(double weight, WholeTensor& tensor) const {
    const MovingAverage average(1 - weight);
    const auto square_eps = static_cast<float>(options_.square_eps());
    return tensor.ForEachChunk([&](const ChunkStep& step, uint64_t /*first*/) HWY_ATTR {
      float* variance = step.slot("variance");
      return ApplyRule(step, [=](auto slots, auto p, auto g) HWY_ATTR {
        slots.Store(variance, average.Of(slots.Load(variance), g * g + square_eps));
        return p;
      });
    });
  }

  // A chunk's gradients over the roots of their variances.
  std::vector<float> Updates(const std::optional<Factors>& factors, const ChunkStep& step,
                             uint64_t first) const {
    std::vector<float> updates(step.grad.size());
    if (factors) factors->Expand(first, updates);
    const float* variance = factors ? nullptr : step.slot("variance");
    const auto largest = static_cast<float>(std::min<double>(1 / options_.eps1(), FLT_MAX));
    ForEachPosition(updates.size(), [&](auto at) HWY_ATTR {
      const auto scale =
          factors ? at.Load(updates.data()) : at.Splat(1) / hn::Sqrt(at.Load(variance));
      at.Store(updates.data(), AtMost(scale, at.Splat(largest)) * at.Load(step.grad.data()));
    });
    return updates;
  }

  const v1::Adafactor options_;
};

OptimizerOr Make(const v1::Adafactor& options) {
  RETURN_IF_ERROR(CheckOptions(
      options,
      {{"beta2_decay", {-FLT_MAX, 0, "at most 0 and finite as a float32"}}, {"d", kPositive}}));
  return std::make_unique<Adafactor>(options);
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::Adafactor);
