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

std::optional<uint64_t> CheckedElementCount(const v1::Tensor& tensor) {
  // Far beyond any machine, and low enough that no size in bytes overflows.
  constexpr uint64_t kMostElements = uint64_t{1} << 56;
  if (std::ranges::count(tensor.shape(), 0U) > 0) return 0;
  uint64_t count = 1;
  for (const uint64_t dimension : tensor.shape()) {
    if (dimension > kMostElements / count) return std::nullopt;
    count *= dimension;
  }
  return count;
}

uint32_t RecordWidth(const v1::Tensor& table) {
  uint32_t width = DimOf(table);
  for (const v1::Table::Slot& slot : table.table().slots()) width += slot.width();
  return width;
}

uint32_t WidthOf(const v1::Tensor& table, v1::Rows::Form form) {
  if (form == v1::Rows::FORM_VALUES) return DimOf(table);
  if (form == v1::Rows::FORM_RECORDS) return RecordWidth(table);
  return form == v1::Rows::FORM_SIGHTINGS ? 1 : 0;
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

bool IsUncut(const v1::Tensor& tensor) {
  const uint64_t elements = ElementCount(tensor);
  return std::ranges::all_of(tensor.cuts(),
                             [&](uint64_t cut) { return cut == 0 || cut == elements; });
}

void ClearProgress(v1::Tensor& tensor) {
  tensor.clear_steps();
  tensor.clear_optimizer();
  tensor.clear_scalars();
}

uint64_t ByteCount(const v1::Tensor& tensor) {
  return OwnPart(tensor).count * ElementBytes(FromProto(tensor.dtype()));
}

std::string Describe(const v1::Tensor& tensor) {
  if (tensor.role() == v1::ROLE_STATE) {
    return absl::StrCat("state ", Quoted(tensor.slot()), " of ", Quoted(tensor.name()));
  }
  if (tensor.role() == v1::ROLE_TABLE) return "table " + Quoted(tensor.name());
  if (tensor.role() == v1::ROLE_PUBLISHED) return "tensor " + Quoted(tensor.name());
  return (tensor.role() == v1::ROLE_BUFFER ? "buffer " : "parameter ") + Quoted(tensor.name());
}

std::string DescribeShape(const v1::Tensor& tensor) {
  return absl::StrCat("[", absl::StrJoin(tensor.shape(), ", "), "]");
}

}  // namespace stepwell
