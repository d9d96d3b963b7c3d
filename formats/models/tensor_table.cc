// The descriptions of tensors, which every format spells in nearly the same way.

#include <algorithm>
#include <tuple>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "formats/models/formats.h"

namespace stepwell::storage {
namespace {

// Far beyond any file, and low enough that no sum of sizes overflows.
constexpr uint64_t kLargestSize = uint64_t{1} << 52;

bool IsSize(const Json& number) {
  return number.is_number_unsigned() && number.get<uint64_t>() <= kLargestSize;
}

// Newer Burns say how a Bool is stored, as {"Bool": "U32"}.
std::string TypeName(const Json& dtype) {
  if (!dtype.is_object() || dtype.size() != 1) return dtype.get<std::string>();
  return dtype.value("Bool", Json()) == "U32" ? "U32" : dtype.begin().key();
}

}  // namespace

absl::StatusOr<FileTensor> DescribeTensor(const std::string& name, const Json& dtype,
                                          const Json& shape, uint64_t bytes) {
  const bool complex = TypeName(dtype) == kComplexType;
  const std::optional<ElementType> type = FindElementType(complex ? "F32" : TypeName(dtype));
  if (!type) {
    return InvalidArgument("tensor ", Quoted(name), " is of type ", Quoted(TypeName(dtype)),
                           "; convert it to one of safetensors' types");
  }
  FileTensor tensor{.name = name, .type = *type, .complex = complex, .source_type = *type};
  uint64_t room = kLargestSize;
  for (const Json& dimension : shape.get_ref<const Json::array_t&>()) {
    if (IsSize(dimension)) room /= std::max<uint64_t>(dimension.get<uint64_t>(), 1);
    if (!IsSize(dimension) || room == 0) {
      return StateLost("tensor ", Quoted(name), " has an impossible shape");
    }
    tensor.shape.push_back(dimension.get<uint64_t>());
  }
  if (complex) tensor.shape.push_back(2);
  if (!tensor.EndsOnAByte()) return StateLost("tensor ", Quoted(name), " ends inside a byte");
  if (tensor.bytes() != bytes) {
    return StateLost("tensor ", Quoted(name), " has ", bytes,
                     " bytes, and its shape and type need ", tensor.bytes());
  }
  return tensor;
}

absl::StatusOr<std::vector<FileTensor>> ListTensors(const Json& table) {
  std::vector<FileTensor> tensors;
  for (const auto& [name, entry] : table.get_ref<const Json::object_t&>()) {
    const Json& offsets = entry.at("data_offsets");
    if (offsets.size() != 2 || !IsSize(offsets.at(0)) || !IsSize(offsets.at(1)) ||
        offsets.at(0) > offsets.at(1)) {
      return StateLost("tensor ", Quoted(name), " has impossible offsets");
    }
    const auto start = offsets.at(0).get<uint64_t>();
    ASSIGN_OR_RETURN(tensors.emplace_back(),
                     DescribeTensor(name, entry.at("dtype"), entry.at("shape"),
                                    offsets.at(1).get<uint64_t>() - start));
    tensors.back().offset = start;
  }
  std::ranges::stable_sort(tensors, {}, [](const FileTensor& tensor) {
    return std::pair(tensor.offset, tensor.bytes());
  });
  for (size_t index = 1; index < tensors.size(); ++index) {
    const FileTensor& before = tensors[index - 1];
    if (before.offset + before.bytes() > tensors[index].offset) {
      return StateLost("tensors ", Quoted(before.name), " and ", Quoted(tensors[index].name),
                       " overlap");
    }
  }
  return tensors;
}

absl::Status Locate(std::vector<FileTensor>& tensors, const std::shared_ptr<const SharedFile>& file,
                    uint64_t start) {
  for (FileTensor& tensor : tensors) {
    tensor.source = file;
    tensor.offset += start;
    if (tensor.bytes() > 0 && tensor.offset + tensor.bytes() > file->size()) {
      return StateLost("the file is cut short, before the end of tensor ", Quoted(tensor.name));
    }
  }
  return absl::OkStatus();
}

std::map<std::string, std::string> StringsOf(const Json& object) {
  std::map<std::string, std::string> strings;
  if (object.is_null()) return strings;
  std::ignore = object.dump();  // Throws unless it is UTF-8, which only JSON's parser has checked.
  for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
    if (value.is_string()) strings[key] = value.get<std::string>();
  }
  return strings;
}

}  // namespace stepwell::storage
