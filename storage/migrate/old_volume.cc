#include "storage/migrate/old_volume.h"

#include <rocksdb/db.h>
#include <xxhash.h>

#include <algorithm>
#include <boost/endian/conversion.hpp>
#include <cstring>
#include <type_traits>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::storage {
namespace {

constexpr uint32_t kOldFormat = 1;

// Later releases of RocksDB return a database as a smart pointer.
using OpenedOldDb =
    std::conditional_t<ROCKSDB_MAJOR >= 10, std::unique_ptr<rocksdb::DB>, rocksdb::DB*>;

// Without a logger, RocksDB would write a file.
class NoLogger final : public rocksdb::Logger {
 public:
  using Logger::Logv;
  void Logv(const char* /*format*/, va_list /*arguments*/) override {}
};

absl::Status Typed(const rocksdb::Status& status) {
  if (status.ok()) return absl::OkStatus();
  std::string message = status.ToString();
  std::ranges::replace(message, '\n', ' ');
  const bool lost = status.IsCorruption() || status.IsPathNotFound() || status.IsNotFound();
  return lost ? StateLost(message) : Unavailable(message);
}

std::string BigEndian(uint64_t number) {
  boost::endian::native_to_big_inplace(number);
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

// Takes fields off the front of some bytes. Past their end it yields zeros and empty views.
struct Fields {
  std::string_view Bytes(uint64_t size) {
    ok &= size <= rest.size();
    return ok ? std::exchange(rest, rest.substr(size)).substr(0, size) : std::string_view();
  }
  uint64_t Number() {
    const auto* bytes = reinterpret_cast<const unsigned char*>(Bytes(sizeof(uint64_t)).data());
    return ok ? boost::endian::load_big_u64(bytes) : 0;
  }
  bool Parse(uint64_t size, google::protobuf::Message& message) {
    const std::string_view bytes = Bytes(size);
    return ok && message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
  }

  std::string_view rest;
  bool ok = true;
};

// A witness that is missing or torn vouches for nothing.
absl::StatusOr<uint64_t> ReadWitness(FileSystem& files, const FileSystem::Path& path) {
  std::string bytes(2 * sizeof(uint64_t), '\0');
  const auto file = files.Open(path, FileSystem::Mode::kRead);
  const absl::Status read =
      file.ok() ? (*file)->Read(0, std::as_writable_bytes(std::span(bytes))) : file.status();
  if (absl::IsNotFound(read) || absl::IsDataLoss(read)) return 0;
  RETURN_IF_ERROR(read);
  Fields fields = {bytes};
  const uint64_t writes = fields.Number();
  return fields.Number() == ~writes ? writes : 0;
}

absl::Status CheckWitness(uint64_t witnessed, uint64_t found) {
  if (found >= witnessed) return absl::OkStatus();
  return StateLost("damaged: ", witnessed, " writes were acknowledged, and only ", found,
                   " are left; restore it from a backup");
}

absl::StatusOr<std::unique_ptr<rocksdb::DB>> OpenDefaultFamily(const rocksdb::Options& options,
                                                               const FileSystem::Path& path) {
  OpenedOldDb opened = nullptr;
  RETURN_IF_ERROR(Typed(rocksdb::DB::OpenForReadOnly(options, path, &opened)));
  return std::unique_ptr<rocksdb::DB>(std::exchange(opened, nullptr));
}

absl::StatusOr<stored::VolumeLabel> ReadLabel(rocksdb::DB& db) {
  std::string bytes;
  const rocksdb::Status read = db.Get({}, "label", &bytes);
  if (!read.IsNotFound()) RETURN_IF_ERROR(Typed(read));
  stored::VolumeLabel label;
  if (!read.ok() || !label.ParseFromString(bytes)) {
    return StateLost("holds a database without a Stepwell label");
  }
  if (label.format_version() <= kOldFormat) return label;
  return absl::UnimplementedError(absl::StrCat("its database is labelled with the newer format ",
                                               label.format_version(), "; upgrade Stepwell"));
}

}  // namespace

class OldVolume::Reader final : public ItemReader {
 public:
  Reader(const OldVolume& volume, uint64_t number, stored::Manifest manifest)
      : volume_(volume), number_(number), manifest_(std::move(manifest)) {}

  const stored::Manifest& manifest() const override { return manifest_; }

  // An iterator would run on into the file of the next record, which may be damaged.
  absl::StatusOr<std::span<const std::byte>> Next() override {
    RETURN_IF_ERROR(Typed(volume_.db_->Get({}, volume_.families_[1].get(),
                                           BigEndian(number_) + BigEndian(next_++), &item_)));
    return std::as_bytes(std::span(item_));
  }

 private:
  const OldVolume& volume_;
  const uint64_t number_;
  const stored::Manifest manifest_;
  uint64_t next_ = 0;
  std::string item_;
};

OldVolume::OldVolume(FileSystem& files, FileSystem::Path directory)
    : files_(files), directory_(std::move(directory)) {}

OldVolume::~OldVolume() = default;

absl::StatusOr<std::unique_ptr<OldVolume>> OldVolume::Open(FileSystem& files,
                                                           const FileSystem::Path& database) {
  const FileSystem::Path directory = database.parent_path();
  ASSIGN_OR_RETURN(const uint64_t acknowledged, ReadWitness(files, directory / "witness"));
  ASSIGN_OR_RETURN(const uint64_t flushed, ReadWitness(files, directory / "flush-witness"));
  const absl::Status present = files.Open(database / "CURRENT", FileSystem::Mode::kRead).status();
  if (absl::IsNotFound(present)) {
    RETURN_IF_ERROR(CheckWitness(acknowledged, 0));
    return nullptr;
  }
  RETURN_IF_ERROR(present);

  rocksdb::Options options;
  options.info_log = std::make_shared<NoLogger>();
  options.max_open_files = 128;
  options.max_file_opening_threads = 1;
  options.level_compaction_dynamic_level_bytes = true;
  // The default mode opens a corrupt log and drops every later write.
  options.wal_recovery_mode = rocksdb::WALRecoveryMode::kTolerateCorruptedTailRecords;
  {
    // A manifest that is cut short leaves a hole before the log, which the log's end does not show.
    rocksdb::Options without_log = options;
    without_log.wal_dir = directory;
    ASSIGN_OR_RETURN(const auto db, OpenDefaultFamily(without_log, database));
    RETURN_IF_ERROR(CheckWitness(flushed, db->GetLatestSequenceNumber()));
  }
  std::unique_ptr<OldVolume> volume(new OldVolume(files, directory));
  {
    ASSIGN_OR_RETURN(const auto db, OpenDefaultFamily(options, database));
    RETURN_IF_ERROR(CheckWitness(acknowledged, db->GetLatestSequenceNumber()));
    if (db->GetLatestSequenceNumber() == 0) return nullptr;
    ASSIGN_OR_RETURN(volume->label_, ReadLabel(*db));
  }

  // The data that all models share has passed its checks. From here on, a damaged file of items
  // must fail only the record that it holds.
  options.paranoid_checks = false;
  std::vector<rocksdb::ColumnFamilyHandle*> handles;
  OpenedOldDb opened = nullptr;
  RETURN_IF_ERROR(Typed(rocksdb::DB::OpenForReadOnly(
      options, database, {{rocksdb::kDefaultColumnFamilyName, options}, {"items", options}},
      &handles, &opened)));
  volume->db_ = std::unique_ptr<rocksdb::DB>(std::exchange(opened, nullptr));
  for (rocksdb::ColumnFamilyHandle* handle : handles) volume->families_.emplace_back(handle);
  return volume;
}

absl::Status OldVolume::Scan(const std::string& from, const std::string& past,
                             RowVisitor visit) const {
  const rocksdb::Slice bound(past);
  rocksdb::ReadOptions options;
  options.iterate_upper_bound = &bound;
  const std::unique_ptr<rocksdb::Iterator> row(db_->NewIterator(options));
  for (row->Seek(from); row->Valid(); row->Next()) {
    RETURN_IF_ERROR(visit(row->key().ToStringView(), row->value().ToStringView()));
  }
  return Typed(row->status());
}

absl::Status OldVolume::ScanJournal(uint64_t model, uint64_t after,
                                    absl::FunctionRef<absl::Status(Entry)> visit) const {
  const std::string prefix = "j" + BigEndian(model);
  const auto decode = [&](std::string_view key, std::string_view value) -> absl::Status {
    Fields fields = {value};
    Entry row = {.position = Fields{key.substr(prefix.size())}.Number(),
                 .segment = fields.Number(),
                 .offset = fields.Number(),
                 .checksum = fields.Number()};
    for (uint64_t left = fields.Number(); left > 0 && fields.ok; --left) {
      row.chunk_sizes.push_back(fields.Number());
    }
    const bool parsed = fields.Parse(fields.Number(), row.entry);
    row.inline_chunks = fields.rest;
    if (row.segment == 0) {
      for (const uint64_t size : row.chunk_sizes) fields.Bytes(size);
    }
    if (!parsed || !fields.ok || !fields.rest.empty()) return StateLost("an entry is malformed");
    return visit(std::move(row));
  };
  return Scan(prefix + BigEndian(after + 1), prefix + BigEndian(UINT64_MAX), decode);
}

absl::StatusOr<std::vector<BufferRef>> OldVolume::LoadChunks(const Entry& entry,
                                                             Device& device) const {
  std::vector<BufferRef> chunks;
  if (entry.segment == 0) {
    Fields fields = {entry.inline_chunks};
    for (const uint64_t size : entry.chunk_sizes) {
      fields.Bytes(size).copy(chunks.emplace_back(device.Allocate(size))->as<char>().data(), size);
    }
    return chunks;
  }
  const FileSystem::Path path = directory_ / "journal" / std::to_string(entry.segment);
  const auto file = files_.Open(path, FileSystem::Mode::kRead);
  if (absl::IsNotFound(file.status())) return StateLost(file.status().message());
  RETURN_IF_ERROR(file.status());
  ASSIGN_OR_RETURN(const uint64_t end, (*file)->Size());
  uint64_t offset = entry.offset;
  uint64_t checksum = 0;
  for (const uint64_t size : entry.chunk_sizes) {
    if (offset > end || size > end - offset) return StateLost(path.string(), " ends early");
    const std::span<std::byte> bytes = chunks.emplace_back(device.Allocate(size))->bytes();
    RETURN_IF_ERROR((*file)->Read(offset, bytes));
    checksum = XXH3_64bits_withSeed(bytes.data(), size, checksum);
    offset += size;
  }
  if (checksum != entry.checksum) return StateLost("wrong checksum in ", path.string());
  return chunks;
}

absl::StatusOr<std::vector<std::string>> OldVolume::List(const std::string& prefix) {
  std::vector<std::string> keys;
  RETURN_IF_ERROR(Scan("r" + prefix, "r" + prefix + '\xff', [&](std::string_view key, auto) {
    keys.emplace_back(key.substr(1));
    return absl::OkStatus();
  }));
  return keys;
}

absl::StatusOr<std::unique_ptr<Recorder::ItemReader>> OldVolume::LoadItems(const std::string& key) {
  std::string row;
  RETURN_IF_ERROR(Typed(db_->Get({}, "r" + key, &row)));
  Fields fields = {row};
  const uint64_t number = fields.Number();
  stored::Manifest manifest;
  if (!fields.Parse(fields.rest.size(), manifest)) return StateLost("its manifest is malformed");
  return std::make_unique<Reader>(*this, number, std::move(manifest));
}

absl::StatusOr<std::unique_ptr<Recorder::ItemWriter>> OldVolume::SaveItems(const std::string&) {
  return absl::UnimplementedError("format 1 is only read");
}

absl::Status OldVolume::Remove(const std::string& key) { return SaveItems(key).status(); }

const google::protobuf::UnknownField* DroppedField(const google::protobuf::Message& message,
                                                   int number) {
  const auto& fields = message.GetReflection()->GetUnknownFields(message);
  for (int i = 0; i < fields.field_count(); ++i) {
    if (fields.field(i).number() == number) return &fields.field(i);
  }
  return nullptr;
}

uint64_t DroppedNumber(const google::protobuf::Message& message, int number) {
  const auto* field = DroppedField(message, number);
  return field != nullptr && field->type() == field->TYPE_VARINT ? field->varint() : 0;
}

}  // namespace stepwell::storage
