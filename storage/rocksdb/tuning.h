#pragma once

#include <rocksdb/options.h>

#include "storage/rocksdb/rocks_volume.h"

namespace stepwell::storage {

// RocksDB's options for a volume.
struct Tuning {
  rocksdb::DBOptions db;
  // Small values that go through the write-ahead log: the label, manifests and journal entries.
  rocksdb::ColumnFamilyOptions rows;
  // The items of records, which arrive and leave as whole files.
  rocksdb::ColumnFamilyOptions items;
};

Tuning Tune(const RocksOptions& options);

}  // namespace stepwell::storage
