// Between the client's plain structs and the protocol's messages.

#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "stepwell/model.h"
#include "stepwell/status.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// Refuses a name that protobuf could not carry. `what` is "model", "tensor" and so on. The server
// has further rules.
absl::Status CheckName(const char* what, const std::string& name);

// How gradients travel to the server, and how parameters travel back.
v1::DType GradientType(Wire wire);
v1::DType ParameterType(Wire wire);

inline v1::Device ToMessage(DeviceKind device) {
  return device == DeviceKind::kDisk ? v1::DEVICE_DISK : v1::DEVICE_CPU;
}

// Only what `options` gives, which the server merges with the model's.
absl::StatusOr<v1::Hyperparameters> HyperparametersOf(const OpenOptions& options);

// Adds a group for each of `tables` that has an optimizer of its own.
absl::Status AddTableGroups(const Tables& tables,
                            google::protobuf::RepeatedPtrField<v1::Group>& groups);

// Takes `name` out of its group, and removes that if nothing is left in it.
void RemoveFromGroups(const std::string& name, v1::Hyperparameters& hyperparameters);

// In the order in which the server is to apply them.
absl::StatusOr<std::vector<v1::Override>> OverridesOf(const StepOptions& options);

Reply FromMessage(const v1::Outcome& outcome);
CheckpointInfo FromMessage(const v1::Checkpoint& checkpoint);
BackupInfo FromMessage(const v1::Backup& backup);
ServerStatus FromMessage(const v1::GetStatusResponse& status);

}  // namespace client
}  // namespace stepwell
