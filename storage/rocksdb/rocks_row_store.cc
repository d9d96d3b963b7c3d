#include "storage/rocksdb/rocks_row_store.h"

#include <rocksdb/db.h>
#include <rocksdb/perf_level.h>
#include <rocksdb/snapshot.h>
#include <rocksdb/write_batch.h>

#include <algorithm>
#include <atomic>
#include <string>
#include <system_error>
#include <vector>

#include "base/status_macros.h"
#include "storage/rocksdb/coding.h"
#include "storage/rocksdb/database.h"
#include "storage/rocksdb/rocks_status.h"
#include "storage/rocksdb/tuning.h"

namespace stepwell::storage {

// The database, which deletes its folder when it closes.
class RocksRowStores::Host {
 public:
  Host(std::filesystem::path path, RowTuning tuning)
      : tuning(std::move(tuning)), path(std::move(path)) {}
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  ~Host() {
    db.reset();
    std::error_code ignored;  // The next start-up tries again.
    std::filesystem::remove_all(path, ignored);
  }

  const RowTuning tuning;
  const std::filesystem::path path;
  std::unique_ptr<rocksdb::DB> db;
};

namespace {

// A column family, which is dropped with the last store or view that uses it.
struct Family {
  Family(std::shared_ptr<RocksRowStores::Host> host, rocksdb::ColumnFamilyHandle* handle)
      : host(std::move(host)), handle(handle) {}
  Family(const Family&) = delete;
  Family& operator=(const Family&) = delete;
  ~Family() { WarnIfNotFreed(host->db->DropColumnFamily(handle.get())); }

  const std::shared_ptr<RocksRowStores::Host> host;
  const std::unique_ptr<rocksdb::ColumnFamilyHandle> handle;
};

// A snapshot, and not an iterator, since that would keep memtables and replaced files for as long.
class FrozenRows final : public RowStore::View {
 public:
  explicit FrozenRows(std::shared_ptr<Family> family)
      : family_(std::move(family)), snapshot_(family_->host->db.get()) {}

  absl::StatusOr<bool> Scan(uint64_t& position, size_t most,
                            absl::FunctionRef<void(RowStore::Bytes)> visit) const override {
    rocksdb::ReadOptions options = UncachedRead();
    options.snapshot = snapshot_.snapshot();
    const std::unique_ptr<rocksdb::Iterator> row(
        family_->host->db->NewIterator(options, family_->handle.get()));
    for (row->Seek(NumberBytes(position).slice()); row->Valid() && most > 0; row->Next(), --most) {
      visit(AsBytes(row->value().ToStringView()));
    }
    RETURN_IF_ERROR(FromRocks(row->status()));
    if (row->Valid()) position = Decoder(row->key().ToStringView()).Number();
    return row->Valid();
  }

 private:
  const std::shared_ptr<Family> family_;
  mutable rocksdb::ManagedSnapshot snapshot_;
};

class RocksRowStore final : public RowStore {
 public:
  explicit RocksRowStore(std::shared_ptr<Family> family) : family_(std::move(family)) {}

  absl::Status Read(std::span<const int64_t> ids,
                    absl::FunctionRef<void(size_t, Bytes)> found) override {
    rocksdb::SetPerfLevel(rocksdb::PerfLevel::kDisable);  // For this thread.
    constexpr size_t kAtOnce = 256;  // Each pins a block until its batch is done.
    for (size_t first = 0; first < ids.size(); first += kAtOnce) {
      const std::span batch = ids.subspan(first, std::min(kAtOnce, ids.size() - first));
      const std::vector<NumberBytes> keys(batch.begin(), batch.end());
      std::vector<rocksdb::Slice> slices(keys.size());
      std::ranges::transform(keys, slices.begin(), &NumberBytes::slice);
      std::vector<rocksdb::PinnableSlice> values(keys.size());
      std::vector<rocksdb::Status> statuses(keys.size());
      // A block of rows is seldom wanted twice, but only a read that would cache those brings back
      // the parts of an index that have left the cache.
      rocksdb::ReadOptions options;
      options.fill_cache = batches_read_++ % 32 == 0;
      family_->host->db->MultiGet(options, family_->handle.get(), keys.size(), slices.data(),
                                  values.data(), statuses.data());
      for (size_t i = 0; i < keys.size(); ++i) {
        if (statuses[i].IsNotFound()) continue;
        RETURN_IF_ERROR(FromRocks(statuses[i]));
        found(first + i, AsBytes(values[i].ToStringView()));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Write(std::span<const Row> rows) override {
    if (rows.empty()) return absl::OkStatus();
    rocksdb::SetPerfLevel(rocksdb::PerfLevel::kDisable);
    rocksdb::ColumnFamilyHandle* const handle = family_->handle.get();
    rocksdb::WriteBatch batch(rows.size() * (rows.front().bytes.size() + 24));
    for (const auto& [id, bytes] : rows) {
      const NumberBytes key(id);
      RETURN_IF_ERROR(FromRocks(bytes.empty() ? batch.Delete(handle, key.slice())
                                              : batch.Put(handle, key.slice(), AsSlice(bytes))));
    }
    rocksdb::WriteOptions options;
    options.disableWAL = true;
    rocksdb::DB& db = *family_->host->db;
    const rocksdb::Status status = db.Write(options, &batch);
    // After a flush has failed, as on a full disk, RocksDB refuses writes until it is told to try
    // again.
    return FromRocks(status.ok() || !db.Resume().ok() ? status : db.Write(options, &batch));
  }

  std::unique_ptr<View> Freeze() override { return std::make_unique<FrozenRows>(family_); }

 private:
  const std::shared_ptr<Family> family_;
  std::atomic<uint32_t> batches_read_ = 0;
};

}  // namespace

void RocksRowStores::Sweep() {
  std::error_code error;
  std::filesystem::remove_all(directory_, error);
  if (error) WarnIfNotFreed(rocksdb::Status::IOError(error.message()));
}

absl::StatusOr<std::unique_ptr<RowStore>> RocksRowStores::New(uint64_t memory_bytes) {
  const absl::MutexLock lock(&mu_);
  const std::string name = std::to_string(++last_number_);
  std::shared_ptr<Host> host = host_.lock();
  if (!host) {  // In a folder of its own, since the one before may still be closing.
    host = std::make_shared<Host>(directory_ / name, TuneForRows(env_, memory_bytes));
    RETURN_IF_ERROR(FromRocks(env_.CreateDirIfMissing(directory_)));
    RETURN_IF_ERROR(FromRocks(env_.CreateDirIfMissing(host->path)));
    rocksdb::Options options(host->tuning.db, host->tuning.family);
    options.error_if_exists = true;
    OpenedDb opened = nullptr;
    RETURN_IF_ERROR(FromRocks(rocksdb::DB::Open(options, host->path, &opened)));
    host->db = std::unique_ptr<rocksdb::DB>(std::exchange(opened, nullptr));
    host_ = host;
  }
  rocksdb::ColumnFamilyHandle* handle = nullptr;
  RETURN_IF_ERROR(FromRocks(host->db->CreateColumnFamily(host->tuning.family, name, &handle)));
  return std::make_unique<RocksRowStore>(std::make_shared<Family>(std::move(host), handle));
}

}  // namespace stepwell::storage
