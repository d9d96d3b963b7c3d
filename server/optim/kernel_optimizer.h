#pragma once

#include <memory>
#include <span>
#include <utility>

#include "server/optim/simple_optimizer.h"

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
std::unique_ptr<const SimpleOptimizer> WithKernel(const Options& options, SlotSpecs slots,
                                                  Kernel kernel) {
  return std::make_unique<KernelOptimizer<Options, Kernel>>(options, std::move(slots), kernel);
}

}  // namespace stepwell::optim
