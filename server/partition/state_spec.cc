#include "server/partition/state_spec.h"

#include <string>

#include "proto/tensors.h"
#include "tensor/chunks.h"

namespace stepwell::server {
namespace {

// The dimension that a factor is a mean over.
int ReducedDimension(const v1::Tensor& parameter, std::string_view factor) {
  return parameter.shape_size() - (factor == "row_var" ? 1 : 2);
}

}  // namespace

bool IsFactor(const v1::Tensor& parameter, std::string_view slot) {
  return (slot == "row_var" || slot == "col_var") && parameter.shape_size() >= 2 &&
         ElementCount(parameter) > 0;
}

v1::Tensor StateSpec(const v1::Tensor& parameter, std::string_view slot) {
  v1::Tensor spec = parameter;
  spec.set_role(v1::ROLE_STATE);
  spec.set_slot(std::string(slot));
  spec.clear_aliases();
  spec.clear_shares();
  if (!IsFactor(parameter, slot)) return spec;
  spec.set_shape(ReducedDimension(parameter, slot), 1);
  const uint64_t elements = ElementCount(spec);
  for (uint64_t& cut : *spec.mutable_cuts()) cut = cut == 0 ? 0 : elements;
  return spec;
}

size_t SlotElements(const v1::Tensor& parameter, std::string_view slot, size_t index) {
  uint64_t elements = OwnPart(parameter).count;
  if (IsFactor(parameter, slot)) elements /= parameter.shape(ReducedDimension(parameter, slot));
  return index < ChunkCount(elements) ? ChunkElements(elements, index) : 0;
}

}  // namespace stepwell::server
