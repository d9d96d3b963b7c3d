#include "formats/models/scan_entries.h"

#include "absl/strings/numbers.h"
#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::storage {
namespace {

constexpr const char* kStepEntry = "stepwell.step";
constexpr const char* kGenerationEntry = "stepwell.generation";
constexpr const char* kSinceEntry = "stepwell.since";

absl::StatusOr<uint64_t> TakeNumber(std::map<std::string, std::string>& metadata, const char* key) {
  const auto entry = metadata.extract(key);
  if (uint64_t number = 0; entry && absl::SimpleAtoi(entry.mapped(), &number)) return number;
  return StateLost("its metadata \"", key, "\" is missing, or is not a number");
}

}  // namespace

void AddScanEntries(const ScanEntries& scan, v1::Job& job) {
  auto& metadata = *job.mutable_metadata();
  metadata[kStepEntry] = std::to_string(scan.step);
  metadata[kGenerationEntry] = std::to_string(scan.generation);
  if (scan.since) metadata[kSinceEntry] = std::to_string(*scan.since);
}

absl::StatusOr<std::optional<ScanEntries>> TakeScanEntries(
    std::map<std::string, std::string>& metadata) {
  if (!metadata.contains(kStepEntry) && !metadata.contains(kSinceEntry)) return std::nullopt;
  ScanEntries scan;
  ASSIGN_OR_RETURN(scan.step, TakeNumber(metadata, kStepEntry));
  ASSIGN_OR_RETURN(scan.generation, TakeNumber(metadata, kGenerationEntry));
  if (metadata.contains(kSinceEntry)) {
    ASSIGN_OR_RETURN(scan.since, TakeNumber(metadata, kSinceEntry));
  }
  return scan;
}

}  // namespace stepwell::storage
