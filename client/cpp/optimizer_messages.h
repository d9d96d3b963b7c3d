#pragma once

#include "stepwell/optimizers.h"
#include "stepwell/v1/optimizer.pb.h"

namespace stepwell {
inline namespace client {

// Sets the rate, the kind and every option of that kind.
void SetOptimizer(const Optimizer& from, v1::Optimizer& to);

}  // namespace client
}  // namespace stepwell
