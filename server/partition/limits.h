// The limits on what a client may send. docs/protocol.md lists them for users.

#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "base/errors.h"
#include "base/text.h"

namespace stepwell::server {

// For the name of a model, worker, run, checkpoint, slot or scalar.
inline constexpr size_t kMaxNameBytes = 256;
inline constexpr size_t kMaxTensorNameBytes = 1024;
inline constexpr size_t kMaxRank = 32;
inline constexpr uint64_t kMaxTensorElements = uint64_t{1} << 40;
inline constexpr size_t kMaxTensors = 65536;  // Parameters and buffers in one model.
inline constexpr size_t kMaxSlots = 8;        // Of optimizer state, for one parameter.
inline constexpr size_t kMaxTensorListBytes = size_t{4} << 20;  // Their names and shapes together.
inline constexpr size_t kMaxTables = 1024;
inline constexpr size_t kMaxDim = 16384;
inline constexpr size_t kMaxRecordWidth = 65000;  // A row's floats, with its optimizer state.
inline constexpr uint32_t kMaxAdmitAfter = 1'000'000;
inline constexpr size_t kMaxRowSliceBytes = size_t{4} << 20;
inline constexpr size_t kMaxLookupIds = size_t{1} << 22;
inline constexpr size_t kMaxWorkers = 1024;
inline constexpr size_t kMaxCursorBytes = size_t{1} << 20;
inline constexpr size_t kMaxAttachments = 65536;  // Of a model, or of one worker.
inline constexpr size_t kMaxInlineBytes = size_t{64} << 10;
inline constexpr size_t kMaxAttachmentListBytes = size_t{8} << 20;  // With what they have inline.
// Those of all of a model's workers. A snapshot lists them in one message, which must stay under 2
// GiB.
inline constexpr size_t kMaxWorkersAttachmentBytes = size_t{256} << 20;
inline constexpr size_t kMaxOverrides = 4096;
inline constexpr size_t kMaxStructureBytes = size_t{8} << 20;
inline constexpr size_t kMaxJobBytes = size_t{24} << 20;  // Which travels in one message.
inline constexpr size_t kMaxScalars = 64;
inline constexpr size_t kMaxShards = 64;
inline constexpr size_t kMaxCalls = 4096;  // Under way at once, on one server.

// Disk space that is left alone, for the small writes that delete things.
inline constexpr uint64_t kDiskMargin = uint64_t{32} << 20;

// A round's rows may take this much with no share of the budget, as may all lookups' together.
inline constexpr uint64_t kUncountedRowBytes = uint64_t{5} << 20;

// A name is printable UTF-8, and not empty. `what` is for the message: "model".
inline absl::Status CheckName(const char* what, const std::string& name,
                              size_t max_bytes = kMaxNameBytes) {
  if (!name.empty() && name.size() <= max_bytes && IsPrintable(name)) return absl::OkStatus();
  return InvalidArgument(Quoted(name), " cannot name a ", what, "; use 1 to ", max_bytes,
                         " bytes of text without control characters");
}

}  // namespace stepwell::server
