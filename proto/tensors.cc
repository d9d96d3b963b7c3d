#include "proto/tensors.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"

namespace stepwell {

uint64_t ElementCount(const v1::Tensor& tensor) {
  uint64_t count = 1;
  for (const uint64_t dimension : tensor.shape()) count *= dimension;
  return count;
}

uint64_t ByteCount(const v1::Tensor& tensor) {
  return ElementCount(tensor) * ElementBytes(FromProto(tensor.dtype()));
}

std::string Describe(const v1::Tensor& tensor) {
  if (tensor.role() == v1::ROLE_STATE) {
    return absl::StrCat("state ", Quoted(tensor.slot()), " of ", Quoted(tensor.name()));
  }
  return (tensor.role() == v1::ROLE_BUFFER ? "buffer " : "parameter ") + Quoted(tensor.name());
}

std::string DescribeShape(const v1::Tensor& tensor) {
  return absl::StrCat("[", absl::StrJoin(tensor.shape(), ", "), "]");
}

}  // namespace stepwell
