#include "formats/models/checksums.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <xxhash.h>

#include <algorithm>
#include <string_view>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "formats/models/burn_ids.h"

namespace stepwell::storage {
namespace {

// Burn's formats spell the id that starts the name of optimizer state in different ways.
std::string ChecksumKey(const Contents& contents, const FileTensor& tensor) {
  return contents.optimizer ? WithDecimalId(tensor.name) : tensor.name;
}

// A manifest with only the checksum of `body`, under the one name that no tensor has. It is always
// of one size, and a parser merges it into the manifest that it follows.
std::string SealOf(std::string_view body) {
  stored::Manifest seal;
  (*seal.mutable_checksums())[""] = XXH3_64bits(body.data(), body.size());
  return seal.SerializeAsString();
}

// Serializes maps in a fixed order, so that two exports of one step are the same file.
std::string SerializeInOrder(const stored::Manifest& manifest) {
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream sink(&bytes);
    google::protobuf::io::CodedOutputStream coded(&sink);
    coded.SetSerializationDeterministic(true);
    manifest.SerializeToCodedStream(&coded);
  }
  return bytes;
}

std::string DescribeInFile(const FileTensor& tensor, const FileRecord& record) {
  std::string text = "tensor " + Quoted(tensor.name);
  for (const TableColumns& table : record.tables) {
    if (std::ranges::count(table.All(), tensor.name, &FileTensor::name) == 0) continue;
    text += " of table " + Quoted(record.manifest.tensors(static_cast<int>(table.index)).name());
  }
  return text;
}

}  // namespace

absl::StatusOr<uint64_t> ChecksumOf(const FileTensor& tensor) {
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_64bits_reset(&state);
  RETURN_IF_ERROR(tensor.WriteTo([&](std::span<const std::byte> piece) {
    XXH3_64bits_update(&state, piece.data(), piece.size());
    return absl::OkStatus();
  }));
  return XXH3_64bits_digest(&state);
}

absl::StatusOr<std::string> SealManifest(stored::Manifest manifest, const Contents& contents) {
  auto& checksums = *manifest.mutable_checksums();
  checksums.clear();
  for (const FileTensor& tensor : contents.tensors) {
    ASSIGN_OR_RETURN(checksums[ChecksumKey(contents, tensor)], ChecksumOf(tensor));
  }
  const std::string body = SerializeInOrder(manifest);
  return body + SealOf(body);
}

bool IsSealIntact(const std::string& bytes, const stored::Manifest& manifest) {
  if (manifest.checksums().empty()) return true;
  const size_t body = bytes.size() - std::min(bytes.size(), SealOf("").size());
  return bytes.substr(body) == SealOf(std::string_view(bytes).substr(0, body));
}

absl::Status VerifyChecksums(const Contents& contents, const FileRecord& record) {
  const auto& checksums = record.manifest.checksums();
  if (checksums.empty()) return absl::OkStatus();
  for (const FileTensor& tensor : contents.tensors) {
    ASSIGN_OR_RETURN(const uint64_t actual, ChecksumOf(tensor));
    const auto written = checksums.find(ChecksumKey(contents, tensor));
    if (written == checksums.end() || written->second != actual) {
      return StateLost(DescribeInFile(tensor, record), " does not match its checksum");
    }
  }
  return absl::OkStatus();
}

}  // namespace stepwell::storage
