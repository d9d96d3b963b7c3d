// Burnpack: a magic number, a version, the length of a CBOR header, the header, and aligned values.

#include <algorithm>

#include "absl/strings/numbers.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "formats/models/burn_ids.h"
#include "formats/models/formats.h"

namespace stepwell::storage {
namespace {

constexpr size_t kPreambleBytes = 10;
constexpr uint16_t kPackVersion = 1;
constexpr const char* kRankSuffix = ".__rank";

uint64_t Aligned(uint64_t offset) { return (offset + 255) / 256 * 256; }

// In an optimizer's names a burnpack has the parameter's id in decimal, and Contents in base 32.
absl::StatusOr<std::string> WithSpelledId(const std::string& name) {
  const size_t dot = name.find('.');
  uint64_t id = 0;
  if (dot != std::string::npos && absl::SimpleAtoi(name.substr(0, dot), &id)) {
    return SpellBurnId(id) + name.substr(dot);
  }
  return StateLost("the optimizer's entry ", Quoted(name), " does not start with an id");
}

absl::Status ReadOptimizerNames(const Json& scalars, Contents& contents) {
  for (const auto& [name, scalar] : scalars.items())
    contents.optimizer |= name.ends_with(kRankSuffix);
  if (!contents.optimizer) return absl::OkStatus();
  for (const auto& [name, scalar] : scalars.items()) {
    ASSIGN_OR_RETURN(const std::string spelled, WithSpelledId(name));
    if (scalar.contains("UInt")) contents.counts[spelled] = scalar.at("UInt").get<uint64_t>();
  }
  for (FileTensor& tensor : contents.tensors) {
    ASSIGN_OR_RETURN(tensor.name, WithSpelledId(tensor.name));
    tensor.id = tensor.name.substr(0, tensor.name.find('.'));
  }
  return absl::OkStatus();
}

// The limits of Burn's reader, as of burn-pack 0.22.
constexpr size_t kMostPackTensors = 100'000;
constexpr uint64_t kLargestPackTensor = uint64_t{10} << 30;
constexpr uint64_t kLargestPack = uint64_t{100} << 30;

absl::Status CheckBurnCanRead(const Contents& contents, uint64_t header_bytes,
                              uint64_t file_bytes) {
  const auto refuse = [](const std::string& what) {
    return InvalidArgument("Burn would refuse a burnpack with ", what, "; use .safetensors");
  };
  if (contents.tensors.size() > kMostPackTensors) {
    return refuse(absl::StrCat("over ", kMostPackTensors, " tensors"));
  }
  for (const FileTensor& tensor : contents.tensors) {
    if (tensor.bytes() <= kLargestPackTensor) continue;
    return refuse(Quoted(tensor.name) + ", which is over " + FormatBytes(kLargestPackTensor));
  }
  if (header_bytes > kMaxHeaderBytes)
    return refuse("a header over " + FormatBytes(kMaxHeaderBytes));
  return file_bytes > kLargestPack ? refuse("over " + FormatBytes(kLargestPack)) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<Contents> ReadBurnpack(const std::shared_ptr<const SharedFile>& file) {
  uint16_t version = 0;
  uint32_t header_bytes = 0;
  RETURN_IF_ERROR(file->Read(4, std::as_writable_bytes(std::span(&version, 1))));
  RETURN_IF_ERROR(file->Read(6, std::as_writable_bytes(std::span(&header_bytes, 1))));
  if (version > kPackVersion) {
    return absl::UnimplementedError(
        absl::StrCat("it is a burnpack of version ", version, "; upgrade Stepwell"));
  }
  ASSIGN_OR_RETURN(const Json header, ParseHeader(*file, kPreambleBytes, header_bytes, true));

  Contents contents{.format = FileFormat::kBurnpack,
                    .metadata = StringsOf(header.value("metadata", Json()))};
  const Json& table = header.at("tensors");
  ASSIGN_OR_RETURN(contents.tensors, ListTensors(table));
  bool aligned = true;
  uint64_t data_bytes = 0;
  for (FileTensor& tensor : contents.tensors) {
    const Json id = table.at(tensor.name).value("param_id", Json());
    if (!id.is_null()) tensor.id = SpellBurnId(id.get<uint64_t>());
    aligned &= tensor.offset == Aligned(tensor.offset);
    data_bytes = tensor.offset + tensor.bytes();
  }

  // Burn 0.19 wrote no padding, under the same version. A padded file that was cut short by just
  // the length of its padding still has zeros there, which weights do not start with.
  uint64_t start = kPreambleBytes + header_bytes;
  bool padded = start + data_bytes != file->size();
  if (!padded && aligned) {
    std::vector<std::byte> padding(std::min(Aligned(start), file->size()) - start);
    RETURN_IF_ERROR(file->Read(start, padding));
    padded = contents.tensors.size() > 1 &&
             std::ranges::count(padding, std::byte{0}) == std::ssize(padding);
  }
  if (padded) start = Aligned(start);
  RETURN_IF_ERROR(Locate(contents.tensors, file, start));
  if (file->size() > start + data_bytes) return StateLost("it has more bytes after its end");
  RETURN_IF_ERROR(ReadOptimizerNames(header.value("scalars", Json::object()), contents));
  return contents;
}

absl::Status WriteBurnpack(const Contents& contents, ByteSink& sink) {
  Json header = {{"tensors", Json::object()}, {"metadata", contents.metadata}};
  uint64_t end = 0;
  for (const FileTensor& tensor : contents.tensors) {
    const uint64_t start = Aligned(end);
    end = start + tensor.bytes();
    const uint64_t id = BurnIdNumber(tensor.id);
    const Json dtype =
        tensor.type.name == "BOOL" ? Json({{"Bool", "Native"}}) : Json(tensor.type.name);
    header["tensors"][contents.optimizer ? WithDecimalId(tensor.name) : tensor.name] = {
        {"dtype", dtype},
        {"shape", tensor.shape},
        {"data_offsets", {start, end}},
        {"param_id", id}};
    if (contents.optimizer)
      header["scalars"][absl::StrCat(id, kRankSuffix)]["UInt"] = tensor.shape.size();
  }
  for (const auto& [name, count] : contents.counts)
    header["scalars"][WithDecimalId(name)]["UInt"] = count;

  const std::vector<uint8_t> cbor = Json::to_cbor(header);
  RETURN_IF_ERROR(
      CheckBurnCanRead(contents, cbor.size(), Aligned(kPreambleBytes + cbor.size()) + end));
  const auto header_bytes = static_cast<uint32_t>(cbor.size());
  RETURN_IF_ERROR(sink.Write("NRUB"));
  RETURN_IF_ERROR(sink.Write(std::as_bytes(std::span(&kPackVersion, 1))));
  RETURN_IF_ERROR(sink.Write(std::as_bytes(std::span(&header_bytes, 1))));
  RETURN_IF_ERROR(sink.Write(std::as_bytes(std::span(cbor))));
  const auto pad = [&] {
    return sink.Write(std::string(Aligned(sink.written()) - sink.written(), '\0'));
  };
  RETURN_IF_ERROR(pad());
  for (const FileTensor& tensor : contents.tensors) {
    RETURN_IF_ERROR(pad());
    RETURN_IF_ERROR(
        tensor.WriteTo([&](std::span<const std::byte> piece) { return sink.Write(piece); }));
  }
  return absl::OkStatus();
}

}  // namespace stepwell::storage
