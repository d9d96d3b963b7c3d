#include "formats/models/originals.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "formats/models/attachment_tensors.h"
#include "tensor/casts.h"

namespace stepwell::storage {
namespace {

constexpr const char* kOriginalPrefix = "stepwell/original/";

// Whether its floats come back from float32 with the same bits.
absl::StatusOr<bool> SurvivesFloat32(const FileTensor& tensor) {
  if (!tensor.type.floating || tensor.type.floating == DType::kF32) return true;
  bool survives = true;
  std::vector<float> held;
  std::vector<std::byte> back;
  RETURN_IF_ERROR(tensor.WriteTo([&](std::span<const std::byte> piece) {
    held.resize(piece.size() / tensor.type.bytes);
    back.resize(piece.size());
    DecodeFloats(piece, *tensor.type.floating, held);
    EncodeFloats(held, *tensor.type.floating, back);
    survives = survives && std::ranges::equal(piece, back);
    return absl::OkStatus();
  }));
  return survives;
}

// Appends `values` to `spool`, with the element of `original` wherever a value is still what that
// was imported as.
absl::Status MergeOriginal(const FileTensor& original, const FileTensor& values,
                           SharedFile& spool) {
  const size_t width = values.type.bytes;
  uint64_t first = 0;
  std::vector<float> imported;
  std::vector<float> current;
  std::vector<std::byte> merged;
  return original.WriteTo([&](std::span<const std::byte> piece) {
    const size_t count = piece.size() / width;
    imported.resize(count);
    current.resize(count);
    merged.resize(piece.size());
    DecodeFloats(piece, *original.type.floating, imported);
    RETURN_IF_ERROR(
        values.Read(first, std::as_writable_bytes(std::span(current)), ElementTypeOf(DType::kF32)));
    RETURN_IF_ERROR(values.Read(first, merged, values.type));
    for (size_t at = 0; at < count; ++at) {
      if (std::bit_cast<uint32_t>(imported[at]) != std::bit_cast<uint32_t>(current[at])) continue;
      std::memcpy(&merged[at * width], &piece[at * width], width);
    }
    first += count;
    return spool.Append(merged);
  });
}

// By their names as attachments.
std::map<std::string, FileTensor> TakeOriginals(FileRecord& record) {
  std::map<std::string, FileTensor> originals;
  std::vector<FileTensor> contents = std::exchange(record.attachments, {});
  google::protobuf::RepeatedPtrField<v1::Attachment> listed;
  listed.Swap(record.manifest.mutable_attachments());
  for (int index = 0; index < listed.size(); ++index) {
    if (IsOriginal(listed[index])) {
      originals[listed[index].name()] = std::move(contents[index]);
    } else {
      *record.manifest.add_attachments() = std::move(listed[index]);
      record.attachments.push_back(std::move(contents[index]));
    }
  }
  return originals;
}

}  // namespace

bool IsOriginal(const v1::Attachment& attachment) {
  return IsWeight(attachment) && attachment.name().starts_with(kOriginalPrefix);
}

absl::Status AddOriginals(FileRecord& record) {
  std::set<std::string> present;
  for (const v1::Attachment& each : record.manifest.attachments()) present.insert(each.name());
  for (int index = 0; index < record.manifest.tensors_size(); ++index) {
    const v1::Tensor& spec = record.manifest.tensors(index);
    FileTensor original = record.values[index];
    original.name = kOriginalPrefix + spec.name();
    if (spec.file_dtype() != original.type.name || present.contains(original.name)) continue;
    ASSIGN_OR_RETURN(const bool survives, SurvivesFloat32(original));
    if (!survives) AddAttachment(record, original);
  }
  return absl::OkStatus();
}

absl::Status RestoreOriginals(const std::filesystem::path& folder, FileRecord& record) {
  const std::map<std::string, FileTensor> originals = TakeOriginals(record);
  if (originals.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::shared_ptr<SharedFile> spool, SharedFile::Unnamed(folder));
  for (int index = 0; index < record.manifest.tensors_size(); ++index) {
    const v1::Tensor& spec = record.manifest.tensors(index);
    auto found = originals.find(kOriginalPrefix + spec.name());
    for (const std::string& alias : spec.aliases()) {  // It may have been imported under one.
      if (found == originals.end()) found = originals.find(kOriginalPrefix + alias);
    }
    FileTensor& values = record.values[index];
    if (found == originals.end() || !values.type.floating || found->second.type != values.type ||
        found->second.shape != values.shape) {
      continue;
    }
    const uint64_t offset = spool->size();
    RETURN_IF_ERROR(MergeOriginal(found->second, values, *spool));
    values.source = spool;
    values.offset = offset;
    values.source_type = values.type;
  }
  return absl::OkStatus();
}

}  // namespace stepwell::storage
