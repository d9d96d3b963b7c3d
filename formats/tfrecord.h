// TensorFlow's record framing: a length, its checksum, a payload, and its checksum.

#pragma once

#include <cstddef>
#include <cstdint>
#include <istream>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace stepwell::formats {

inline constexpr size_t kTfRecordHeaderBytes = 12;

// CRC-32C, rotated and offset as a record stores it.
uint32_t MaskedCrc32c(std::string_view bytes);

void AppendTfRecord(std::string_view payload, std::string& out);

// Whether `bytes` begin with a length and its checksum.
bool StartsWithTfRecord(std::string_view bytes);

// Reads the next record into `payload`, or returns false at the end of `in`. OutOfRange if the
// record is cut off. DataLoss if a checksum is wrong, or if it has more than `most_bytes`.
absl::StatusOr<bool> ReadTfRecord(std::istream& in, size_t most_bytes, std::string& payload);

}  // namespace stepwell::formats
