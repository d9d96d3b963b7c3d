#include "tests/storage/faulty_disk.h"

#include <sys/stat.h>

#include <system_error>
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

IOStatus Errno(int number) {
  return IOStatus::IOError("injected", std::generic_category().message(number));
}

}  // namespace

class FaultyDisk::Directory final : public rocksdb::FSDirectory {
 public:
  Directory(FaultyDisk& disk, std::string path) : disk_(disk), path_(std::move(path)) {}

  IOStatus Fsync(const IOOptions& /*options*/, IODebugContext* /*debug*/) override {
    if (disk_.Strikes(Fault::kSyncFails, path_)) return Errno(EIO);
    ++disk_.syncs_;
    std::set<std::string> names;
    for (const auto& entry : fs::directory_iterator(path_)) names.insert(entry.path().filename());
    const absl::MutexLock lock(&disk_.mu_);
    disk_.synced_names_[Stat(path_).st_ino] = std::move(names);
    return IOStatus::OK();
  }
  IOStatus Close(const IOOptions& /*options*/, IODebugContext* /*debug*/) override {
    return IOStatus::OK();
  }

 private:
  FaultyDisk& disk_;
  const std::string path_;
};

class FaultyDisk::File final : public rocksdb::FSWritableFileOwnerWrapper {
 public:
  File(FaultyDisk& disk, std::string path, std::unique_ptr<rocksdb::FSWritableFile> file)
      : FSWritableFileOwnerWrapper(std::move(file)), disk_(disk), path_(std::move(path)) {}

  IOStatus Append(const rocksdb::Slice& data, const IOOptions& options,
                  IODebugContext* debug) override {
    if (disk_.Strikes(Fault::kQuota, path_)) return Errno(EDQUOT);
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
    ++disk_.syncs_;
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
  absl::ReleasableMutexLock lock(&mu_);
  if (!fs::is_directory(from)) {
    fs::copy(from, to);
    const uint64_t synced = synced_bytes_[Stat(from).st_ino];
    fs::resize_file(to, synced);
    synced_bytes_[Stat(to).st_ino] = synced;  // For the next cut.
    return;
  }
  fs::create_directory(to);
  const std::set<std::string> names = synced_names_[Stat(from).st_ino];
  synced_names_[Stat(to).st_ino] = names;
  lock.Release();
  for (const std::string& name : names) {
    if (fs::exists(from / name)) CopySynced(from / name, to / name);
  }
}

IOStatus FaultyDisk::NewDirectory(const std::string& path, const IOOptions& /*options*/,
                                  std::unique_ptr<rocksdb::FSDirectory>* directory,
                                  IODebugContext* /*debug*/) {
  *directory = std::make_unique<Directory>(*this, path);
  return IOStatus::OK();
}

IOStatus FaultyDisk::LinkFile(const std::string& from, const std::string& to,
                              const IOOptions& options, IODebugContext* debug) {
  return Strikes(Fault::kNoLinks, to) ? Errno(EPERM) : target()->LinkFile(from, to, options, debug);
}

IOStatus FaultyDisk::CreateDir(const std::string& path, const IOOptions& options,
                               IODebugContext* debug) {
  IOStatus status = target()->CreateDir(path, options, debug);
  const absl::MutexLock lock(&mu_);
  if (status.ok()) synced_names_.erase(Stat(path).st_ino);  // The inode may have been another's.
  return status;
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
