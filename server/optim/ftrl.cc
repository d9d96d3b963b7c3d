// FTRL-Proximal (McMahan and others, 2013). The paper's z is kept multiplied by the learning rate,
// which changes nothing while that is constant, and lets a schedule take it to zero.
//
// The paper works each value out from z, and so assumes that values start at 0. Here a value that z
// cannot have given, as one that was loaded, first gets the z that gives it. That never happens in
// a run from zeros, which therefore has the paper's bits.

#define HWY_TARGET_INCLUDE "server/optim/ftrl.cc"
#include "server/optim/optimizer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

// A z too small to be stored gives a value of at most 2^-126 / sqrt(2^-149), which is below this.
constexpr float kNegligible = 0x1p-50F;

// Whether z cannot have given p, under any options. They only shrink a value from -z / root.
template <class V>
HWY_INLINE auto IsForeign(V p, V z, V root) {
  const hn::DFromV<V> d;
  const V largest = hn::IfThenElse(p < hn::Zero(d), z, hn::Neg(z)) / root;  // NaN for 0 / 0.
  return hn::AndNot(hn::Abs(p) <= largest, hn::Abs(p) > hn::Set(d, kNegligible));
}

bool Step(const v1::Ftrl& options, const ChunkStep& step) {
  const auto rate = static_cast<float>(step.lr);
  const auto threshold = static_cast<float>(step.lr * options.l1());
  const auto damping = static_cast<float>(options.beta() + step.lr * options.l2());
  const bool adopts = !options.from_zero();
  float* sum = step.slot("sum");
  float* linear = step.slot("linear");

  return ApplyRule(step, [=](auto slots, auto p, auto g) HWY_ATTR {
    const auto earlier = slots.Load(sum);
    const auto earlier_root = hn::Sqrt(earlier);
    const auto squares = earlier + g * g;
    const auto root = hn::Sqrt(squares);
    const auto divisor = root + damping;
    const auto divides = divisor > slots.Zero();

    auto z = slots.Load(linear);
    auto undivided = slots.Zero();  // The result while there is nothing to divide by.
    if (adopts) {
      const auto foreign = IsForeign(p, z, earlier_root);
      const auto giving_p =
          hn::CopySign(hn::Abs(p) * (earlier_root + damping) + threshold, hn::Neg(p));
      z = hn::IfThenElse(hn::And(foreign, divides), giving_p, z);
      undivided = hn::IfThenElseZero(foreign, p);
    }
    z = z + rate * g - (root - earlier_root) * p;
    slots.Store(sum, squares);
    slots.Store(linear, z);
    const auto excess = hn::Abs(z) + -threshold;
    const auto shrunk =
        hn::IfThenElseZero(excess > slots.Zero(), hn::CopySign(excess, hn::Neg(z)) / divisor);
    return hn::IfThenElse(divides, shrunk, undivided);
  });
}

OptimizerOr Make(const v1::Ftrl& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  const SlotSpecs slots = {{"sum", static_cast<float>(options.initial_accumulator_value())},
                           {.name = "linear", .implies_value = !options.from_zero()}};
  return WithKernel(options, {Step, slots});
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::Ftrl);
