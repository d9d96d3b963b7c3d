#include "server/app/memory_plan.h"

#include <algorithm>

#include "base/errors.h"
#include "base/text.h"

namespace stepwell::server {
namespace {

constexpr uint64_t kSmallestLimit = uint64_t{64} << 20;
constexpr uint64_t kFullAllowance = uint64_t{128} << 20;

}  // namespace

absl::StatusOr<MemoryPlan> PlanMemory(uint64_t limit) {
  if (limit < kSmallestLimit) {
    return InvalidArgument("the server needs at least ", FormatBytes(kSmallestLimit),
                           " of memory, and this is ", FormatBytes(limit));
  }
  const uint64_t allowance = std::min(kFullAllowance, limit / 2);
  return MemoryPlan{.tensors = limit - allowance, .allowance = allowance};
}

}  // namespace stepwell::server
