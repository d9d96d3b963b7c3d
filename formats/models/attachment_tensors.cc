#include "formats/models/attachment_tensors.h"

#include <xxhash.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"

namespace stepwell::storage {
namespace {

constexpr std::string_view kPrivatePrefix = "stepwell/";
// The protocol's limit on an attachment's `data`.
constexpr uint64_t kLargestInline = 64 << 10;

// The start of the names of attachments that are not weights. It has more leading underscores than
// any name of the model's that looks like it, so no two names collide.
std::string PrivatePrefix(const stored::Manifest& manifest) {
  size_t underscores = 0;
  const auto avoid = [&](std::string_view name) {
    const size_t leading = std::min(name.find_first_not_of('_'), name.size());
    if (name.substr(leading).starts_with(kPrivatePrefix)) {
      underscores = std::max(underscores, leading + 1);
    }
  };
  const auto avoid_all = [&](const auto& named) {
    avoid(named.name());
    for (const std::string& alias : named.aliases()) avoid(alias);
  };
  for (const v1::Tensor& tensor : manifest.tensors()) avoid_all(tensor);
  for (const v1::Attachment& attachment : manifest.attachments()) avoid_all(attachment);
  return std::string(underscores, '_').append(kPrivatePrefix);
}

FileTensor AsBytes(std::string name, uint64_t size) {
  const ElementType type = {.name = "U8", .bytes = 1};
  return {.name = std::move(name), .shape = {size}, .type = type, .source_type = type};
}

// Plain bytes, unless its type and shape are those of a tensor of its size.
FileTensor AsWeight(const v1::Attachment& attachment) {
  const bool complex = attachment.dtype() == kComplexType;
  const std::optional<ElementType> type = FindElementType(complex ? "F32" : attachment.dtype());
  v1::Tensor shaped;
  *shaped.mutable_shape() = attachment.shape();
  if (complex) shaped.add_shape(2);
  if (!attachment.encoded() && type && CheckedElementCount(shaped)) {
    FileTensor tensor = {.name = attachment.name(),
                         .shape = {shaped.shape().begin(), shaped.shape().end()},
                         .type = *type,
                         .complex = complex,
                         .source_type = *type};
    if (tensor.EndsOnAByte() && tensor.bytes() == attachment.size()) return tensor;
  }
  return AsBytes(attachment.name(), attachment.size());
}

}  // namespace

std::vector<FileTensor> AttachmentTensors(const stored::Manifest& manifest) {
  const std::string prefix = PrivatePrefix(manifest);
  std::vector<FileTensor> tensors;
  for (const v1::Attachment& attachment : manifest.attachments()) {
    const uint64_t size = HasContents(attachment) ? attachment.size() : 0;
    tensors.push_back(IsWeight(attachment) ? AsWeight(attachment)
                                           : AsBytes(absl::StrCat(prefix, tensors.size()), size));
  }
  return tensors;
}

absl::StatusOr<std::vector<FileTensor>> TakeAttachments(const stored::Manifest& manifest,
                                                        std::vector<FileTensor>& tensors) {
  std::map<std::string, const FileTensor*> present;
  for (const FileTensor& tensor : tensors) present[tensor.name] = &tensor;
  std::vector<FileTensor> contents = AttachmentTensors(manifest);
  std::set<std::string> taken;
  for (int index = 0; index < manifest.attachments_size(); ++index) {
    const v1::Attachment& attachment = manifest.attachments(index);
    if (!HasContents(attachment)) continue;
    FileTensor& wanted = contents[index];
    const auto found = present.extract(wanted.name);
    if (found.empty() || found.mapped()->shape != wanted.shape ||
        found.mapped()->type != wanted.type) {
      return StateLost("its metadata lists attachment ", Quoted(attachment.name()), ", and tensor ",
                       Quoted(wanted.name), " is missing or has another type or shape");
    }
    wanted = *found.mapped();
    taken.insert(wanted.name);
    if (!IsWeight(attachment)) continue;
    taken.insert(attachment.aliases().begin(), attachment.aliases().end());
  }
  std::erase_if(tensors, [&](const FileTensor& tensor) { return taken.contains(tensor.name); });
  return contents;
}

absl::Status CompleteAttachment(const FileTensor& contents, v1::Attachment& attachment) {
  if (!HasContents(attachment)) return absl::OkStatus();
  const bool is_inline = attachment.has_data() && attachment.size() <= kLargestInline;
  attachment.clear_data();
  if (is_inline) attachment.set_data("");

  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_128bits_reset(&state);
  RETURN_IF_ERROR(contents.WriteTo([&](std::span<const std::byte> piece) {
    XXH3_128bits_update(&state, piece.data(), piece.size());
    if (is_inline) {
      attachment.mutable_data()->append(reinterpret_cast<const char*>(piece.data()), piece.size());
    }
    return absl::OkStatus();
  }));
  XXH128_canonical_t digest;
  XXH128_canonicalFromHash(&digest, XXH3_128bits_digest(&state));
  attachment.set_digest(std::string(std::begin(digest.digest), std::end(digest.digest)));
  return absl::OkStatus();
}

}  // namespace stepwell::storage
