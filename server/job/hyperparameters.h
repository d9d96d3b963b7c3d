// From the hyperparameters that a worker sends to those that a step uses.

#pragma once

#include "absl/status/statusor.h"
#include "server/partition/tensor_list.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// The first hyperparameters of a model with `tensors`. `proposed` must have an optimizer or a
// group. Without an optimizer, its groups must cover every parameter and table, and the first
// group's optimizer becomes the model's.
absl::StatusOr<v1::Hyperparameters> FirstHyperparameters(v1::Hyperparameters proposed,
                                                         const TensorList& tensors);

// Merges the hyperparameters that a worker has `proposed` on opening a model into the model's
// `own`. What `proposed` leaves out is kept. `tensors` are the model's, and `declared` the
// worker's.
//
// With `remove_groups`, or if `proposed` has an optimizer and groups of parameters, the parameters
// that it does not name leave their groups. Tables always keep theirs. Under a schedule, so do
// parameters that the worker has not declared, because other workers go on pushing their rates.
v1::Hyperparameters MergeHyperparameters(v1::Hyperparameters proposed, v1::Hyperparameters own,
                                         bool remove_groups, const TensorList& tensors,
                                         const TensorList& declared);

// InvalidArgument unless `proposed` are sound, and may replace the `own` of a model with `tensors`.
absl::Status CheckHyperparameters(const v1::Hyperparameters& proposed,
                                  const v1::Hyperparameters& own, const TensorList& tensors);

// Resolves the overrides of `push` into the full hyperparameters of its step, and checks those.
// What the push leaves out comes from the model's `own`.
absl::Status SettleHyperparameters(v1::Push& push, const v1::Hyperparameters& own,
                                   const TensorList& tensors);

// Replaces the step's schedule, if it has one, with the rates that it gives for this step.
void ResolveSchedule(stored::Stepped& stepped);

// Whether every parameter and table is in a group, as with PyTorch. `hyperparameters` have been
// checked.
bool GroupsCoverAll(const v1::Hyperparameters& hyperparameters, const TensorList& tensors);

}  // namespace stepwell::server
