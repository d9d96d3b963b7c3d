#pragma once

#include <rocksdb/db.h>
#include <rocksdb/version.h>
#include <rocksdb/write_batch.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "storage/rocksdb/tuning.h"
#include "storage/rocksdb/witness.h"

namespace stepwell::storage {

// The keys of rows begin with one of these.
inline constexpr std::string_view kJournalPrefix = "j";
inline constexpr std::string_view kLabelKey = "label";
inline constexpr std::string_view kRecordPrefix = "r";

// What rocksdb::DB::Open hands back.
#if ROCKSDB_MAJOR >= 10
using OpenedDb = std::unique_ptr<rocksdb::DB>;
#else
using OpenedDb = rocksdb::DB*;
#endif

// For reads that leave the cache alone: nearly everything here is read once.
rocksdb::ReadOptions UncachedRead();

// A volume's RocksDB: rows that are committed through its log, and a column family for items.
// Thread-safe. Every call but health() may block on I/O.
class Database {
 public:
  using RowVisitor = absl::FunctionRef<absl::Status(std::string_view key, std::string_view value)>;

  // What a database holds, found without changing any file.
  struct Survey {
    // How many writes it has recovered, and how many are known to have been acknowledged.
    uint64_t recovered = 0;
    uint64_t witnessed = 0;
    std::optional<std::string> label;
  };

  // For both of these, `directory` is the volume's and the caller has locked it.
  static absl::StatusOr<Survey> Inspect(const std::filesystem::path& directory,
                                        const Tuning& tuning);
  static absl::StatusOr<std::unique_ptr<Database>> Open(const std::filesystem::path& directory,
                                                        const Tuning& tuning);

  rocksdb::DB& db() const { return *db_; }
  rocksdb::ColumnFamilyHandle* items() const { return families_.back().get(); }

  // Fails with NotFound if there is no such row.
  absl::StatusOr<std::string> Get(std::string_view key) const;

  // Visits in order the rows whose keys begin with `prefix` and are no less than `from`, as they
  // were at the call, and stops at the first error. `prefix` is not all 0xff.
  absl::Status Scan(std::string_view prefix, std::string_view from, RowVisitor visit) const;

  // Each is one synced write. A failure is Unavailable, and stops all further writes.
  absl::Status Put(std::string_view key, std::string_view value);
  absl::Status Delete(std::string_view key);
  // Both ends are included. Overlapping ranges cost RocksDB quadratic time and memory.
  absl::Status DeleteRange(const std::string& first, const std::string& last);

  // Stops all further writes, and returns the error that they will get.
  absl::Status Fail(const absl::Status& cause) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status health() const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  absl::Status Commit(rocksdb::WriteBatch& batch);

  std::unique_ptr<Witness> witness_;
  std::unique_ptr<rocksdb::Env> env_;
  std::unique_ptr<rocksdb::DB> db_;
  // Declared after the database, because they must be destroyed before it.
  std::vector<std::unique_ptr<rocksdb::ColumnFamilyHandle>> families_;

  mutable absl::Mutex mu_;
  absl::Status health_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::storage
