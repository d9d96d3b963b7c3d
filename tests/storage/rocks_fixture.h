#pragma once

#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/locks.h"
#include "storage/rocksdb/rocks_stores.h"
#include "tests/storage/faulty_disk.h"
#include "tests/storage/samples.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace stepwell::testing {

// One model's RocksDB store on a FaultyDisk, and a working copy of rows that each repeat one byte.
class RocksFixture : public ::testing::Test {
 protected:
  using Fault = FaultyDisk::Fault;
  using Path = std::filesystem::path;
  static constexpr size_t kRowBytes = 4 * kKiB;

  RocksFixture() {
    spdlog::set_level(spdlog::level::off);
    TurnOffDeadlockDetection();
    std::filesystem::create_directory(top_);
    Restart();
  }

  void Restart() {
    rows_.reset();
    store_.reset();
    stores_ = storage::NewRocksStores({.memory_bytes = 8 * kMiB, .env = env_.get()});
    store_ = stores_->Open(directory());
    rows_ = store_->OpenRows("").value();
  }

  // Restarts with only what had been synced.
  void CutPower() {
    disk_->Inject(Fault::kSyncFails, "");  // So that closing saves nothing.
    rows_.reset();
    disk_->Heal();
    const Path survivor = root_.path() / std::to_string(++power_cuts_);
    disk_->CopySynced(top_, survivor);
    std::filesystem::remove_all(std::exchange(top_, survivor));
    Restart();
  }

  Path directory() const { return top_ / "model" / "records"; }
  FaultyDisk& disk() { return *disk_; }

  // More than 512 of them are ingested as a file.
  static absl::Status Put(storage::RowDatabase& rows, int64_t first, int64_t count, char mark,
                          uint32_t store = 0) {
    const std::vector bytes(kRowBytes, static_cast<std::byte>(mark));
    std::vector<storage::RowStore::Row> batch;
    for (int64_t id = first; id < first + count; ++id) batch.push_back({id, bytes});
    std::span<const storage::RowStore::Row> rest = batch;
    return rows.Store(store)->WriteSorted(count * kRowBytes,
                                          [&] { return std::exchange(rest, {}); });
  }

  absl::Status Snapshot(const std::string& key, const SampleRecord& record) {
    RETURN_IF_ERROR(store_->RecordRows(key, *rows_));
    return record.Save(*store_, key);
  }

  // The marks of the rows, in order.
  static absl::StatusOr<std::string> MarksOf(storage::RowDatabase& rows) {
    std::string marks;
    uint64_t position = 0;
    const auto visit = [&](auto bytes) { marks += static_cast<char>(bytes.back()); };
    RETURN_IF_ERROR(rows.Store(0)->Freeze()->Scan(position, SIZE_MAX, visit).status());
    return marks;
  }
  absl::StatusOr<std::string> MarksOf(const std::string& key) {
    ASSIGN_OR_RETURN(const auto rows, store_->OpenRows(key, {.read_only = true}));
    return MarksOf(*rows);
  }

  // The files whose paths contain `text`, in order.
  std::vector<Path> Files(const std::string& text = "") const {
    std::vector<Path> files;
    for (const auto& file : std::filesystem::recursive_directory_iterator(top_)) {
      if (!file.is_directory() && file.path().string().find(text) != std::string::npos) {
        files.push_back(file.path());
      }
    }
    std::ranges::sort(files);
    return files;
  }

  // Their size, with links to one file counted once.
  uint64_t Bytes(const std::string& text = "") const {
    std::map<uint64_t, uint64_t> sizes;
    for (const Path& file : Files(text)) {
      if (struct stat facts = {}; stat(file.c_str(), &facts) == 0)
        sizes[facts.st_ino] = facts.st_size;
    }
    uint64_t total = 0;
    for (const auto& [inode, size] : sizes) total += size;
    return total;
  }

  TempDir root_;
  Path top_ = root_.path() / "0";
  int power_cuts_ = 0;
  std::shared_ptr<FaultyDisk> disk_ = std::make_shared<FaultyDisk>();
  std::unique_ptr<rocksdb::Env> env_ = rocksdb::NewCompositeEnv(disk_);
  std::unique_ptr<storage::RecordStores> stores_;
  std::unique_ptr<storage::RecordStore> store_;
  std::shared_ptr<storage::RowDatabase> rows_;
};

}  // namespace stepwell::testing
