// One event of a memory log, as a file holds it.

#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "stepwell/memlog/v1/event.pb.h"

namespace stepwell::formats {

using MemoryEvent = memlog::v1::Event;

enum class MemoryFormat : uint8_t {
  kRecords,  // A TFRecord of each MemoryEvent.
  kLines,    // TensorFlow's __LOG_MEMORY__ lines.
};

// What to write to a file of this name: lines if it ends in ".log".
MemoryFormat MemoryFormatFor(const std::filesystem::path& path);

void AppendMemoryEvent(const MemoryEvent& event, MemoryFormat format, std::string& out);

// The event in a line of any program's log, if it has one, with the time from the logger's prefix
// if that is of a known form. DataLoss if the event is malformed.
absl::StatusOr<std::optional<MemoryEvent>> ParseMemoryLine(const std::string& line);

}  // namespace stepwell::formats
