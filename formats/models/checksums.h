// What lets an import tell that an export is as it was written. The checksums are in its manifest,
// so the file is an ordinary one to other programs.

#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "formats/models/contents.h"
#include "formats/models/naming.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::storage {

// XXH3's 64 bits of its bytes, as the file has them. Blocks.
absl::StatusOr<uint64_t> ChecksumOf(const FileTensor& tensor);

// Serializes `manifest` with a checksum of each tensor of `contents`, and then one of all that.
// Blocks.
absl::StatusOr<std::string> SealManifest(stored::Manifest manifest, const Contents& contents);

// Whether `bytes`, which parse as `manifest`, are what SealManifest returned, or have no checksums.
bool IsSealIntact(const std::string& bytes, const stored::Manifest& manifest);

// Reads all of `contents`, from which `record` was made. DataLoss, naming the tensor, if one is not
// what was exported. A file with no checksums passes. Blocks.
absl::Status VerifyChecksums(const Contents& contents, const FileRecord& record);

}  // namespace stepwell::storage
