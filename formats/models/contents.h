// What a model file holds, in whichever format: the common ground of all the readers and writers.

#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "formats/models/elements.h"
#include "formats/models/shared_file.h"

namespace stepwell::storage {

enum class FileFormat : uint8_t {
  kSafetensors,
  kBurnpack,
  kMessagePack,
  kMessagePackGz,
  kJson,
  kJsonGz,
};

// "safetensors", "mpk.gz": also how the name of such a file ends.
const char* FormatName(FileFormat format);

// Whether it is a tree with the tensors in it, as MessagePack and JSON are.
inline bool IsBurnRecord(FileFormat format) {
  return format != FileFormat::kSafetensors && format != FileFormat::kBurnpack;
}

// The format that the end of a file's name stands for. InvalidArgument, listing the endings, if
// that is none of them.
absl::StatusOr<FileFormat> FormatForName(const std::filesystem::path& path);

// The entry of the metadata in which Stepwell's own files have their manifest.
inline constexpr const char* kManifestKey = "stepwell";

// The limits on what is read. docs/files.md lists them for users.
inline constexpr uint64_t kMaxHeaderBytes = uint64_t{100} << 20;
inline constexpr size_t kMaxNesting = 64;
inline constexpr size_t kMaxNodes = size_t{1} << 22;
inline constexpr uint64_t kMaxUnpackedBytes = uint64_t{100} << 30;

// A tensor whose values stay where they are, until they are asked for.
struct FileTensor {
  // The elements of a packed type are counted in bytes, here and in Read.
  uint64_t elements() const;
  bool EndsOnAByte() const;
  uint64_t bytes() const { return elements() * type.bytes; }

  // As safetensors has them, in which a complex number is one element.
  std::string ListedType() const;
  std::vector<uint64_t> ListedShape() const;

  // Fills `out` with elements from number `first` on, as `as`.
  absl::Status Read(uint64_t first, std::span<std::byte> out, const ElementType& as) const;

  // Gives `write` all of its bytes, as `type`, a piece at a time.
  absl::Status WriteTo(absl::FunctionRef<absl::Status(std::span<const std::byte>)> write) const;

  std::string name;
  std::vector<uint64_t> shape;
  ElementType type;  // In the model file.
  std::string id;    // Burn's, as records spell it. Empty if it has none.
  // Its last dimension is of the real and the imaginary part, and `type` is F32.
  bool complex = false;

  std::shared_ptr<const SharedFile> source;
  uint64_t offset = 0;
  ElementType source_type;
};

struct Contents {
  FileFormat format = FileFormat::kSafetensors;
  std::vector<FileTensor> tensors;              // In the order of their values.
  std::map<std::string, std::string> metadata;  // Without the fields of every Burn record.

  // The tree of a Burn module, as JSON, with all that is not a tensor. Empty if there is none.
  std::string structure;

  // Whether this is a Burn optimizer's record. If so, each name here and in `tensors` is a
  // parameter's id and a path in its state: "0400000000000.momentum.time".
  bool optimizer = false;
  std::map<std::string, uint64_t> counts;
};

// Recognises a file by what is in it, and checks all of it but its values. What has to be unpacked
// goes to an unnamed file in the temporary directory. DataLoss, with the cause, if it is damaged or
// past a limit, and InvalidArgument if it is of another kind. Blocks.
absl::StatusOr<Contents> ReadContents(const std::filesystem::path& path);
// The same for a file that is open. The parts that an index names are in `folder`.
absl::StatusOr<Contents> ReadContents(const std::shared_ptr<const SharedFile>& file,
                                      const std::filesystem::path& folder);

// The file appears whole or not at all. Blocks.
absl::Status WriteContents(const Contents& contents, const std::filesystem::path& path);
// Writes to a file descriptor, which may be a pipe. Blocks.
absl::Status StreamContents(const Contents& contents, int descriptor);

}  // namespace stepwell::storage
