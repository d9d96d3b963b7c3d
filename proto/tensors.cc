#include "proto/tensors.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "tensor/chunks.h"

namespace stepwell {

uint64_t ElementCount(const v1::Tensor& tensor) {
  uint64_t count = 1;
  for (const uint64_t dimension : tensor.shape()) count *= dimension;
  return count;
}

Part PartOf(const v1::Tensor& tensor, size_t shard) {
  if (tensor.cuts().empty()) return {.count = ElementCount(tensor)};
  const uint64_t* const cut = tensor.cuts().data() + shard;
  return {.offset = cut[0], .count = cut[1] - cut[0]};
}

bool HasSoundCuts(const v1::Tensor& tensor) {
  const auto& cuts = tensor.cuts();
  if (cuts.empty()) return true;
  const uint64_t elements = ElementCount(tensor);
  const auto between_chunks = [&](uint64_t cut) {
    return cut % kChunkElements == 0 || cut == elements;
  };
  return tensor.shard() < static_cast<uint32_t>(cuts.size() - 1) && cuts[0] == 0 &&
         cuts[cuts.size() - 1] == elements && std::is_sorted(cuts.begin(), cuts.end()) &&
         std::all_of(cuts.begin(), cuts.end(), between_chunks);
}

uint64_t ByteCount(const v1::Tensor& tensor) {
  return OwnPart(tensor).count * ElementBytes(FromProto(tensor.dtype()));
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
