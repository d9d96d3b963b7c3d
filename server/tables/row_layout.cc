#include "server/tables/row_layout.h"

#include <algorithm>
#include <cmath>

#include "proto/tensors.h"

namespace stepwell::server {
namespace {

// From these on, rounding to nearest gives an infinity.
constexpr float kF16Overflow = 0x1.ffep15F;
constexpr float kBF16Overflow = 0x1.ffp127F;

}  // namespace

RowLayout::RowLayout(const v1::Tensor& table, v1::Rows::Form form) {
  const auto add = [this](uint32_t width, DType dtype) {
    bytes_ += columns_.emplace_back(Column{width, dtype, bytes_}).bytes();
  };
  if (form == v1::Rows::FORM_SIGHTINGS) add(1, DType::kF32);
  if (form == v1::Rows::FORM_RECORDS) {
    add(DimOf(table), FromProto(table.table().dtype()));
    // Sums and moments of squares need float32's range, which of the two only bfloat16 has.
    for (const v1::Table::Slot& slot : table.table().slots()) {
      add(slot.width(), narrow() && slot.width() > 1 ? DType::kBF16 : DType::kF32);
    }
  }
  bytes_ = (bytes_ + 7) / 8 * 8;
}

void RowLayout::Read(const std::byte* row, std::span<float> floats) const {
  for (auto column = columns_.begin(); !floats.empty(); floats = floats.subspan(column++->width)) {
    column->Read(row, floats.data());
  }
}

void RowLayout::Write(std::span<const float> floats, std::byte* row) const {
  for (auto column = columns_.begin(); !floats.empty(); floats = floats.subspan(column++->width)) {
    column->Write(floats.data(), row);
  }
}

bool RowLayout::CanHold(std::span<const float> floats) const {
  for (auto column = columns_.begin(); !floats.empty(); floats = floats.subspan(column++->width)) {
    if (column->dtype == DType::kF32) continue;
    const float limit = column->dtype == DType::kF16 ? kF16Overflow : kBF16Overflow;
    const auto too_large = [limit](float value) { return std::abs(value) >= limit; };
    if (std::ranges::any_of(floats.first(column->width), too_large)) return false;
  }
  return true;
}

}  // namespace stepwell::server
