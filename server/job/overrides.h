#pragma once

#include "absl/status/status.h"
#include "stepwell/v1/optimizer.pb.h"

namespace stepwell::server {

// Changes `hyperparameters` as `change` says. Each parameter keeps the options that it leaves out,
// so one group may become several. InvalidArgument for an option that an optimizer does not have.
absl::Status ApplyOverride(const v1::Override& change, v1::Hyperparameters& hyperparameters);

}  // namespace stepwell::server
