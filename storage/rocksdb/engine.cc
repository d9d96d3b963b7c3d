#include "storage/rocksdb/engine.h"

#include <rocksdb/cache.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/table.h>

#include <algorithm>

#if __has_include(<rocksdb/advanced_cache.h>)  // Where releases from 8 define Cache.
#include <rocksdb/advanced_cache.h>
#endif

namespace stepwell::storage {
namespace {

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = 1024 * kKiB;

// RocksDB's own log would sit on the disk that its errors are about, and a build with assertions
// ends the process if it writes there again after a failure.
class NoLog final : public rocksdb::Logger {
 public:
  using Logger::Logv;
  void Logv(const char* /*format*/, va_list /*arguments*/) override {}
};

rocksdb::Options WithTables(rocksdb::Env& env, rocksdb::BlockBasedTableOptions table) {
  table.format_version = 5;  // So that the oldest supported RocksDB reads what the newest writes.
  table.checksum = rocksdb::kXXH3;
  rocksdb::Options options;
  options.env = &env;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  options.compression = rocksdb::kNoCompression;  // Floats barely compress.
  return options;
}

}  // namespace

RocksEngine::RocksEngine(const RocksOptions& options)
    : disk(options.env != nullptr ? *options.env : *rocksdb::Env::Default()),
      memory_bytes_(options.memory_bytes),
      cache_(rocksdb::NewLRUCache(memory_bytes_ / 8 * 3, /*num_shard_bits=*/2,
                                  /*strict_capacity_limit=*/false, /*high_pri_pool_ratio=*/0.9)),
      memtables_(std::make_shared<rocksdb::WriteBufferManager>(memory_bytes_ / 8 * 3)) {}

rocksdb::Options RocksEngine::ForItems() const {
  rocksdb::BlockBasedTableOptions table;
  table.block_size = 32 * kKiB;
  table.no_block_cache = true;
  return WithTables(disk.env, table);
}

rocksdb::Options RocksEngine::ForRows(const RowUse& use) const {
  // The rows have a cache of their own, so this one is for indexes and filters. Those come in
  // partitions, so that a table of any size can be read with a part of them.
  rocksdb::BlockBasedTableOptions table;
  table.block_cache = cache_;
  table.cache_index_and_filter_blocks = true;
  table.index_type = rocksdb::BlockBasedTableOptions::kTwoLevelIndexSearch;
  table.partition_filters = true;
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(/*bits_per_key=*/10));

  rocksdb::Options options = WithTables(disk.env, table);
  options.info_log = std::make_shared<NoLog>();
  options.stats_dump_period_sec = options.stats_persist_period_sec = 0;
  options.avoid_flush_during_shutdown = true;
  options.allow_fallocate = false;
  options.allow_concurrent_memtable_write = false;
  options.write_buffer_manager = memtables_;
  options.write_buffer_size = std::min((memory_bytes_ + use.lent_bytes) / 6, uint64_t{64} * kMiB);
  options.arena_block_size = 64 * kKiB;
  options.max_manifest_file_size = 64 * kKiB;  // Each record has a copy.
  options.max_open_files = use.paged ? 512 : 24;
  options.table_cache_numshardbits = use.paged ? 2 : 0;
  options.max_file_opening_threads = 1;
  options.level0_file_num_compaction_trigger = use.paged ? 12 : 6;
  options.level0_slowdown_writes_trigger = options.level0_stop_writes_trigger = 48;
  options.target_file_size_base = 64 * kMiB;
  options.max_compaction_bytes = 256 * kMiB;

  // A table in memory uses universal compaction, which seldom has to run: a snapshot, which has
  // room reserved, starts a new database before old rows pile up. An open database cannot change
  // its style, so these options also serve a table that has moved to disk, until its model is next
  // loaded.
  options.compaction_style = rocksdb::kCompactionStyleUniversal;
  options.compaction_options_universal.max_size_amplification_percent = use.paged ? 40 : 200;
  options.compaction_options_universal.size_ratio = 20;
  options.compaction_options_universal.min_merge_width = 4;
  options.compaction_options_universal.allow_trivial_move = true;
  options.compaction_options_universal.incremental = true;
  if (!use.paged) return options;

  // Universal compaction now and then rewrites the whole database at once, and holds both copies
  // until it ends. Levels replace a few files at a time. With each level a quarter of the next, old
  // rows add about a third to the files, and a row is copied about as often as in the other style.
  options.compaction_style = rocksdb::kCompactionStyleLevel;
  options.level_compaction_dynamic_level_bytes = true;
  options.max_bytes_for_level_multiplier = 4;
  options.max_bytes_for_level_base = 512 * kMiB;
  // Only a full level 0 holds up writes. These fixed limits would be too low for a large table.
  options.soft_pending_compaction_bytes_limit = options.hard_pending_compaction_bytes_limit = 0;
  return options;
}

void RocksEngine::Join(rocksdb::DB& db, uint64_t lent_bytes) {
  const absl::MutexLock lock(&mu_);
  loans_[&db] = lent_bytes;
  Resize();
}

void RocksEngine::Retune(rocksdb::DB& db, const RowUse& use) {
  Join(db, use.lent_bytes);
  const rocksdb::Options wanted = ForRows(use);
  const unsigned stale = wanted.compaction_options_universal.max_size_amplification_percent;
  db.SetDBOptions({{"max_open_files", std::to_string(wanted.max_open_files)}})
      .PermitUncheckedError();
  db.SetOptions(
        {{"write_buffer_size", std::to_string(wanted.write_buffer_size)},
         {"level0_file_num_compaction_trigger",
          std::to_string(wanted.level0_file_num_compaction_trigger)},
         {"compaction_options_universal.max_size_amplification_percent", std::to_string(stale)}})
      .PermitUncheckedError();
}

void RocksEngine::Leave(rocksdb::DB& db) {
  const absl::MutexLock lock(&mu_);
  loans_.erase(&db);
  Resize();
}

// The last quarter is for the buffers of flushes, compactions and records in the making.
void RocksEngine::Resize() {
  uint64_t lent = 0;
  for (const auto& [db, loan] : loans_) lent = std::max(lent, loan);
  cache_->SetCapacity((memory_bytes_ + lent) / 8 * 3);
  memtables_->SetBufferSize((memory_bytes_ + lent) / 8 * 3);
}

VolumeStats RocksEngine::Stats() const {
  const absl::MutexLock lock(&mu_);
  const auto sum = [this](const std::string& property) {
    mu_.AssertHeld();
    uint64_t total = 0;
    for (const auto& [db, loan] : loans_) {
      if (uint64_t value = 0; db->GetIntProperty(property, &value)) total += value;
    }
    return total;
  };
  using Names = rocksdb::DB::Properties;
  return {.table_bytes = sum(Names::kLiveSstFilesSize),
          .memtable_bytes = memtables_->memory_usage(),
          .pending_compaction_bytes = sum(Names::kEstimatePendingCompactionBytes),
          .background_errors = sum(Names::kBackgroundErrors),
          .writes_stalled = sum(Names::kIsWriteStopped) + sum(Names::kActualDelayedWriteRate) > 0};
}

}  // namespace stepwell::storage
