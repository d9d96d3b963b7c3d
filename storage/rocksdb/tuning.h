#pragma once

#include <rocksdb/comparator.h>
#include <rocksdb/options.h>

#include <memory>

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

// RocksDB's options for row stores, which have a database to themselves.
struct RowTuning {
  rocksdb::DBOptions db;
  rocksdb::ColumnFamilyOptions family;
  std::unique_ptr<const rocksdb::Comparator> order;  // Which `family` points to.
};

RowTuning TuneForRows(rocksdb::Env& env, uint64_t memory_bytes);

}  // namespace stepwell::storage
