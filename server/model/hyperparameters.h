// From the hyperparameters that a worker sends to those that a step uses.

#pragma once

#include "absl/status/status.h"
#include "server/shard/tensor_list.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// For a worker that opens a model with `tensors`, of which it has `declared` some. Adds to
// `proposed` the groups in `own` of the tables that it does not name. Under a schedule, groups that
// it gives also leave alone the parameters that it does not know yet, whose rates others go on
// pushing.
void InheritGroups(v1::Hyperparameters& proposed, const v1::Hyperparameters& own,
                   const TensorList& tensors, const TensorList& declared);

// InvalidArgument unless `proposed` are sound, and may replace the `own` of a model with `tensors`.
absl::Status CheckHyperparameters(const v1::Hyperparameters& proposed,
                                  const v1::Hyperparameters& own, const TensorList& tensors);

// Gives `push` the model's `own` if it has none, and otherwise checks them and adds the schedule.
absl::Status SettleHyperparameters(v1::Push& push, const v1::Hyperparameters& own,
                                   const TensorList& tensors);

// Puts the rates that the step's schedule gives, if it has one, in the schedule's place.
void ResolveSchedule(stored::Stepped& stepped);

// Whether every parameter and table is in a group, as with PyTorch. `hyperparameters` have been
// checked.
bool GroupsCoverAll(const v1::Hyperparameters& hyperparameters, const TensorList& tensors);

}  // namespace stepwell::server
