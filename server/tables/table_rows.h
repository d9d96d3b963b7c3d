#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "server/tables/row_initializer.h"
#include "server/tables/row_layout.h"
#include "server/tables/row_map.h"

namespace stepwell::server {

// The records of one shard of a table, and what it takes to make sense of them.
struct TableRows {
  // `spec` is sound, and is at `index` in the model's list. `readers` is as for RowMap.
  TableRows(RowSpace& space, absl::Mutex& readers, uint32_t index, const v1::Tensor& spec);

  std::array<RowMap*, 3> maps() { return {&rows, &sightings, &departed}; }

  // The values of a row that nothing has touched, and as much of its state as `floats` has room
  // for.
  void FillInitial(int64_t id, std::span<float> floats) const;

  // The sum over its maps.
  uint64_t Sum(uint64_t (RowMap::*figure)() const) const {
    return (rows.*figure)() + (sightings.*figure)() + (departed.*figure)();
  }

  RowSpace& space;
  const uint32_t index;
  const uint32_t dim;
  const RowLayout layout;
  const RowInitializer initializer;
  std::vector<float> initial_state;

  RowMap rows;
  RowMap sightings;  // A count for each id that is not admitted yet.
  RowMap departed;   // For feeds: the head of each row that has left `rows`, and not come back.
};

}  // namespace stepwell::server
