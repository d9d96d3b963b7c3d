#include "storage/rocksdb/row_database.h"

#include <rocksdb/perf_level.h>
#include <rocksdb/snapshot.h>
#include <rocksdb/sst_file_manager.h>
#include <rocksdb/sst_file_writer.h>
#include <rocksdb/version.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "storage/rocksdb/latest_change.h"
#include "storage/rocksdb/table_key.h"

namespace stepwell::storage {

// Makes a failed flush stop the database, and a failed compaction pause the compactions, until the
// next write. Left alone, RocksDB polls a full disk, and never gets over any other error, such as a
// quota's. A compaction must not stop the database: a flush that is about to start would then stay
// in its queue for good, and Resume would wait for it.
//
// RocksDB 7.8 still considers itself stopped after it has been resumed. An ingestion then ends the
// process, and Flush reports success without waiting. So after a stop nothing is ingested, and
// flushes are awaited separately.
class RocksRows::Failures final : public rocksdb::EventListener {
 public:
  explicit Failures(rocksdb::Env& env) : files(rocksdb::NewSstFileManager(&env)) {
    files->SetMaxAllowedSpaceUsage(kAllTheRoom);
  }

  void OnBackgroundError(rocksdb::BackgroundErrorReason why, rocksdb::Status* error) override {
    spdlog::warn("RocksDB: {}", error->ToString());
    const absl::MutexLock lock(&mu_);
    if (error->IsIOError() && why == rocksdb::BackgroundErrorReason::kCompaction) {
      pause_ = FromRocks(std::exchange(*error, rocksdb::Status::OK()));
      files->SetCompactionBufferSize(kAllTheRoom);
      return;
    }
    if (error->IsIOError()) *error = rocksdb::Status(*error, rocksdb::Status::kHardError);
    latest_ = FromRocks(*error);
    stopped = true;
  }
  void OnErrorRecoveryBegin(rocksdb::BackgroundErrorReason /*why*/, rocksdb::Status /*error*/,
                            bool* automatic) override {
    *automatic = false;
  }

  // Why the database last stopped. OK if it never has.
  absl::Status latest() const {
    const absl::MutexLock lock(&mu_);
    return latest_;
  }

  // Why compactions are paused. OK if they are not.
  absl::Status pause() const {
    const absl::MutexLock lock(&mu_);
    return pause_;
  }

  void EndPause() {
    const absl::MutexLock lock(&mu_);
    if (!std::exchange(pause_, absl::OkStatus()).ok()) files->SetCompactionBufferSize(0);
  }

  std::atomic<bool> stopped = false;
  // Pauses compactions: RocksDB starts none that would leave less room than this manager is told to
  // keep.
  const std::shared_ptr<rocksdb::SstFileManager> files;

 private:
  static constexpr uint64_t kAllTheRoom = uint64_t{1} << 62;

  mutable absl::Mutex mu_;
  absl::Status latest_ ABSL_GUARDED_BY(mu_);
  absl::Status pause_ ABSL_GUARDED_BY(mu_);
};

// It holds a RocksDB snapshot. An iterator would also keep memtables and replaced files alive.
class RocksRows::Frozen final : public RowStore::View {
 public:
  Frozen(std::shared_ptr<RocksRows> rows, uint32_t number, int64_t unwanted_until)
      : rows_(std::move(rows)), number_(number), unwanted_until_(unwanted_until) {
    if (rocksdb::DB* db = rows_->db_) snapshot_.emplace(db);
  }

  absl::StatusOr<bool> Scan(uint64_t& position, size_t most,
                            absl::FunctionRef<void(RowStore::Bytes)> visit) const override {
    if (!snapshot_) return false;
    const TableKey end(number_ + 1, 0);
    const rocksdb::Slice bound = end.slice();
    rocksdb::ReadOptions options;
    options.fill_cache = false;
    options.snapshot = snapshot_->snapshot();
    options.iterate_upper_bound = &bound;
    if (unwanted_until_ >= 0) {
      options.table_filter = [this](const rocksdb::TableProperties& file) {
        return LatestChangeIn(file) > unwanted_until_;
      };
    }
    const std::unique_ptr<rocksdb::Iterator> row(rows_->db_.load()->NewIterator(options));
    for (row->Seek(TableKey(number_, position).slice()); row->Valid() && most-- > 0; row->Next()) {
      visit(AsBytes(row->value()));
    }
    RETURN_IF_ERROR(FromRocks(row->status()));
    if (row->Valid()) position = TableKey::MemberOf(row->key());
    return row->Valid();
  }

 private:
  const std::shared_ptr<RocksRows> rows_;
  const uint32_t number_;
  const int64_t unwanted_until_;
  mutable std::optional<rocksdb::ManagedSnapshot> snapshot_;
};

class RocksRows::Rows final : public RowStore {
 public:
  Rows(std::shared_ptr<RocksRows> rows, uint32_t number)
      : rows_(std::move(rows)), number_(number) {}

  absl::Status Read(std::span<const int64_t> ids,
                    absl::FunctionRef<void(size_t, Bytes)> found) override {
    rocksdb::DB* const db = rows_->db_;
    rocksdb::SetPerfLevel(rocksdb::PerfLevel::kDisable);  // For this thread.
    constexpr size_t kAtOnce = 256;  // Each pins a block until its batch is done.
    for (size_t first = 0; db != nullptr && first < ids.size(); first += kAtOnce) {
      const size_t count = std::min(kAtOnce, ids.size() - first);
      std::vector<TableKey> keys;
      for (const int64_t id : ids.subspan(first, count)) keys.emplace_back(number_, id);
      std::vector<rocksdb::Slice> slices(count);
      std::ranges::transform(keys, slices.begin(), &TableKey::slice);
      std::vector<rocksdb::PinnableSlice> values(count);
      std::vector<rocksdb::Status> statuses(count);
      // A block of rows is seldom wanted twice, so most reads bypass the cache. But only a read
      // that fills the cache brings back the evicted parts of an index, so one batch in 32 does.
      rocksdb::ReadOptions options;
      options.fill_cache = batches_read_++ % 32 == 0;
      db->MultiGet(options, db->DefaultColumnFamily(), count, slices.data(), values.data(),
                   statuses.data());
      for (size_t i = 0; i < count; ++i) {
        if (statuses[i].IsNotFound()) continue;
        RETURN_IF_ERROR(FromRocks(statuses[i]));
        found(first + i, AsBytes(values[i]));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Write(std::span<const Row> rows) override {
    if (rows.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(rocksdb::DB* const db, rows_->Writable());
    rocksdb::SetPerfLevel(rocksdb::PerfLevel::kDisable);
    rocksdb::WriteBatch batch(rows.size() * (rows.front().bytes.size() + 24));
    RETURN_IF_ERROR(AddTo(batch, rows));
    rocksdb::WriteOptions options;
    options.disableWAL = true;
    options.no_slowdown = true;  // A stall would never end if compactions keep failing.
    const auto write = [&] {
      const absl::ReaderMutexLock lock(&rows_->ingest_mu_);
      return db->Write(options, &batch);
    };
    rocksdb::Status written;
    while ((written = write()).IsIncomplete()) {
      RETURN_IF_ERROR(rows_->failures_->pause());
      absl::SleepFor(absl::Milliseconds(1));
    }
    RETURN_IF_ERROR(FromRocks(written));
    // RocksDB flushes only before a write, so each idle database could keep a memtable.
    return rows_->engine_.MemtablesAreFull() ? rows_->Flush() : absl::OkStatus();
  }

  absl::Status WriteSorted(uint64_t bytes, NextRows next) override {
    if (bytes < uint64_t{2} << 20 || !rows_->failures_->latest().ok()) {
      return RowStore::WriteSorted(bytes, next);
    }
    ASSIGN_OR_RETURN(rocksdb::DB* const db, rows_->Writable());
    ASSIGN_OR_RETURN(const auto scratch, rows_->engine_.disk.NewScratch(rows_->parent_));
    const rocksdb::Options options = db->GetOptions();
    // Each file may count as a sorted run, and too many of those would stall writes.
    constexpr uint64_t kFileBytes = uint64_t{256} << 20;
    std::vector<std::string> paths;
    ASSIGN_OR_RETURN(std::span<const Row> rows, next());
    while (!rows.empty()) {
      rocksdb::SstFileWriter file({}, options, nullptr, /*invalidate_page_cache=*/false);
      RETURN_IF_ERROR(
          FromRocks(file.Open(paths.emplace_back(*scratch / std::to_string(paths.size())))));
      while (!rows.empty() && file.FileSize() < kFileBytes) {
        RETURN_IF_ERROR(AddTo(file, rows));
        ASSIGN_OR_RETURN(rows, next());
      }
      RETURN_IF_ERROR(FromRocks(file.Finish()));
    }
    return paths.empty() ? absl::OkStatus() : rows_->Ingest(paths);
  }

  std::unique_ptr<View> Freeze(int64_t unwanted_until) override {
    return std::make_unique<Frozen>(rows_, number_, unwanted_until);
  }

 private:
  absl::Status AddTo(auto& batch_or_file, std::span<const Row> rows) const {
    for (const auto& [id, bytes] : rows) {
      const TableKey key(number_, id);
      const rocksdb::Status status = bytes.empty() ? batch_or_file.Delete(key.slice())
                                                   : batch_or_file.Put(key.slice(), AsSlice(bytes));
      if (!status.ok()) return FromRocks(status);
    }
    return absl::OkStatus();
  }

  const std::shared_ptr<RocksRows> rows_;
  const uint32_t number_;
  std::atomic<uint32_t> batches_read_ = 0;
};

RocksRows::RocksRows(RocksEngine& engine, RocksDisk::Path parent, const RowUse& use)
    : engine_(engine),
      parent_(std::move(parent)),
      failures_(std::make_shared<Failures>(engine.disk.env)),
      use_(use) {}

RocksRows::~RocksRows() {
  if (owned_) engine_.Leave(*owned_);
}

std::unique_ptr<RowStore> RocksRows::Store(uint32_t number) {
  return std::make_unique<Rows>(shared_from_this(), number);
}

uint64_t RocksRows::file_bytes() const {
  rocksdb::DB* const db = db_;
  uint64_t bytes = 0;
  return db && db->GetIntProperty(rocksdb::DB::Properties::kLiveSstFilesSize, &bytes) ? bytes : 0;
}

void RocksRows::SetUse(const RowUse& use) {
  const absl::MutexLock lock(&mu_);
  use_ = use;
  if (owned_) engine_.Retune(*owned_, use);
}

absl::Status RocksRows::Discard(uint32_t number) {
  if (db_ == nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(rocksdb::DB* const db, Writable());
  rocksdb::WriteOptions options;
  options.disableWAL = true;
  const absl::ReaderMutexLock lock(&ingest_mu_);
  return FromRocks(db->DeleteRange(options, db->DefaultColumnFamily(), TableKey(number, 0).slice(),
                                   TableKey(number + 1, 0).slice()));
}

absl::Status RocksRows::Compact() {
  if (db_ == nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(rocksdb::DB* const db, Writable());
  RETURN_IF_ERROR(Flush());
  rocksdb::CompactRangeOptions all;
  all.bottommost_level_compaction = rocksdb::BottommostLevelCompaction::kForce;
  all.allow_write_stall = true;
  return FromRocks(db->CompactRange(all, nullptr, nullptr));
}

absl::Status RocksRows::Open(RocksDisk::Scratch directory, bool create) {
  rocksdb::Options options = engine_.ForRows(use_);
  options.create_if_missing = create;
  options.listeners.push_back(failures_);
  options.sst_file_manager = failures_->files;
  options.table_properties_collector_factories.push_back(NoteLatestChanges());
#if ROCKSDB_MAJOR >= 10
  std::unique_ptr<rocksdb::DB> db;
#else
  rocksdb::DB* db = nullptr;
#endif
  RETURN_IF_ERROR(FromRocks(use_.read_only ? rocksdb::DB::OpenForReadOnly(options, *directory, &db)
                                           : rocksdb::DB::Open(options, *directory, &db)));
  owned_ = std::unique_ptr<rocksdb::DB>(std::exchange(db, nullptr));
  directory_ = std::move(directory);
  engine_.Join(*owned_, use_.lent_bytes);
  db_ = owned_.get();
  return absl::OkStatus();
}

absl::StatusOr<rocksdb::DB*> RocksRows::Writable() {
  const absl::MutexLock lock(&mu_);
  if (!owned_) {
    ASSIGN_OR_RETURN(RocksDisk::Scratch directory, engine_.disk.NewScratch(parent_));
    RETURN_IF_ERROR(Open(std::move(directory), /*create=*/true));
  }
  failures_->EndPause();
  if (failures_->stopped) RETURN_IF_ERROR(Resume());
  return owned_.get();
}

// Waits twice: for the work that is running, and for a flush that may be queued behind it.
absl::Status RocksRows::AwaitBackgroundWork() {
  for (int wait = 0; wait < 2; ++wait) {
    RETURN_IF_ERROR(FromRocks(owned_->PauseBackgroundWork()));
    RETURN_IF_ERROR(FromRocks(owned_->ContinueBackgroundWork()));
  }
  return absl::OkStatus();
}

absl::Status RocksRows::Resume() {
  // If other work failed while RocksDB 7.8 resumes, the flush that it has queued for itself would
  // never run, and the next call would wait for that for good.
  RETURN_IF_ERROR(AwaitBackgroundWork());
  failures_->stopped = false;
  absl::Status resumed = FromRocks(owned_->Resume());
  if (!resumed.ok()) failures_->stopped = true;
  return resumed;
}

absl::Status RocksRows::Flush() {
  const absl::MutexLock lock(&mu_);  // So that it queues nothing while another thread resumes.
  rocksdb::FlushOptions at_once;
  at_once.allow_write_stall = true;
  RETURN_IF_ERROR(FromRocks(owned_->Flush(at_once)));
  if (failures_->latest().ok()) return absl::OkStatus();
  RETURN_IF_ERROR(AwaitBackgroundWork());
  return failures_->stopped ? failures_->latest() : absl::OkStatus();
}

absl::Status RocksRows::Ingest(const std::vector<std::string>& paths) {
  // The memtable must be empty. RocksDB 7.8 orders level 0 by sequence number, and its universal
  // compaction may merge an ingested file with older ones. The old rows in the result would then
  // count as newer than those in the memtable.
  const absl::MutexLock no_writes(&ingest_mu_);
  RETURN_IF_ERROR(Flush());
  const absl::MutexLock lock(&mu_);  // Keeps other threads from resuming after a failure.
  rocksdb::IngestExternalFileOptions how;
  how.move_files = true;
#if ROCKSDB_MAJOR < 9
  how.write_global_seqno = false;  // Later releases leave the file alone by default.
#endif
  RETURN_IF_ERROR(failures_->latest());
  if (owned_->IngestExternalFile(paths, how).ok()) return absl::OkStatus();
  how.move_files = false;  // RocksDB does not fall back on a copy if links give EPERM.
  return FromRocks(owned_->IngestExternalFile(paths, how));
}

absl::Status RocksRows::Restore(const RocksDisk::Path& directory) {
  RocksDisk& disk = engine_.disk;
  ASSIGN_OR_RETURN(const RecordContents contents, RecordContents::Read(disk, directory));
  if (contents.row_catalog.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(RocksDisk::Scratch copy, disk.NewScratch(parent_));
  for (const auto& [name, table] : contents.tables) {
    if (!IsItemFile(name)) RETURN_IF_ERROR(disk.Link(directory / name, *copy / name));
  }
  const auto write = [&](const std::string& name, const std::string& bytes) {
    return FromRocks(rocksdb::WriteStringToFile(&disk.env, bytes, *copy / name));
  };
  RETURN_IF_ERROR(write("MANIFEST-000001", contents.row_catalog));
  RETURN_IF_ERROR(write("CURRENT", "MANIFEST-000001\n"));
  const absl::MutexLock lock(&mu_);
  return Open(std::move(copy), /*create=*/false);
}

// This does the work of rocksdb::Checkpoint, which fails where links give EPERM and syncs three
// more files.
absl::StatusOr<std::string> RocksRows::Checkpoint(const RocksDisk::Path& directory) {
  std::string catalog;
  if (db_ == nullptr) return catalog;
  ASSIGN_OR_RETURN(rocksdb::DB* const db, Writable());
  RETURN_IF_ERROR(Flush());
  RETURN_IF_ERROR(FromRocks(db->DisableFileDeletions()));
  const absl::Cleanup enable = [db] { db->EnableFileDeletions().PermitUncheckedError(); };
  std::vector<std::string> files;
  uint64_t catalog_bytes = 0;
  RETURN_IF_ERROR(FromRocks(db->GetLiveFiles(files, &catalog_bytes, /*flush_memtable=*/false)));
  for (const std::string& file : files) {
    const RocksDisk::Path path = db->GetName() + file;
    if (file.ends_with(".sst")) {
      RETURN_IF_ERROR(engine_.disk.Link(path, directory / path.filename()));
    } else if (file.starts_with("/MANIFEST")) {
      RETURN_IF_ERROR(FromRocks(rocksdb::ReadFileToString(&engine_.disk.env, path, &catalog)));
    }
  }
  if (catalog.size() < catalog_bytes) return StateLost("the catalog of its rows is cut short");
  return catalog.substr(0, catalog_bytes);
}

absl::Status RocksRows::Verify() {
  return db_ == nullptr ? absl::OkStatus() : FromRocks(db_.load()->VerifyChecksum());
}

}  // namespace stepwell::storage
