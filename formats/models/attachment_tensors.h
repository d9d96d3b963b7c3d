// An attachment in a file: an ordinary tensor, which docs/files.md describes.

#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "formats/models/contents.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::storage {

// Whether a file has a tensor for it.
inline bool HasContents(const v1::Attachment& attachment) {
  return !attachment.removed() && !attachment.digest_only();
}

// Whether it is in the model's state_dict, and so has its own name and type in a file.
inline bool IsWeight(const v1::Attachment& attachment) {
  return HasContents(attachment) && !attachment.hidden() && attachment.worker().empty();
}

// For each of the manifest's attachments, the tensor that holds its contents, with no source. An
// attachment without contents gets an empty tensor.
std::vector<FileTensor> AttachmentTensors(const stored::Manifest& manifest);

// Takes those tensors, and their aliases, out of `tensors`. DataLoss, naming the attachment, if one
// is missing or has another type or shape.
absl::StatusOr<std::vector<FileTensor>> TakeAttachments(const stored::Manifest& manifest,
                                                        std::vector<FileTensor>& tensors);

// A file's manifest has an empty `data` where the contents were inline. This fills that in from
// `contents`, and computes the digest afresh, since the file may have been edited. Blocks.
absl::Status CompleteAttachment(const FileTensor& contents, v1::Attachment& attachment);

}  // namespace stepwell::storage
