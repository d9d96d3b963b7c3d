#include "storage/rocksdb/rocks_recorder.h"

#include <rocksdb/convenience.h>
#include <rocksdb/metadata.h>
#include <rocksdb/sst_file_writer.h>
#include <rocksdb/version.h>

#include <algorithm>
#include <set>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "storage/rocksdb/coding.h"
#include "storage/rocksdb/rocks_status.h"

namespace stepwell::storage {
namespace {

std::string RowKey(const std::string& key) { return std::string(kRecordPrefix) + key; }
std::string ItemKey(uint64_t number, uint64_t index) { return Encode("", number, index); }

}  // namespace

class RocksRecorder::Writer final : public ItemWriter {
 public:
  Writer(RocksRecorder& recorder, std::string key)
      : recorder_(recorder), key_(std::move(key)), number_(++recorder.last_number_) {}
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer() override {
    table_.reset();
    recorder_.incoming_.Discard(number_);
  }

  absl::Status Append(std::span<const std::byte> item) override {
    // On demand, since a table file cannot be empty and a record can.
    if (table_ == nullptr) {
      const Database& database = recorder_.database_;
      table_ = std::make_unique<rocksdb::SstFileWriter>(
          rocksdb::EnvOptions(), database.db().GetOptions(database.items()), database.items());
      RETURN_IF_ERROR(FromRocks(table_->Open(recorder_.incoming_.File(number_))));
    }
    return FromRocks(table_->Put(ItemKey(number_, count_++), AsSlice(item)));
  }

  absl::Status Commit(const stored::Manifest& manifest) override {
    if (table_ != nullptr) RETURN_IF_ERROR(Ingest());
    return recorder_.Publish(key_, number_, manifest);
  }

 private:
  absl::Status Ingest() {
    const Database& database = recorder_.database_;
    RETURN_IF_ERROR(FromRocks(table_->Finish()));
    RETURN_IF_ERROR(database.health());
    rocksdb::IngestExternalFileOptions options;
    options.move_files = true;
#if ROCKSDB_MAJOR < 9
    options.write_global_seqno = false;  // Later releases leave the file alone by default.
#endif
    return FromRocks(database.db().IngestExternalFile(
        database.items(), {recorder_.incoming_.File(number_)}, options));
  }

  RocksRecorder& recorder_;
  const std::string key_;
  const uint64_t number_;
  std::unique_ptr<rocksdb::SstFileWriter> table_;
  uint64_t count_ = 0;
};

class RocksRecorder::Reader final : public ItemReader {
 public:
  // The iterator keeps the record's file from being deleted.
  Reader(const Database& database, uint64_t number, stored::Manifest manifest)
      : number_(number), manifest_(std::move(manifest)), end_(ItemKey(number + 1, 0)) {
    rocksdb::ReadOptions options = UncachedRead();
    options.iterate_upper_bound = &upper_bound_;
    item_.reset(database.db().NewIterator(options, database.items()));
  }

  const stored::Manifest& manifest() const override { return manifest_; }

  absl::StatusOr<std::span<const std::byte>> Next() override {
    const std::string key = ItemKey(number_, next_);
    if (item_->Valid()) {
      item_->Next();
    } else {
      item_->Seek(key);
    }
    RETURN_IF_ERROR(FromRocks(item_->status()));
    if (!item_->Valid() || item_->key() != key) return StateLost("item ", next_, " is missing");
    ++next_;
    return AsBytes(item_->value().ToStringView());
  }

 private:
  const uint64_t number_;
  const stored::Manifest manifest_;
  const std::string end_;
  const rocksdb::Slice upper_bound_ = end_;
  std::unique_ptr<rocksdb::Iterator> item_;
  uint64_t next_ = 0;
};

absl::Status RocksRecorder::Recover() {
  std::set<uint64_t> committed;
  RETURN_IF_ERROR(
      database_.Scan(kRecordPrefix, kRecordPrefix, [&](std::string_view, std::string_view row) {
        committed.insert(Decoder(row).Number());
        return absl::OkStatus();
      }));
  uint64_t last_number = committed.empty() ? 0 : *committed.rbegin();

  rocksdb::ColumnFamilyMetaData items;
  database_.db().GetColumnFamilyMetaData(database_.items(), &items);
  for (const rocksdb::LevelMetaData& level : items.levels) {
    for (const rocksdb::SstFileMetaData& file : level.files) {
      const uint64_t number = Decoder(file.smallestkey).Number();
      if (!committed.contains(number)) FreeItems(number);
      last_number = std::max(last_number, number);
    }
  }
  last_number_ = last_number;
  return incoming_.Sweep({});
}

absl::StatusOr<std::vector<std::string>> RocksRecorder::List(const std::string& prefix) {
  std::vector<std::string> keys;
  const std::string first = RowKey(prefix);
  RETURN_IF_ERROR(database_.Scan(first, first, [&](std::string_view key, std::string_view) {
    keys.emplace_back(key.substr(kRecordPrefix.size()));
    return absl::OkStatus();
  }));
  return keys;
}

absl::Status RocksRecorder::Remove(const std::string& key) {
  const absl::MutexLock lock(&mu_);
  const absl::StatusOr<uint64_t> number = NumberOf(key);
  if (!number.ok()) return Annotate(number.status(), "record ", Quoted(key));
  RETURN_IF_ERROR(database_.Delete(RowKey(key)));
  FreeItems(*number);
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Recorder::ItemWriter>> RocksRecorder::SaveItems(
    const std::string& key) {
  RETURN_IF_ERROR(database_.health());
  return std::make_unique<Writer>(*this, key);
}

absl::StatusOr<std::unique_ptr<Recorder::ItemReader>> RocksRecorder::LoadItems(
    const std::string& key) {
  const absl::MutexLock lock(&mu_);
  ASSIGN_OR_RETURN(const std::string row, database_.Get(RowKey(key)));
  Decoder fields(row);
  const uint64_t number = fields.Number();
  stored::Manifest manifest;
  if (!fields.ok() ||
      !manifest.ParseFromArray(fields.rest().data(), static_cast<int>(fields.rest().size()))) {
    return StateLost("its manifest is malformed");
  }
  return std::make_unique<Reader>(database_, number, std::move(manifest));
}

absl::Status RocksRecorder::Publish(const std::string& key, uint64_t number,
                                    const stored::Manifest& manifest) {
  const std::string row = Encode("", number) + manifest.SerializeAsString();
  const absl::MutexLock lock(&mu_);
  // If the old row cannot be read it is replaced all the same, and Recover frees its items.
  const absl::StatusOr<uint64_t> replaced = NumberOf(key);
  // After a failure either row may survive, so both keep their items.
  RETURN_IF_ERROR(database_.Put(RowKey(key), row));
  if (replaced.ok()) FreeItems(*replaced);
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> RocksRecorder::NumberOf(const std::string& key) {
  ASSIGN_OR_RETURN(const std::string row, database_.Get(RowKey(key)));
  return Decoder(row).Number();
}

void RocksRecorder::FreeItems(uint64_t number) {
  // This would skip a file in level 0, but one that overlaps nothing is ingested at the bottom.
  const std::string first = ItemKey(number, 0);
  const std::string past = ItemKey(number + 1, 0);
  const rocksdb::Slice begin(first);
  const rocksdb::Slice end(past);
  WarnIfNotFreed(rocksdb::DeleteFilesInRange(&database_.db(), database_.items(), &begin, &end,
                                             /*include_end=*/false));
}

}  // namespace stepwell::storage
