#include "formats/models/published.h"

#include <optional>

#include "absl/strings/str_cat.h"
#include "proto/tensors.h"

namespace stepwell::storage {

FileTensor DescribePublished(const v1::Tensor& spec) {
  const size_t width = ElementBytes(FromProto(spec.dtype()));
  FileTensor tensor = {.shape = {spec.shape().begin(), spec.shape().end()}};
  const std::optional<ElementType> named = FindElementType(spec.file_dtype());
  if (spec.file_dtype() == kComplexType && width == 2 * sizeof(float)) {
    tensor.type = ElementTypeOf(DType::kF32);
    tensor.complex = true;
    tensor.shape.push_back(2);
  } else if (named && named->bytes == width && named->packed_bits == 0) {
    tensor.type = *named;
  } else {
    tensor.type = *FindElementType(absl::StrCat("U", 8 * width));
  }
  tensor.source_type = tensor.type;
  return tensor;
}

}  // namespace stepwell::storage
