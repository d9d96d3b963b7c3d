#include "storage/rocksdb/record_files.h"

#include <rocksdb/sst_file_reader.h>

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "storage/rocksdb/contents.h"
#include "storage/rocksdb/table_key.h"

namespace stepwell::storage {
namespace {

class LinkedRecord final : public HeldRecord {
 public:
  LinkedRecord(RocksDisk& disk, stored::RecordFiles files, RocksDisk::Scratch links)
      : disk_(disk), files_(std::move(files)), links_(std::move(links)) {}

  const stored::RecordFiles& files() const override { return files_; }

  absl::Status Read(int file, uint64_t offset, std::span<std::byte> out) override {
    return disk_.Read(*links_ / files_.files(file).name(), offset, out);
  }

  absl::Status Verify(int file) override {
    // The last is the contents file, which was checked in order to list the others.
    if (file == files_.files_size() - 1) return absl::OkStatus();
    rocksdb::Options options;
    options.env = &disk_.env;
    rocksdb::SstFileReader table(options);
    RETURN_IF_ERROR(FromRocks(table.Open(*links_ / files_.files(file).name())));
    return FromRocks(table.VerifyChecksum());
  }

 private:
  RocksDisk& disk_;
  const stored::RecordFiles files_;
  const RocksDisk::Scratch links_;
};

class DraftCopy final : public RecordCopy {
 public:
  DraftCopy(RocksDisk& disk, stored::RecordFiles files, RocksDisk::Scratch draft, CopyTarget target)
      : disk_(disk),
        files_(std::move(files)),
        draft_(std::move(draft)),
        target_(std::move(target)) {}

  absl::Status Append(int file, std::span<const std::byte> bytes) override {
    if (std::exchange(current_, file) != file) {
      RETURN_IF_ERROR(FinishFile());
      ASSIGN_OR_RETURN(const RocksDisk::Path path, UnusedPathOf(file));
      RETURN_IF_ERROR(FromRocks(disk_.env.NewWritableFile(path, &writing_, {})));
    }
    return FromRocks(writing_->Append(AsSlice(bytes)));
  }

  absl::Status Share(int file, const std::string& key) override {
    ASSIGN_OR_RETURN(const RocksDisk::Path path, UnusedPathOf(file));
    return target_.share(key, files_.files(file).id(), path);
  }

  absl::Status Commit() override {
    RETURN_IF_ERROR(FinishFile());
    ASSIGN_OR_RETURN(stored::RecordFiles made, ListRecordFiles(disk_, *draft_));
    made.set_key(files_.key());
    if (made.SerializeAsString() != files_.SerializeAsString()) {
      return StateLost("record ", Quoted(files_.key()), " has other files than were listed");
    }
    RETURN_IF_ERROR(disk_.SyncDirectory(*draft_));
    return target_.publish(*draft_);
  }

 private:
  // An existing file may be a link, and writing through it would change another record's file.
  absl::StatusOr<RocksDisk::Path> UnusedPathOf(int file) const {
    RocksDisk::Path path = *draft_ / files_.files(file).name();
    if (disk_.env.FileExists(path).ok()) return InvalidArgument("a file was sent twice");
    return path;
  }

  absl::Status FinishFile() {
    const std::unique_ptr<rocksdb::WritableFile> file = std::move(writing_);
    if (!file) return absl::OkStatus();
    RETURN_IF_ERROR(FromRocks(file->Sync()));
    return FromRocks(file->Close());
  }

  RocksDisk& disk_;
  const stored::RecordFiles files_;
  const RocksDisk::Scratch draft_;
  const CopyTarget target_;
  int current_ = -1;
  std::unique_ptr<rocksdb::WritableFile> writing_;
};

bool IsPlainFileName(const std::string& name) {
  const auto plain = [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '.'; };
  return !name.empty() && name.front() != '.' && std::ranges::all_of(name, plain);
}

}  // namespace

absl::StatusOr<stored::RecordFiles> ListRecordFiles(RocksDisk& disk,
                                                    const RocksDisk::Path& directory) {
  ASSIGN_OR_RETURN(const RecordContents contents, RecordContents::Read(disk, directory));
  stored::RecordFiles files;
  for (const auto& [name, table] : contents.tables) *files.add_files() = table;
  *files.add_files() = contents.own;
  return files;
}

absl::StatusOr<std::unique_ptr<HeldRecord>> HoldRecordFiles(RocksDisk& disk,
                                                            stored::RecordFiles files,
                                                            const RocksDisk::Path& directory,
                                                            RocksDisk::Scratch scratch) {
  for (const stored::RecordFiles::File& file : files.files()) {
    RETURN_IF_ERROR(disk.Link(directory / file.name(), *scratch / file.name()));
  }
  return std::make_unique<LinkedRecord>(disk, std::move(files), std::move(scratch));
}

absl::StatusOr<std::unique_ptr<RecordCopy>> CopyRecordFiles(RocksDisk& disk,
                                                            stored::RecordFiles files,
                                                            RocksDisk::Scratch draft,
                                                            CopyTarget target) {
  for (const stored::RecordFiles::File& file : files.files()) {
    if (IsPlainFileName(file.name())) continue;
    return InvalidArgument("no record has a file named ", Quoted(file.name()));
  }
  return std::make_unique<DraftCopy>(disk, std::move(files), std::move(draft), std::move(target));
}

}  // namespace stepwell::storage
