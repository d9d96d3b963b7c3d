// The real disk, for both a FileSystem and RocksDB, with one count of the changes made to it.

#pragma once

#include <rocksdb/env.h>
#include <rocksdb/file_system.h>

#include <atomic>
#include <memory>
#include <optional>
#include <utility>

#include "base/status_macros.h"
#include "storage/file_system.h"

namespace stepwell::storage {

struct Fuse {
  // Lets `changes` through, and then fails one or, like a process that was killed, all the rest.
  void Set(int changes, bool for_good) {
    left = changes;
    lasting = for_good;
  }
  bool blown() const { return left < 0; }
  absl::Status Pass() {
    const int now = --left;
    return now == -1 || (now < 0 && lasting) ? absl::UnavailableError("injected")
                                             : absl::OkStatus();
  }

  std::atomic<int> left = INT32_MAX;
  std::atomic<bool> lasting = false;
};

class FailingFiles final : public FileSystem {
 public:
  explicit FailingFiles(Fuse& fuse) : fuse_(fuse) {}

  absl::StatusOr<std::unique_ptr<File>> Open(const Path& path, Mode mode) override {
    if (mode == Mode::kCreate) RETURN_IF_ERROR(fuse_.Pass());
    ASSIGN_OR_RETURN(auto file, real_->Open(path, mode));
    return std::make_unique<FailingFile>(fuse_, std::move(file));
  }
  absl::Status Rename(const Path& from, const Path& to) override {
    RETURN_IF_ERROR(fuse_.Pass());
    return real_->Rename(from, to);
  }
  absl::Status MakeDirectory(const Path& path) override {
    RETURN_IF_ERROR(fuse_.Pass());
    return real_->MakeDirectory(path);
  }
  absl::StatusOr<std::vector<std::string>> List(const Path& path) override {
    return real_->List(path);
  }
  absl::Status Remove(const Path& path) override {
    RETURN_IF_ERROR(fuse_.Pass());
    return real_->Remove(path);
  }
  absl::Status SyncDirectory(const Path& /*path*/) override { return fuse_.Pass(); }
  Space SpaceOf(const Path& /*path*/) override { return space; }

  Space space;

 private:
  struct FailingFile final : File {
    FailingFile(Fuse& fuse, std::unique_ptr<File> real) : fuse(fuse), real(std::move(real)) {}

    absl::StatusOr<uint64_t> Size() override { return real->Size(); }
    absl::Status Read(uint64_t offset, std::span<std::byte> out) override {
      return real->Read(offset, out);
    }
    absl::Status Write(uint64_t offset, std::span<const std::byte> bytes) override {
      absl::Status status = fuse.Pass();
      RETURN_IF_ERROR(real->Write(offset, status.ok() ? bytes : bytes.first(bytes.size() / 2)));
      return status;
    }
    absl::Status Resize(uint64_t size) override {
      RETURN_IF_ERROR(fuse.Pass());
      return real->Resize(size);
    }
    absl::Status Sync() override { return fuse.Pass(); }  // A real one would only take time.

    Fuse& fuse;
    const std::unique_ptr<File> real;
  };

  Fuse& fuse_;
  const std::unique_ptr<FileSystem> real_ = NewPosixFileSystem();
};

class FailingRocksFiles final : public rocksdb::FileSystemWrapper {
 public:
  explicit FailingRocksFiles(Fuse& fuse)
      : FileSystemWrapper(rocksdb::FileSystem::Default()), fuse_(fuse) {}

  const char* Name() const override { return "FailingRocksFiles"; }
  rocksdb::IOStatus NewWritableFile(const std::string& path, const rocksdb::FileOptions& options,
                                    std::unique_ptr<rocksdb::FSWritableFile>* file,
                                    rocksdb::IODebugContext* debug) override {
    if (!fuse_.Pass().ok()) return rocksdb::IOStatus::IOError("injected");
    return target()->NewWritableFile(path, options, file, debug);
  }
  rocksdb::IOStatus RenameFile(const std::string& from, const std::string& to,
                               const rocksdb::IOOptions& options,
                               rocksdb::IODebugContext* debug) override {
    if (!fuse_.Pass().ok()) return rocksdb::IOStatus::IOError("injected");
    return target()->RenameFile(from, to, options, debug);
  }

 private:
  Fuse& fuse_;
};

}  // namespace stepwell::storage
