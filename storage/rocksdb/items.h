// A record's items, in table files that later records may share.

#pragma once

#include <rocksdb/sst_file_reader.h>
#include <rocksdb/sst_file_writer.h>

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "storage/rocksdb/contents.h"
#include "storage/rocksdb/engine.h"
#include "storage/rocksdb/table_key.h"

namespace stepwell::storage {

// Says where each item of a record is, in turn.
class ItemCursor {
 public:
  struct Place {
    char file;
    TableKey key;
  };

  Place Next(const RecordContents& contents);

 private:
  int tensor_ = 0;  // Batches of rows count as one more, after the last.
  uint64_t index_ = 0;
};

// Writes the items of `contents.manifest` into a directory, in at most two new files.
class ItemFilesWriter {
 public:
  ItemFilesWriter(RocksEngine& engine, RocksDisk::Path directory, RecordContents& contents)
      : engine_(engine), directory_(std::move(directory)), contents_(contents) {}

  // Before any item: links those files of the record in `base` that are worth it. Append then drops
  // the items that they have. Whatever cannot be linked is written.
  void Share(const RocksDisk::Path& base);
  absl::Status Append(std::span<const std::byte> item);
  // Syncs the files.
  absl::Status Finish();

 private:
  RocksEngine& engine_;
  const RocksDisk::Path directory_;
  RecordContents& contents_;
  ItemCursor cursor_;
  std::map<char, rocksdb::SstFileWriter> files_;
};

// Reads them back. It keeps their files open, and so outlasts the record.
class ItemFilesReader {
 public:
  absl::Status Open(RocksEngine& engine, const RocksDisk::Path& directory);
  const RecordContents& contents() const { return contents_; }
  // Valid until the following call.
  absl::StatusOr<std::span<const std::byte>> Next();

 private:
  RecordContents contents_;
  ItemCursor cursor_;
  std::map<std::string, rocksdb::SstFileReader> files_;
  std::map<std::string, std::unique_ptr<rocksdb::Iterator>> iterators_;
};

// Whether a file of a record has items, and not rows.
inline bool IsItemFile(const std::string& name) { return name.starts_with("items-"); }

}  // namespace stepwell::storage
