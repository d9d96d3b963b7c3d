// Burn's named records, in MessagePack or JSON: {metadata, item, _b}. The item of a module is its
// tree of fields, with {id, param} at each parameter. That of an optimizer maps ids to states.

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "formats/models/formats.h"

namespace stepwell::storage {
namespace {

// The names of a wide, deep tree could otherwise take far more memory than the file.
constexpr size_t kLongestPath = 4096;

bool IsTensorNode(const Json& node) {
  return node.is_object() && node.contains("shape") &&
         (node.contains("bytes") || node.contains("value"));
}

bool IsOptimizerItem(const Json& item) {
  return item.is_object() && !item.empty() &&
         std::all_of(item.begin(), item.end(), [](const Json& entry) {
           return entry.contains("V1") && entry.size() == 1 && entry.at("V1").size() == 1;
         });
}

// Takes the tensors out of a tree, and leaves {"tensor": name, "dtype": ...} in the place of each.
class TensorCollector {
 public:
  TensorCollector(const std::vector<Blob>& blobs, Contents& contents)
      : blobs_(blobs), contents_(contents) {}

  absl::Status Walk(Json& node, const std::string& path, const std::string& id) {
    if (path.size() > kLongestPath)
      return StateLost("it has a name of over ", kLongestPath, " bytes");
    if (IsTensorNode(node)) return Take(node, path, id);
    if (node.is_binary()) return StateLost(Quoted(path), " has values and no shape");
    if (node.contains("id") && node.contains("param") && IsTensorNode(node.at("param"))) {
      return Take(node.at("param"), path, node.at("id").get<std::string>());
    }
    if (contents_.optimizer && node.is_number_unsigned())
      contents_.counts[path] = node.get<uint64_t>();
    if (!node.is_structured()) return absl::OkStatus();
    for (const auto& [key, child] : node.items()) {
      RETURN_IF_ERROR(Walk(child, path.empty() ? key : absl::StrCat(path, ".", key), id));
    }
    return absl::OkStatus();
  }

  // Adds the tensors to the contents in the file's order, which the tree has lost by sorting its
  // keys.
  void Finish() {
    std::ranges::stable_sort(found_, {}, &Found::first);
    for (Found& each : found_) contents_.tensors.push_back(std::move(each.second));
  }

 private:
  using Found = std::pair<uint64_t, FileTensor>;

  absl::Status Take(Json& node, const std::string& path, const std::string& id) {
    const bool legacy = !node.contains("bytes");
    const Json& values = node.at(legacy ? "value" : "bytes");
    if (!values.is_binary() && values != Json::array()) {
      return StateLost("the values of tensor ", Quoted(path), " are not numbers");
    }
    const uint64_t order = values.is_binary() ? values.get_binary().subtype() : blobs_.size();
    const Blob blob = values.is_binary() ? blobs_.at(order) : Blob{.doubles = legacy};
    if (blob.doubles != legacy)
      return StateLost("the values of tensor ", Quoted(path), " are bytes");

    const std::string name = path.empty() ? "tensor" : path;
    const Json dtype = legacy ? Json("F64") : node.at("dtype");
    ASSIGN_OR_RETURN(FileTensor tensor, DescribeTensor(name, dtype, node.at("shape"), blob.size));
    tensor.id = id;
    tensor.source = blob.file;
    tensor.offset = blob.offset;
    if (legacy) RETURN_IF_ERROR(SetLegacyType(tensor));
    found_.emplace_back(order, std::move(tensor));
    node = {{"tensor", name}, {"dtype", dtype}};
    return absl::OkStatus();
  }

  // An old {value, shape} record lists plain numbers, and gives their type only in its metadata. At
  // half precision, each number is the 16 bits of a value.
  absl::Status SetLegacyType(FileTensor& tensor) {
    const std::string& type = contents_.metadata["float"];
    if (type != "f64") tensor.type = ElementTypeOf(DType::kF32);
    if (!absl::StrContains(type, "f16") || tensor.elements() == 0) return absl::OkStatus();

    if (!halves_) {
      ASSIGN_OR_RETURN(halves_, SharedFile::Temporary());
    }
    const uint64_t offset = halves_->size();
    RETURN_IF_ERROR(tensor.WriteTo([&](std::span<const std::byte> piece) {
      std::vector<uint16_t> bits;
      for (const float number :
           std::span(reinterpret_cast<const float*>(piece.data()), piece.size() / 4)) {
        if (!(number >= 0 && number <= UINT16_MAX) ||
            static_cast<float>(static_cast<uint16_t>(number)) != number) {
          return StateLost("tensor ", Quoted(tensor.name), " has ", number, " for 16 bits");
        }
        bits.push_back(static_cast<uint16_t>(number));
      }
      return halves_->Append(std::as_bytes(std::span(bits)));
    }));
    tensor.type = tensor.source_type = ElementTypeOf(DType::kF16);
    tensor.source = halves_;
    tensor.offset = offset;
    return absl::OkStatus();
  }

  const std::vector<Blob>& blobs_;
  Contents& contents_;
  std::vector<Found> found_;
  std::shared_ptr<SharedFile> halves_;
};

}  // namespace

absl::StatusOr<Contents> ReadBurnRecord(Document& document, FileFormat format) {
  Json& root = document.root;
  if (!root.contains("item") || !root.contains("metadata")) {
    return InvalidArgument(R"(it is neither a Burn record, with "metadata" and "item", nor the )",
                           R"(index of a checkpoint, with "weight_map")");
  }
  Json& item = root.at("item");
  Contents contents{.format = format,
                    .metadata = StringsOf(root.at("metadata")),
                    .optimizer = IsOptimizerItem(item)};
  TensorCollector collector(document.blobs, contents);
  if (contents.optimizer) {
    for (const auto& [id, entry] : item.items()) {
      RETURN_IF_ERROR(collector.Walk(entry.at("V1").front(), id, id));  // Past "Rank2" or the like.
    }
  } else {
    RETURN_IF_ERROR(collector.Walk(item, "", ""));
    contents.structure = item.dump();
  }
  collector.Finish();
  for (const char* key : {"float", "int", "format", "version", "settings"}) {
    contents.metadata.erase(key);
  }
  return contents;
}

}  // namespace stepwell::storage
