// The server holds floats as float32, which has neither all of float64 nor the signalling NaNs of
// the 16-bit types. A tensor that would lose bits takes its bytes along as an attachment: its
// original. An export of the weights has them back wherever training has left a value alone.

#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "formats/models/naming.h"
#include "stepwell/v1/tensor.pb.h"

namespace stepwell::storage {

bool IsOriginal(const v1::Attachment& attachment);

// Adds an original for each parameter and buffer that needs one and has none. Blocks.
absl::Status AddOriginals(FileRecord& record);

// Takes the originals out of `record`, and puts their elements in the tensors that are being
// written in the same type. Those wait in a file in `folder`, as for SharedFile::Unnamed. Blocks.
absl::Status RestoreOriginals(const std::filesystem::path& folder, FileRecord& record);

}  // namespace stepwell::storage
