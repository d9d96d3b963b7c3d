#include "tests/storage/faulty_disk.h"

#include <sys/stat.h>

#include <utility>

#include "base/check.h"

namespace stepwell::testing {
namespace {

namespace fs = std::filesystem;
using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;

struct stat Stat(const std::string& path) {
  struct stat facts = {};
  STEPWELL_CHECK(stat(path.c_str(), &facts) == 0);
  return facts;
}

}  // namespace

class FaultyDisk::File final : public rocksdb::FSWritableFileOwnerWrapper {
 public:
  File(FaultyDisk& disk, std::string path, std::unique_ptr<rocksdb::FSWritableFile> file)
      : FSWritableFileOwnerWrapper(std::move(file)), disk_(disk), path_(std::move(path)) {}

  IOStatus Append(const rocksdb::Slice& data, const IOOptions& options,
                  IODebugContext* debug) override {
    if (!disk_.Strikes(Fault::kFull, path_)) return target()->Append(data, options, debug);
    STEPWELL_CHECK(target()->Append({data.data(), data.size() / 2}, options, debug).ok());
    return IOStatus::NoSpace("injected");
  }
  IOStatus Append(const rocksdb::Slice& data, const IOOptions& options,
                  const rocksdb::DataVerificationInfo& /*info*/, IODebugContext* debug) override {
    return Append(data, options, debug);
  }

  // Only noted: a real sync would slow the tests and show them nothing.
  IOStatus Sync(const IOOptions& /*options*/, IODebugContext* /*debug*/) override {
    if (disk_.Strikes(Fault::kSyncFails, path_)) return IOStatus::IOError("injected");
    disk_.NoteSynced(path_);
    return IOStatus::OK();
  }
  IOStatus Fsync(const IOOptions& options, IODebugContext* debug) override {
    return Sync(options, debug);
  }

 private:
  FaultyDisk& disk_;
  const std::string path_;
};

void FaultyDisk::Inject(Fault fault, const std::string& where, size_t spared) {
  const absl::MutexLock lock(&mu_);
  fault_ = fault;
  where_ = where;
  spared_ = spared;
}

void FaultyDisk::Heal() {
  const absl::MutexLock lock(&mu_);
  fault_.reset();
}

void FaultyDisk::CopySynced(const fs::path& from, const fs::path& to) {
  const absl::MutexLock lock(&mu_);
  fs::copy(from, to, fs::copy_options::recursive);
  for (const fs::directory_entry& file : fs::recursive_directory_iterator(from)) {
    if (!file.is_regular_file()) continue;
    const fs::path copy = to / file.path().lexically_relative(from);
    const uint64_t synced = synced_bytes_[Stat(file.path()).st_ino];
    fs::resize_file(copy, synced);
    synced_bytes_[Stat(copy).st_ino] = synced;  // For the next cut.
  }
}

IOStatus FaultyDisk::NewWritableFile(const std::string& path, const rocksdb::FileOptions& options,
                                     std::unique_ptr<rocksdb::FSWritableFile>* file,
                                     IODebugContext* debug) {
  if (Strikes(Fault::kReadOnly, path)) return IOStatus::IOError(path, "Permission denied");
  IOStatus status = target()->NewWritableFile(path, options, file, debug);
  if (!status.ok()) return status;
  NoteSynced(path);  // The inode may have belonged to another file.
  *file = std::make_unique<File>(*this, path, std::move(*file));
  return status;
}

IOStatus FaultyDisk::ReopenWritableFile(const std::string& path,
                                        const rocksdb::FileOptions& options,
                                        std::unique_ptr<rocksdb::FSWritableFile>* file,
                                        IODebugContext* debug) {
  if (Strikes(Fault::kReadOnly, path)) return IOStatus::IOError(path, "Permission denied");
  IOStatus status = target()->ReopenWritableFile(path, options, file, debug);
  if (status.ok()) *file = std::make_unique<File>(*this, path, std::move(*file));
  return status;
}

bool FaultyDisk::Strikes(Fault fault, const std::string& path) {
  const absl::MutexLock lock(&mu_);
  if (fault_ != fault || path.find(where_) == std::string::npos) return false;
  if (spared_ == 0) return true;
  --spared_;
  return false;
}

void FaultyDisk::NoteSynced(const std::string& path) {
  const struct stat facts = Stat(path);
  const absl::MutexLock lock(&mu_);
  synced_bytes_[facts.st_ino] = facts.st_size;
}

}  // namespace stepwell::testing
