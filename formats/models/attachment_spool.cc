#include "formats/models/attachment_spool.h"

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "formats/models/attachment_tensors.h"

namespace stepwell::storage {

absl::StatusOr<AttachmentSpool> AttachmentSpool::Create(const std::filesystem::path& folder,
                                                        const stored::Manifest& manifest) {
  AttachmentSpool spool;
  spool.tensors_ = AttachmentTensors(manifest);
  if (spool.tensors_.empty()) return spool;
  ASSIGN_OR_RETURN(spool.file_, SharedFile::Unnamed(folder));
  for (int index = 0; index < manifest.attachments_size(); ++index) {
    const v1::Attachment& attachment = manifest.attachments(index);
    if (!attachment.has_data() || !HasContents(attachment)) continue;
    if (attachment.data().size() != attachment.size()) {
      return StateLost("the contents of ", Quoted(attachment.name()), " are not of its size");
    }
    RETURN_IF_ERROR(spool.Add(index, std::as_bytes(std::span(attachment.data()))));
  }
  return spool;
}

absl::Status AttachmentSpool::Add(size_t index, std::span<const std::byte> bytes) {
  if (FileTensor& tensor = tensors_.at(index); !tensor.source) {
    tensor.source = file_;
    tensor.offset = file_->size();
  }
  return file_->Append(bytes);
}

}  // namespace stepwell::storage
