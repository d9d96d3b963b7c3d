// Writes what burn_record_reader.cc reads, as Burn 0.16 to 0.21 do.

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "formats/models/formats.h"

namespace stepwell::storage {
namespace {

Json TensorNode(const FileTensor& tensor, size_t index, const Json& dtype_when_read = {}) {
  // Releases of Burn spell Bool in different ways, so it is best left as it came.
  const Json boolean = dtype_when_read.is_null() ? Json("Bool") : dtype_when_read;
  const bool is_bool = tensor.type.name == "BOOL" || dtype_when_read.contains("Bool");
  return {{"bytes", Reference(index)},
          {"shape", tensor.shape},
          {"dtype", is_bool ? boolean : Json(tensor.type.name)}};
}

// Puts tensors in the places that name them, and takes them out of `unplaced`. A place whose tensor
// is gone becomes null.
void FillPlaces(Json& node, const std::vector<FileTensor>& tensors,
                std::map<std::string, size_t>& unplaced) {
  if (node.contains("tensor") && node.contains("dtype") && node.at("tensor").is_string()) {
    const auto found = unplaced.extract(node.at("tensor").get<std::string>());
    node = found.empty() ? Json()
                         : TensorNode(tensors[found.mapped()], found.mapped(), node.at("dtype"));
  } else if (node.is_structured()) {
    for (Json& child : node) FillPlaces(child, tensors, unplaced);
    if (node.contains("param") && node.contains("id") && node.at("param").is_null()) node = nullptr;
  }
}

absl::Status Insert(Json& root, const std::string& path, Json value) {
  const std::vector<std::string> keys = absl::StrSplit(path, '.');
  Json* node = keys.size() < kMaxNesting - 8 ? &root : nullptr;
  for (const std::string& key : keys) {
    const bool open = node != nullptr && (node->is_null() || node->is_object());
    node = open && !node->contains("param") ? &(*node)[key] : nullptr;
  }
  if (node == nullptr || !node->is_null()) {
    return InvalidArgument(Quoted(path),
                           " has no place in a Burn module; use .bpk or .safetensors");
  }
  *node = std::move(value);
  return absl::OkStatus();
}

// An object whose keys are 0, 1, 2 and so on was a Vec of modules.
void RestoreLists(Json& node) {
  if (!node.is_structured()) return;
  for (Json& child : node) RestoreLists(child);
  size_t count = 0;
  while (node.contains(std::to_string(count))) ++count;
  if (count == 0 || count != node.size()) return;
  Json list = Json::array();
  for (size_t index = 0; index < count; ++index)
    list.push_back(std::move(node[std::to_string(index)]));
  node = std::move(list);
}

absl::StatusOr<Json> ModuleItem(const Contents& contents) {
  Json item = Json::object();
  if (!contents.structure.empty()) {
    ASSIGN_OR_RETURN(item, ParseText(contents.structure));
  }
  std::map<std::string, size_t> unplaced;
  for (size_t index = 0; index < contents.tensors.size(); ++index) {
    unplaced[contents.tensors[index].name] = index;
  }
  FillPlaces(item, contents.tensors, unplaced);
  for (const auto& [name, index] : unplaced) {
    const FileTensor& tensor = contents.tensors[index];
    RETURN_IF_ERROR(Insert(item, name, {{"id", tensor.id}, {"param", TensorNode(tensor, index)}}));
  }
  if (contents.structure.empty()) RestoreLists(item);
  return item;
}

absl::StatusOr<Json> OptimizerItem(const Contents& contents) {
  Json states = Json::object();
  std::map<std::string, size_t> ranks;
  for (size_t index = 0; index < contents.tensors.size(); ++index) {
    const FileTensor& tensor = contents.tensors[index];
    RETURN_IF_ERROR(Insert(states, tensor.name, TensorNode(tensor, index)));
    ranks[tensor.id] = tensor.shape.size();
  }
  for (const auto& [name, count] : contents.counts) RETURN_IF_ERROR(Insert(states, name, count));
  Json item = Json::object();
  for (const auto& [id, rank] : ranks) item[id]["V1"][absl::StrCat("Rank", rank)] = states.at(id);
  return item;
}

// Burn needs these to be there, and uses them only to word its errors.
Json MetadataOf(const Contents& contents, bool json) {
  const auto has = [&](std::string_view type) {
    return std::ranges::any_of(contents.tensors,
                               [&](const auto& each) { return each.type.name == type; });
  };
  const int precision = has("F16") ? 0 : has("F64") ? 2 : 1;
  const auto pick = [&](std::array<const char*, 3> names) { return names.at(precision); };
  Json metadata = contents.metadata;
  metadata["float"] = pick({"half::binary16::f16", "f32", "f64"});
  metadata["int"] = pick({"i16", "i32", "i64"});
  metadata["settings"] = absl::StrCat(pick({"Half", "Full", "Double"}), "PrecisionSettings");
  metadata["format"] = json ? "stepwell::Json" : "stepwell::NamedMpk";
  metadata["version"] = "0.16.1";
  return metadata;
}

}  // namespace

absl::Status WriteBurnRecord(const Contents& contents, ByteSink& sink) {
  const bool json = contents.format == FileFormat::kJson || contents.format == FileFormat::kJsonGz;
  Json root = {{"metadata", MetadataOf(contents, json)}, {"_b", json ? Json() : Json::array()}};
  ASSIGN_OR_RETURN(root["item"],
                   contents.optimizer ? OptimizerItem(contents) : ModuleItem(contents));
  return json ? WriteJson(root, contents.tensors, sink)
              : WriteMessagePack(root, contents.tensors, sink);
}

}  // namespace stepwell::storage
