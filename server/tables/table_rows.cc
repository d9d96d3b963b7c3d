#include "server/tables/table_rows.h"

#include <algorithm>

#include "proto/tensors.h"

namespace stepwell::server {

TableRows::TableRows(RowSpace& space, absl::Mutex& readers, uint32_t index, const v1::Tensor& spec)
    : space(space),
      index(index),
      dim(DimOf(spec)),
      layout(spec, v1::Rows::FORM_RECORDS),
      initializer(spec),
      rows(space, readers, 2 * index, layout.bytes()),
      sightings(space, readers, 2 * index + 1, RowLayout(spec, v1::Rows::FORM_SIGHTINGS).bytes()),
      departed(space, readers, (1 << 20) + index, 0) {
  for (const v1::Table::Slot& slot : spec.table().slots()) {
    initial_state.insert(initial_state.end(), slot.width(), slot.initial_value());
  }
}

void TableRows::FillInitial(int64_t id, std::span<float> floats) const {
  initializer.Fill(id, floats.first(dim));
  std::copy_n(initial_state.begin(), floats.size() - dim, floats.begin() + dim);
  if (!layout.narrow()) return;
  thread_local std::vector<std::byte> narrowed;
  narrowed.resize(layout.bytes());
  layout.Write(floats, narrowed.data());
  layout.Read(narrowed.data(), floats);
}

}  // namespace stepwell::server
