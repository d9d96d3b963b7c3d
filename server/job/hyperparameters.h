// From the hyperparameters that a worker sends to those that a step uses.

#pragma once

#include "absl/status/statusor.h"
#include "server/partition/tensor_list.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// What a model with `tensors`, and no optimizer yet, gets from a worker that gives `proposed`. If
// it has no optimizer it has groups, and if they name all that is stepped the first stands in for
// it.
absl::StatusOr<v1::Hyperparameters> FirstHyperparameters(v1::Hyperparameters proposed,
                                                         const TensorList& tensors);

// What a model with `tensors` and its `own` hyperparameters gets from a worker that opens it with
// `proposed`, and has `declared` some of them. What `proposed` leaves out is kept.
//
// With `remove_groups`, or with an optimizer and groups of parameters, the parameters that it does
// not name leave their groups. Tables never do. Nor, under a schedule, do parameters that the
// worker does not know yet, whose rates others go on pushing.
v1::Hyperparameters MergeHyperparameters(v1::Hyperparameters proposed, v1::Hyperparameters own,
                                         bool remove_groups, const TensorList& tensors,
                                         const TensorList& declared);

// InvalidArgument unless `proposed` are sound, and may replace the `own` of a model with `tensors`.
absl::Status CheckHyperparameters(const v1::Hyperparameters& proposed,
                                  const v1::Hyperparameters& own, const TensorList& tensors);

// Leaves `push` with all the hyperparameters of its step, checked, and no overrides. What it does
// not say comes from the model's `own`.
absl::Status SettleHyperparameters(v1::Push& push, const v1::Hyperparameters& own,
                                   const TensorList& tensors);

// Puts the rates that the step's schedule gives, if it has one, in the schedule's place.
void ResolveSchedule(stored::Stepped& stepped);

// Whether every parameter and table is in a group, as with PyTorch. `hyperparameters` have been
// checked.
bool GroupsCoverAll(const v1::Hyperparameters& hyperparameters, const TensorList& tensors);

}  // namespace stepwell::server
