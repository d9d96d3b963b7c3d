// All that an optimizer's file needs. The file defines HWY_TARGET_INCLUDE as its own path, includes
// this, and is then compiled once for each SIMD target. It defines `Make(options)` in
// HWY_NAMESPACE, and ends with STEPWELL_EXPORT_OPTIMIZER and the type of its options.

#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/optim/gradient_kernels.h"
#include "server/optim/kernel_optimizer.h"
#include "server/optim/options.h"
#include "server/optim/power.h"
#include "server/optim/whole_tensor.h"
#include "tensor/simd_targets.h"
// Highway's headers come after the choice of targets.
#include "hwy/foreach_target.h"
#include "server/optim/update_rule-inl.h"

#undef STEPWELL_EXPORT_OPTIMIZER
#if HWY_ONCE
#define STEPWELL_EXPORT_OPTIMIZER(Options)          \
  namespace stepwell::optim {                       \
  HWY_EXPORT(Make);                                 \
  template <>                                       \
  OptimizerOr FromOptions(const Options& options) { \
    return HWY_DYNAMIC_DISPATCH(Make)(options);     \
  }                                                 \
  }                                                 \
  static_assert(true)
#else
#define STEPWELL_EXPORT_OPTIMIZER(Options) static_assert(true)
#endif
