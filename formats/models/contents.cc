#include "formats/models/contents.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <istream>
#include <numeric>
#include <set>
#include <sstream>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_stream.h"
#include "formats/models/formats.h"
#include "tensor/chunks.h"

namespace stepwell::storage {
namespace {

using namespace std::string_view_literals;

// In the order of FileFormat.
constexpr std::array kFormatNames = {"safetensors", "bpk", "mpk", "mpk.gz", "json", "json.gz"};

// A safetensors file starts with a length of under 4 GiB, and then JSON. Neither text nor gzip data
// starts that way.
bool StartsAsSafetensors(std::string_view start) {
  return start.size() > 8 && start.substr(4, 4) == "\0\0\0\0"sv &&
         absl::StrContains("{ \t\r\n", start[8]);
}

// Whether it is text in which nothing but white space comes before a brace.
bool MayStartJson(std::string_view start) {
  std::stringbuf bytes{std::string(start)};
  TextStream text(bytes);
  char first = '{';
  std::istream(&text) >> first;
  return first == '{';
}

// An .npz is a zip archive of arrays, and the first entry's name ends its fixed header.
bool StartsAsNpz(std::string_view start) {
  constexpr size_t kLengthAt = 26;
  constexpr size_t kNameAt = 30;
  if (!start.starts_with("PK\3\4") || start.size() < kNameAt) return false;
  uint16_t length = 0;
  std::memcpy(&length, &start[kLengthAt], sizeof(length));
  return start.substr(kNameAt, length).ends_with(".npy");
}

absl::Status ExplainForeign(std::string_view start) {
  if (StartsAsNpz(start)) {
    return InvalidArgument("it is a NumPy .npz; convert it with safetensors.numpy.save_file(",
                           "dict(numpy.load(PATH)), \"model.safetensors\")");
  }
  if (start.starts_with("\x93NUMPY")) {
    return InvalidArgument("it is a NumPy .npy; convert it with safetensors.numpy.save_file(",
                           "{NAME: numpy.load(PATH)}, \"model.safetensors\")");
  }
  const bool pickle = start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
  if (pickle || start.starts_with("PK\3\4")) {
    return InvalidArgument("it is a pickle or a zip archive, as torch.save writes, and loading a ",
                           "pickle can run code; convert it with safetensors.torch.save_file(",
                           "torch.load(PATH, weights_only=True), \"model.safetensors\")");
  }
  if (start.starts_with("\3f32") || start.starts_with("\3f64") || start.substr(1, 6) == "half::") {
    return InvalidArgument("it is a record from Burn's BinFileRecorder, which has no names and ",
                           "cannot be read without the model's code; load it in Burn, and save it ",
                           "with NamedMpkFileRecorder or as a burnpack");
  }
  if (start.starts_with("version https://git-lfs")) {
    return InvalidArgument("it is a Git LFS pointer, and not the file itself; run `git lfs pull`");
  }
  return InvalidArgument(
      "it is not safetensors, a burnpack, or a Burn record in MessagePack or JSON");
}

absl::StatusOr<Contents> ReadAnyFormat(const std::shared_ptr<const SharedFile>& file,
                                       const std::filesystem::path& folder) {
  // Before any unpacking, since the length of a header may look like gzip's magic number.
  std::string raw(std::min<uint64_t>(file->size(), 16), '\0');
  RETURN_IF_ERROR(file->Read(0, std::as_writable_bytes(std::span(raw))));
  if (StartsAsSafetensors(raw)) return ReadSafetensors(file);
  if (raw.starts_with("NRUB")) return ReadBurnpack(file);

  ByteStream stream(file);
  const std::string_view start = stream.Peek();
  if (start.empty()) return stream.status().ok() ? StateLost("the file is empty") : stream.status();

  if (StartsAsSafetensors(start) || start.starts_with("NRUB")) {
    return InvalidArgument("it is compressed; unpack it with gunzip");
  }
  if (const auto first = static_cast<uint8_t>(start[0]); first > 0x80 && first <= 0x8f) {
    ASSIGN_OR_RETURN(Document document, ParseMessagePack(stream));
    return ReadBurnRecord(
        document, stream.compressed() ? FileFormat::kMessagePackGz : FileFormat::kMessagePack);
  }
  if (!MayStartJson(start)) return ExplainForeign(start);
  ASSIGN_OR_RETURN(Document document, ParseJson(stream));
  if (document.root.contains("weight_map")) return ReadIndex(document.root, folder);
  return ReadBurnRecord(document, stream.compressed() ? FileFormat::kJsonGz : FileFormat::kJson);
}

absl::Status CheckWritable(const Contents& contents) {
  std::set<std::string_view> names;
  for (const FileTensor& tensor : contents.tensors) {
    if (!names.insert(tensor.name).second) {
      return InvalidArgument("the file would have two entries called ", Quoted(tensor.name));
    }
    if (tensor.type.opaque && contents.format != FileFormat::kSafetensors) {
      return InvalidArgument(Quoted(tensor.name), " is of type ", tensor.ListedType(),
                             ", which Burn's formats lack; use .safetensors");
    }
  }
  return absl::OkStatus();
}

uint64_t ProductOf(const std::vector<uint64_t>& shape) {
  return std::reduce(shape.begin(), shape.end(), uint64_t{1}, std::multiplies());
}

}  // namespace

const char* FormatName(FileFormat format) { return kFormatNames.at(static_cast<size_t>(format)); }

absl::StatusOr<FileFormat> FormatForName(const std::filesystem::path& path) {
  for (size_t index = 0; index < kFormatNames.size(); ++index) {
    if (absl::EndsWithIgnoreCase(path.string(), absl::StrCat(".", kFormatNames.at(index)))) {
      return static_cast<FileFormat>(index);
    }
  }
  return InvalidArgument("the name of ", Quoted(path), " must say its format; end it with .",
                         absl::StrJoin(kFormatNames, ", ."));
}

uint64_t FileTensor::elements() const {
  return type.packed_bits == 0 ? ProductOf(shape) : ProductOf(shape) * type.packed_bits / 8;
}

bool FileTensor::EndsOnAByte() const { return ProductOf(shape) * type.packed_bits % 8 == 0; }

std::string FileTensor::ListedType() const {
  return complex ? kComplexType : std::string(type.name);
}

std::vector<uint64_t> FileTensor::ListedShape() const {
  return {shape.begin(), shape.end() - (complex ? 1 : 0)};
}

absl::Status FileTensor::Read(uint64_t first, std::span<std::byte> out,
                              const ElementType& as) const {
  const uint64_t start = offset + first * source_type.bytes;
  if (as == source_type) return source->Read(start, out);
  std::vector<std::byte> raw(out.size() / as.bytes * source_type.bytes);
  RETURN_IF_ERROR(source->Read(start, raw));
  return Annotate(ConvertElements(raw, source_type, out, as), "tensor ", Quoted(name));
}

absl::Status FileTensor::WriteTo(
    absl::FunctionRef<absl::Status(std::span<const std::byte>)> write) const {
  std::vector<std::byte> piece;
  for (size_t chunk = 0; chunk < ChunkCount(elements()); ++chunk) {
    piece.resize(ChunkElements(elements(), chunk) * type.bytes);
    RETURN_IF_ERROR(Read(chunk * kChunkElements, piece, type));
    RETURN_IF_ERROR(write(piece));
  }
  return absl::OkStatus();
}

absl::StatusOr<Contents> ReadContents(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const SharedFile> file, SharedFile::Open(path));
  return ReadContents(file, path.parent_path());
}

absl::StatusOr<Contents> ReadContents(const std::shared_ptr<const SharedFile>& file,
                                      const std::filesystem::path& folder) {
  try {
    ASSIGN_OR_RETURN(Contents contents, ReadAnyFormat(file, folder));
    std::set<std::string_view> names;
    for (const FileTensor& tensor : contents.tensors) {
      if (!names.insert(tensor.name).second) {
        return StateLost("two tensors are called ", Quoted(tensor.name));
      }
    }
    return contents;
  } catch (const Json::exception& error) {  // A field is missing, or is of the wrong type.
    const std::string what = error.what();
    return StateLost("its layout is wrong: ", Quoted(what.substr(what.find(' ') + 1)));
  }
}

absl::Status WriteContents(const Contents& contents, const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::shared_ptr<SharedFile> file, SharedFile::Unnamed(path.parent_path()));
  RETURN_IF_ERROR(StreamContents(contents, file->descriptor()));
  return file->Publish(path);
}

absl::Status StreamContents(const Contents& contents, int descriptor) {
  RETURN_IF_ERROR(CheckWritable(contents));
  const FileFormat format = contents.format;
  ByteSink sink(descriptor, format == FileFormat::kMessagePackGz || format == FileFormat::kJsonGz);
  try {
    if (format == FileFormat::kSafetensors) {
      RETURN_IF_ERROR(WriteSafetensors(contents, sink));
    } else {
      RETURN_IF_ERROR(format == FileFormat::kBurnpack ? WriteBurnpack(contents, sink)
                                                      : WriteBurnRecord(contents, sink));
    }
  } catch (const Json::exception& error) {
    return InvalidArgument("the model does not fit this format: ", Quoted(error.what()));
  }
  return sink.Finish();
}

}  // namespace stepwell::storage
