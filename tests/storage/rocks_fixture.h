#pragma once

#include <algorithm>
#include <filesystem>
#include <memory>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "storage/rocksdb/rocks_volume.h"
#include "tests/storage/faulty_disk.h"
#include "tests/storage/samples.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace stepwell::testing {

// An open RocksDB volume on a FaultyDisk.
class RocksFixture : public ::testing::Test {
 protected:
  using Fault = FaultyDisk::Fault;
  using Path = std::filesystem::path;

  void SetUp() override { ASSERT_OK(Reopen()); }

  void Close() { volume_.reset(); }

  absl::Status Reopen(uint64_t memory_bytes = storage::RocksOptions().memory_bytes) {
    Close();
    ASSIGN_OR_RETURN(volume_, storage::OpenRocksVolume(
                                  directory_, {.memory_bytes = memory_bytes, .env = env_.get()}));
    return absl::OkStatus();
  }

  // Closes the volume, and leaves only what it had synced before that.
  void CutPower() {
    const Path survivor = directory_.parent_path() / ("after-" + std::to_string(++power_cuts_));
    disk_->CopySynced(directory_, survivor);
    Close();
    std::filesystem::remove_all(std::exchange(directory_, survivor));
  }

  const Path& directory() const { return directory_; }
  FaultyDisk& disk() { return *disk_; }
  storage::Volume& volume() { return *volume_; }
  storage::Recorder& recorder() { return volume_->recorder(); }
  storage::Journal& journal() { return volume_->journal(); }

  absl::Status Append(uint64_t first, uint64_t last, const Sizes& sizes) {
    return AppendSamples(journal(), 1, first, last, sizes);
  }
  absl::StatusOr<Positions> Replay(uint64_t after = 0) {
    return ReplaySamples(journal(), 1, after);
  }

  // The volume's files whose paths contain `text`, in order.
  std::vector<Path> Files(const std::string& text = "") const {
    std::vector<Path> files;
    for (const auto& file : std::filesystem::recursive_directory_iterator(directory_)) {
      if (!file.is_directory() && file.path().string().find(text) != std::string::npos) {
        files.push_back(file.path());
      }
    }
    std::ranges::sort(files);
    return files;
  }

  uint64_t Bytes(const std::string& text = "") const {
    uint64_t total = 0;
    for (const Path& file : Files(text)) {
      std::error_code deleted_meanwhile;
      const uint64_t size = std::filesystem::file_size(file, deleted_meanwhile);
      if (!deleted_meanwhile) total += size;
    }
    return total;
  }

 private:
  TempDir root_;
  int power_cuts_ = 0;
  Path directory_ = root_.path() / "new" / "data";
  std::shared_ptr<FaultyDisk> disk_ = std::make_shared<FaultyDisk>();
  std::unique_ptr<rocksdb::Env> env_ = rocksdb::NewCompositeEnv(disk_);
  std::unique_ptr<storage::Volume> volume_;
};

}  // namespace stepwell::testing
