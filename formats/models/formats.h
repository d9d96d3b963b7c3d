// The reader and the writer of each format. They may throw Json::exception on a field that is
// missing or of the wrong type; ReadContents and WriteContents catch it.

#pragma once

#include "formats/models/contents.h"
#include "formats/models/document.h"

namespace stepwell::storage {

absl::StatusOr<Contents> ReadSafetensors(const std::shared_ptr<const SharedFile>& file);
// A sharded checkpoint of Hugging Face's, whose files are in `folder`.
absl::StatusOr<Contents> ReadIndex(const Json& index, const std::filesystem::path& folder);
absl::Status WriteSafetensors(const Contents& contents, ByteSink& sink);

absl::StatusOr<Contents> ReadBurnpack(const std::shared_ptr<const SharedFile>& file);
absl::Status WriteBurnpack(const Contents& contents, ByteSink& sink);

// In MessagePack or JSON.
absl::StatusOr<Contents> ReadBurnRecord(Document& document, FileFormat format);
absl::Status WriteBurnRecord(const Contents& contents, ByteSink& sink);

// Helpers that the formats share.

// A tensor with no source yet, if `dtype` is known and `shape` is of `bytes` bytes.
absl::StatusOr<FileTensor> DescribeTensor(const std::string& name, const Json& dtype,
                                          const Json& shape, uint64_t bytes);

// The tensors of a header that maps names to {dtype, shape, data_offsets}, in the order of their
// offsets, which count from 0 and do not overlap.
absl::StatusOr<std::vector<FileTensor>> ListTensors(const Json& table);

// Moves `tensors` to `start` in `file`, which they must not pass the end of.
absl::Status Locate(std::vector<FileTensor>& tensors, const std::shared_ptr<const SharedFile>& file,
                    uint64_t start);

// The strings of an object, or nothing for null.
std::map<std::string, std::string> StringsOf(const Json& object);

}  // namespace stepwell::storage
