#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/connection.h"
#include "stepwell/model.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// The variable's value, or `otherwise` if it is unset or empty.
std::string EnvironmentOr(const char* variable, const char* otherwise);

// Random, and the same for as long as this process lives. See v1::OpenRequest.
uint64_t ProcessId();

// Makes the Open call, with retries, taking what `options` leaves unset from the environment.
absl::StatusOr<v1::OpenResponse::Opened> TakeSeat(const Connection& connection,
                                                  const std::string& model,
                                                  const std::vector<Tensor>& params,
                                                  const OpenOptions& options, Wait& wait);

}  // namespace client
}  // namespace stepwell
