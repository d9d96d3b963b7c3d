// Reads a data directory of format 1. Numbers are 64 bits and big-endian.
//
//   Family   Key                     Value
//   default  "label"                 VolumeLabel
//   default  "r", a record's key     the record's number, Manifest
//   default  "j", model, position    segment, offset, checksum, chunk count, each chunk's size,
//                                    entry size, the entry, and then the chunks if segment is 0
//   items    record's number, index  the item
//
// A segment is the file journal/<number>, which has chunks back to back. Their checksum is XXH3 of
// each in turn, seeded with the result before. The files "witness" and "flush-witness" have the
// number of writes that were acknowledged and that were flushed, and then its complement.

#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "storage/file_system.h"
#include "storage/recorder.h"

namespace rocksdb {
class ColumnFamilyHandle;
class DB;
}  // namespace rocksdb

namespace stepwell::storage {

// Messages are parsed with the current schema, so fields that have since been dropped are unknown
// fields. It changes no file. Errors are typed as Recorder's are.
class OldVolume final : public Recorder {
 public:
  struct Entry {
    uint64_t position = 0;
    stored::LogEntry entry;
    uint64_t segment = 0;
    uint64_t offset = 0;
    uint64_t checksum = 0;
    std::vector<uint64_t> chunk_sizes;
    std::string inline_chunks;
  };

  // Refuses what release 0.1 refused. Null if nothing was ever written to `database`, which need
  // not exist.
  static absl::StatusOr<std::unique_ptr<OldVolume>> Open(FileSystem& files,
                                                         const FileSystem::Path& database);
  ~OldVolume() override;

  const stored::VolumeLabel& label() const { return label_; }

  // Visits the entries of a model's journal past position `after`, in order. There may be gaps.
  absl::Status ScanJournal(uint64_t model, uint64_t after,
                           absl::FunctionRef<absl::Status(Entry)> visit) const;
  absl::StatusOr<std::vector<BufferRef>> LoadChunks(const Entry& entry, Device& device) const;

  absl::StatusOr<std::vector<std::string>> List(const std::string& prefix) override;
  absl::Status Remove(const std::string& key) override;

 private:
  class Reader;
  using RowVisitor = absl::FunctionRef<absl::Status(std::string_view key, std::string_view value)>;

  OldVolume(FileSystem& files, FileSystem::Path directory);

  absl::Status Scan(const std::string& from, const std::string& past, RowVisitor visit) const;

  std::string format() const override { return "rocksdb"; }
  absl::StatusOr<std::unique_ptr<ItemWriter>> SaveItems(const std::string& key) override;
  absl::StatusOr<std::unique_ptr<ItemReader>> LoadItems(const std::string& key) override;

  FileSystem& files_;
  const FileSystem::Path directory_;
  stored::VolumeLabel label_;
  std::unique_ptr<rocksdb::DB> db_;
  std::vector<std::unique_ptr<rocksdb::ColumnFamilyHandle>> families_;
};

// A field of `message` that today's schema has dropped. Null if it is not set.
const google::protobuf::UnknownField* DroppedField(const google::protobuf::Message& message,
                                                   int number);
// As above, for a number or a flag. 0 if it is not set.
uint64_t DroppedNumber(const google::protobuf::Message& message, int number);

}  // namespace stepwell::storage
