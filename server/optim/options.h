// From an optimizer's config message to the optimizer.

#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/optim/simple_optimizer.h"

namespace stepwell::optim {

using OptimizerOr = absl::StatusOr<std::unique_ptr<const SimpleOptimizer>>;

// Checks `options` and makes the optimizer that they configure. Each optimizer's file specializes
// this for its message.
template <class Options>
OptimizerOr FromOptions(const Options& options);

// Every range holds only numbers that are finite as a float32.
enum class Range : uint8_t { kNonNegative, kPositive, kBelowOne, kUpToOne };

struct Option {
  const char* name;
  double value;
  Range range;
};

// InvalidArgument for the first option that is out of its range, which it calls "owner.name".
absl::Status CheckOptions(const char* owner, std::initializer_list<Option> options);

}  // namespace stepwell::optim
