#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/models/contents.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::storage {

// Gathers the contents of a manifest's attachments, in an unnamed file. For one thread at a time.
class AttachmentSpool {
 public:
  // Starts with the contents that are inline. The file is made in `folder`. Blocks.
  static absl::StatusOr<AttachmentSpool> Create(const std::filesystem::path& folder,
                                                const stored::Manifest& manifest);

  // Adds to the contents of attachment `index`. Each must come whole before the next. Blocks.
  absl::Status Add(size_t index, std::span<const std::byte> bytes);

  // As AttachmentTensors gives them. Each can be read once all its contents have been added.
  const std::vector<FileTensor>& tensors() const { return tensors_; }

 private:
  AttachmentSpool() = default;

  std::shared_ptr<SharedFile> file_;
  std::vector<FileTensor> tensors_;
};

}  // namespace stepwell::storage
