#include "storage/rocksdb/tuning.h"

#include <rocksdb/cache.h>
#include <rocksdb/comparator.h>
#include <rocksdb/env.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/table.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdio>
#include <memory>

#include "storage/rocksdb/coding.h"

namespace stepwell::storage {
namespace {

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = 1024 * kKiB;

// Passes RocksDB's errors on to the server's log. Its own log file would sit on the disk that they
// are about, and a build with assertions ends the process if it writes there again after a failure.
class ErrorLog final : public rocksdb::Logger {
 public:
  ErrorLog() : Logger(rocksdb::InfoLogLevel::ERROR_LEVEL) {}

  void Logv(const char* /*format*/, va_list /*arguments*/) override {}

  void Logv(rocksdb::InfoLogLevel level, const char* format, va_list arguments) override {
    if (level != rocksdb::ERROR_LEVEL && level != rocksdb::FATAL_LEVEL) return;
    std::array<char, 512> text{};
    std::vsnprintf(text.data(), text.size(), format, arguments);
    std::ranges::replace(text, '\n', ' ');
    spdlog::warn("RocksDB: {}", text.data());
  }
};

// The order of bytes, with no call to memcmp for keys that are one number. Writing a row back takes
// about a hundred comparisons.
class IdOrder final : public rocksdb::Comparator {
 public:
  const char* Name() const override { return "stepwell.IdOrder"; }

  int Compare(const rocksdb::Slice& a, const rocksdb::Slice& b) const override {
    if (a.size() != sizeof(uint64_t) || b.size() != sizeof(uint64_t)) return a.compare(b);
    const uint64_t x = NumberAt(a.data());
    const uint64_t y = NumberAt(b.data());
    return x < y ? -1 : static_cast<int>(x > y);
  }

  bool CanKeysWithDifferentByteContentsBeEqual() const override { return false; }
  void FindShortestSeparator(std::string* /*start*/,
                             const rocksdb::Slice& /*limit*/) const override {}
  void FindShortSuccessor(std::string* /*key*/) const override {}
};

rocksdb::DBOptions DatabaseOptions(rocksdb::Env* env) {
  rocksdb::DBOptions options;
  if (env != nullptr) options.env = env;
  options.create_if_missing = true;
  options.create_missing_column_families = true;
  // The default mode opens a corrupt log and drops every later write. This one forgives only an
  // unfinished last record. It rules out recycling logs, whose stale tails would look corrupt.
  options.wal_recovery_mode = rocksdb::WALRecoveryMode::kTolerateCorruptedTailRecords;

  // By default each of these is unbounded, or nearly.
  options.max_open_files = 128;
  options.max_manifest_file_size = kMiB;

  options.manifest_preallocation_size = 256 * kKiB;
  options.max_file_opening_threads = 1;
  options.info_log = std::make_shared<ErrorLog>();
  options.stats_dump_period_sec = 0;
  options.stats_persist_period_sec = 0;
  return options;
}

rocksdb::ColumnFamilyOptions FamilyOptions(const std::shared_ptr<rocksdb::Cache>& cache) {
  rocksdb::BlockBasedTableOptions table;
  // Pinned, so that what a newer RocksDB writes, the oldest supported one can read.
  table.format_version = 5;
  table.block_size = 32 * kKiB;
  table.block_cache = cache;
  table.cache_index_and_filter_blocks = true;

  rocksdb::ColumnFamilyOptions options;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  // Floats barely compress.
  options.compression = rocksdb::kNoCompression;
  options.level_compaction_dynamic_level_bytes = true;
  return options;
}

}  // namespace

Tuning Tune(const RocksOptions& options) {
  // Two memtables take half of the memory and the cache an eighth. The rest is for the buffers of
  // flushes, compactions and records in the making.
  const size_t memtable_bytes = options.memory_bytes / 4;
  const auto cache = rocksdb::NewLRUCache(options.memory_bytes / 8, /*num_shard_bits=*/0);
  Tuning tuning{DatabaseOptions(options.env), FamilyOptions(cache), FamilyOptions(cache)};

  tuning.db.max_total_wal_size = 2 * memtable_bytes;
  tuning.rows.write_buffer_size = memtable_bytes;
  tuning.rows.max_write_buffer_number = 2;
  // Small files and levels, so that truncated entries do not wait long for a compaction.
  tuning.rows.target_file_size_base = memtable_bytes;
  tuning.rows.max_bytes_for_level_base = 4 * memtable_bytes;

  // Items never enter a memtable, and their files never overlap.
  tuning.items.write_buffer_size = 64 * kKiB;
  tuning.items.disable_auto_compactions = true;
  return tuning;
}

RowTuning TuneForRows(rocksdb::Env& env, uint64_t memory_bytes) {
  // The rows have a cache of their own, so this one is for indexes and filters. Those come in
  // partitions, so that a table of any size can be read with a part of them.
  rocksdb::BlockBasedTableOptions table;
  table.block_cache = rocksdb::NewLRUCache(memory_bytes * 3 / 8, /*num_shard_bits=*/2,
                                           /*strict_capacity_limit=*/false,
                                           /*high_pri_pool_ratio=*/0.9);
  table.cache_index_and_filter_blocks = true;
  table.index_type = rocksdb::BlockBasedTableOptions::kTwoLevelIndexSearch;
  table.partition_filters = true;
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(/*bits_per_key=*/10));
  table.checksum = rocksdb::kXXH3;

  RowTuning tuning{.db = DatabaseOptions(&env), .order = std::make_unique<IdOrder>()};
  tuning.db.avoid_flush_during_shutdown = true;
  tuning.db.max_open_files = 512;
  tuning.db.db_write_buffer_size = memory_bytes * 3 / 8;
  tuning.db.allow_concurrent_memtable_write = false;

  rocksdb::ColumnFamilyOptions& family = tuning.family;
  family.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  family.comparator = tuning.order.get();
  family.compression = rocksdb::kNoCompression;
  family.write_buffer_size = std::min<size_t>(memory_bytes * 3 / 16, 64 * kMiB);
  family.arena_block_size = 256 * kKiB;
  family.memtable_prefix_bloom_size_ratio = 0.01;
  family.memtable_whole_key_filtering = true;
  // Training rewrites rows at random. This style copies each far fewer times than the leveled one,
  // and for that lets the files outgrow the rows by two fifths.
  family.compaction_style = rocksdb::kCompactionStyleUniversal;
  family.compaction_options_universal.max_size_amplification_percent = 40;
  family.compaction_options_universal.size_ratio = 20;
  family.compaction_options_universal.min_merge_width = 4;
  family.compaction_options_universal.allow_trivial_move = true;
  // A part at a time, or the disk would need room for the whole table again.
  family.compaction_options_universal.incremental = true;
  family.max_compaction_bytes = 256 * kMiB;
  family.level0_file_num_compaction_trigger = 12;
  family.level0_slowdown_writes_trigger = 40;
  family.level0_stop_writes_trigger = 48;
  return tuning;
}

}  // namespace stepwell::storage
