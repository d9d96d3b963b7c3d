// The shapes of optimizer state. A slot has its parameter's, but for the factors: "row_var" and
// "col_var" of a parameter that has two dimensions or more, and is not empty.

#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "stepwell/v1/tensor.pb.h"

namespace stepwell::server {

bool IsFactor(const v1::Tensor& parameter, std::string_view slot);

// Describes that slot of `parameter`, on the shards that hold it. A factor's parameter is uncut.
v1::Tensor StateSpec(const v1::Tensor& parameter, std::string_view slot);

// How many floats of the slot go with chunk `index` of this shard's part of the parameter.
size_t SlotElements(const v1::Tensor& parameter, std::string_view slot, size_t index);

// Whether memory the size of the parameter is promised for the slot. The factors share one promise.
inline bool IsPromisedRoom(std::string_view slot) { return slot != "col_var"; }

}  // namespace stepwell::server
