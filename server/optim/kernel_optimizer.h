// All that an optimizer's file needs, short of SIMD code. Include it before any Highway header.

#pragma once

#include <memory>
#include <span>
#include <utility>

#include "base/status_macros.h"
#include "server/optim/optimizers.h"
#include "server/optim/options.h"
#include "tensor/simd_targets.h"

// The kernel that calls this CPU's version of `function`, which has had its HWY_EXPORT.
#define STEPWELL_DISPATCH(function) \
  [](auto&... arguments) { return HWY_DYNAMIC_DISPATCH(function)(arguments...); }

namespace stepwell::optim {

// An optimizer that is only its options, its slots and a kernel, which is called as
// `kernel(options, lr, param, grad, state)`.
template <class Options, class Kernel>
class KernelOptimizer final : public SimpleOptimizer {
 public:
  KernelOptimizer(Options options, SlotSpecs slots, Kernel kernel)
      : options_(std::move(options)), slots_(std::move(slots)), kernel_(kernel) {}

  SlotSpecs slots() const override { return slots_; }

  bool Step(double lr, std::span<float> param, std::span<const float> grad,
            State& state) const override {
    return kernel_(options_, lr, param, grad, state);
  }

 private:
  const Options options_;
  const SlotSpecs slots_;
  const Kernel kernel_;
};

template <class Options, class Kernel>
OptimizerOr WithKernel(const Options& options, const SlotSpecs& slots, Kernel kernel) {
  return std::make_unique<KernelOptimizer<Options, Kernel>>(options, slots, kernel);
}

}  // namespace stepwell::optim
