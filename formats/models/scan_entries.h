// The entries of a file's metadata that say which scan its tables came from.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::storage {

struct ScanEntries {
  uint64_t step = 0;
  uint64_t generation = 0;
  // If set, the file has only what changed after this step.
  std::optional<uint64_t> since;
};

// Adds them to the metadata of `job`, which becomes the file's.
void AddScanEntries(const ScanEntries& scan, v1::Job& job);

// Removes them from a file's `metadata`, since they would not be true of a model made from it.
// Empty if there are none, and DataLoss if one is missing or is not a number.
absl::StatusOr<std::optional<ScanEntries>> TakeScanEntries(
    std::map<std::string, std::string>& metadata);

}  // namespace stepwell::storage
