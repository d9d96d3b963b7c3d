#pragma once

#include <memory>
#include <type_traits>
#include <utility>

#include "server/optim/optimizers.h"

namespace stepwell::optim {

// All that tells one ChunkOptimizer from another, besides its options.
template <class Options>
struct Kernel {
  bool (*step)(const Options& options, const ChunkStep& step);
  SlotSpecs slots;
  // Set only for an optimizer that keeps scalars.
  void (*advance)(const Options& options, double lr, uint64_t steps, Scalars& scalars) = nullptr;
  bool steps_tables = true;
};

template <class Options>
class KernelOptimizer final : public ChunkOptimizer {
 public:
  KernelOptimizer(Options options, Kernel<Options> kernel)
      : options_(std::move(options)), kernel_(std::move(kernel)) {}

  SlotSpecs slots(size_t /*rank*/) const override { return kernel_.slots; }
  bool Step(const ChunkStep& step) const override { return kernel_.step(options_, step); }

  void Advance(double lr, uint64_t steps, Scalars& scalars) const override {
    if (kernel_.advance != nullptr) kernel_.advance(options_, lr, steps, scalars);
  }

  bool steps_tables() const override { return kernel_.steps_tables; }

 private:
  const Options options_;
  const Kernel<Options> kernel_;
};

template <class Options>
OptimizerOr WithKernel(const Options& options, std::type_identity_t<Kernel<Options>> kernel) {
  return std::make_unique<KernelOptimizer<Options>>(options, std::move(kernel));
}

}  // namespace stepwell::optim
