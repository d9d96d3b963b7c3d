#pragma once

#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "server/partition/tensor_list.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// Applies a committed entry to all of a model's header but its rounds' seats. `before` and `after`
// are the model's tensors on either side of the entry.
void ApplyToHeader(const stored::LogEntry& entry, const TensorList& before, const TensorList& after,
                   stored::ModelHeader& header);

// The step that a model at `step` is at after `entry`.
uint64_t StepAfter(const stored::LogEntry& entry, uint64_t step);

// Gives each member of a group the name that `rename` returns for it, and drops it if that is
// empty.
void RenameInGroups(v1::Hyperparameters& hyperparameters,
                    absl::FunctionRef<std::string(const std::string&)> rename);

// For a table that has been dropped. No group is left empty.
void RemoveFromGroups(v1::Hyperparameters& hyperparameters, const std::string& table);

}  // namespace stepwell::server
