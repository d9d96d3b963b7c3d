// Embedding tables: rows of floats, keyed by any 64-bit id. docs/tables.md explains them.

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "stepwell/optimizers.h"

namespace stepwell {
inline namespace client {

// Where a server keeps a tensor or a table. Results do not depend on it.
enum class DeviceKind : uint8_t { kCpu, kDisk };

// A normal distribution about 0.
struct Normal {
  double std = 0.01;
  uint64_t seed = 0;
};

// How a server holds a table's values. The two narrow types halve a row, and a step rounds to them
// stochastically, with the same bits in every run.
enum class RowType : uint8_t { kF32, kF16, kBF16 };

// A table to create. If the model has it already, Open gives it the options here that TableChanges
// has too, unless they are at their defaults.
struct Table {
  uint32_t dim = 0;
  // Of any kind. Default: the model's.
  std::optional<Optimizer> optimizer;
  // A row's first values are a function of this, the table's name and the id. Zeros, if unset.
  std::optional<Normal> init = Normal{};
  // Default: the model's.
  std::optional<DeviceKind> device;
  // A row's gradients are dropped until this many steps have had one for it.
  uint32_t admit_after = 1;
  // A row that this many steps have left alone is forgotten.
  std::optional<uint64_t> expire_after;
  // On disk, the most memory for its rows on each shard. Default: a share of the server's.
  std::optional<uint64_t> cache_bytes;
  RowType dtype = RowType::kF32;
  // Beyond this many rows, over all shards, those that were touched longest ago are forgotten.
  std::optional<uint64_t> max_rows = std::nullopt;
};

// New options for a table, as in Table. It keeps those that are unset.
struct TableChanges {
  std::optional<uint32_t> admit_after;
  std::optional<uint64_t> expire_after;
  std::optional<uint64_t> cache_bytes;
  std::optional<uint64_t> max_rows;
  std::optional<DeviceKind> device;
  // Return these options to their defaults.
  bool remove_expire_after = false;
  bool remove_cache_bytes = false;
  bool remove_max_rows = false;
};

// By name: {{"users", {.dim = 64}}}.
using Tables = std::vector<std::pair<std::string, Table>>;

// The rows to look up in one table, borrowed: {"users", ids}.
struct NamedIds {
  std::string name;
  std::span<const int64_t> ids;
};

using NamedFloats = std::map<std::string, std::vector<float>, std::less<>>;

// Rows with all that the server keeps about them. Each member has a row for each id, in order.
struct RowRecords {
  std::vector<int64_t> ids;
  std::vector<float> values;
  // By slot, such as "exp_avg".
  NamedFloats state;
  // The step that last touched each row, or -1 for a row that takes no room.
  std::vector<int64_t> steps;
};

}  // namespace client
}  // namespace stepwell
