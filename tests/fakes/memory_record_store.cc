#include "tests/fakes/memory_record_store.h"

#include <google/protobuf/unknown_field_set.h>

#include <algorithm>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/errors.h"
#include "base/random_id.h"
#include "base/text.h"

namespace stepwell::storage {
namespace {

using Blob = std::vector<std::byte>;
using StoredRows = std::map<std::pair<uint32_t, uint64_t>, Blob>;  // By store and id.

enum PackedField : uint8_t { kManifestField = 1, kItemField, kRowKeyField, kRowField };

bool IsUnder(const std::filesystem::path& path, const std::filesystem::path& prefix) {
  const auto differs = std::ranges::mismatch(prefix, path).in1;
  return differs == prefix.end() || differs->empty();  // A final slash is an empty part.
}

}  // namespace

struct MemoryRecordStores::Contents {
  stored::Manifest manifest;
  std::vector<Blob> items;
  StoredRows rows;
  uint64_t bytes = 0;
  uint64_t id = RandomId();

  // As one file.
  std::string Pack() const {
    google::protobuf::UnknownFieldSet fields;
    const auto add = [&](int field, const Blob& blob) {
      fields.AddLengthDelimited(field, {reinterpret_cast<const char*>(blob.data()), blob.size()});
    };
    fields.AddLengthDelimited(kManifestField, manifest.SerializeAsString());
    for (const Blob& item : items) add(kItemField, item);
    for (const auto& [key, row] : rows) {
      fields.AddVarint(kRowKeyField, key.first);
      fields.AddVarint(kRowKeyField, key.second);
      add(kRowField, row);
    }
    std::string packed;
    fields.SerializeToString(&packed);
    return packed;
  }

  bool Unpack(const std::string& packed) {
    google::protobuf::UnknownFieldSet fields;
    if (!fields.ParseFromString(packed) || fields.empty()) return false;
    for (int i = 1; i < fields.field_count(); ++i) {
      if (fields.field(i).number() == kRowKeyField) continue;
      const auto given = std::as_bytes(std::span(fields.field(i).length_delimited()));
      Blob& blob = fields.field(i).number() == kItemField
                       ? items.emplace_back()
                       : rows[{fields.field(i - 2).varint(), fields.field(i - 1).varint()}];
      blob.assign(given.begin(), given.end());
    }
    bytes = packed.size();
    return manifest.ParseFromString(std::string(fields.field(0).length_delimited()));
  }
};

class MemoryRecordStores::Database final : public RowDatabase,
                                           public std::enable_shared_from_this<Database> {
 public:
  Database(MemoryRecordStores& stores, StoredRows rows) : stores_(stores), rows_(std::move(rows)) {}

  std::unique_ptr<RowStore> Store(uint32_t number) override {
    return std::make_unique<Rows>(shared_from_this(), number);
  }

  StoredRows Copy() {
    const absl::MutexLock lock(&mu_);
    return rows_;
  }

 private:
  struct Frozen final : RowStore::View {
    absl::StatusOr<bool> Scan(uint64_t& position, size_t most,
                              absl::FunctionRef<void(RowStore::Bytes)> visit) const override {
      auto row = rows.lower_bound({number, position});
      for (; row != rows.end() && most > 0; ++row, --most) visit(row->second);
      if (row != rows.end()) position = row->first.second;
      return row != rows.end();
    }

    uint32_t number = 0;
    StoredRows rows;
  };

  struct Rows final : RowStore {
    Rows(std::shared_ptr<Database> db, uint32_t number) : db(std::move(db)), number(number) {}

    absl::Status Read(std::span<const int64_t> ids,
                      absl::FunctionRef<void(size_t, Bytes)> found) override {
      const absl::MutexLock lock(&db->mu_);
      for (size_t index = 0; index < ids.size(); ++index) {
        const auto row = db->rows_.find({number, ids[index]});
        if (row != db->rows_.end()) found(index, row->second);
      }
      return absl::OkStatus();
    }

    absl::Status Write(std::span<const Row> rows) override {
      if (rows.empty()) return absl::OkStatus();
      uint64_t total = 0;
      for (const Row& row : rows) total += row.bytes.size();
      RETURN_IF_ERROR(db->stores_.BeforeWrite(total));
      const absl::MutexLock lock(&db->mu_);
      for (const auto& [id, bytes] : rows) {
        db->rows_[{number, id}].assign(bytes.begin(), bytes.end());
        if (bytes.empty()) db->rows_.erase({number, id});
      }
      return absl::OkStatus();
    }

    std::unique_ptr<View> Freeze(int64_t /*unwanted_until*/) override {
      auto view = std::make_unique<Frozen>();
      view->number = number;
      const absl::MutexLock lock(&db->mu_);
      view->rows.insert(db->rows_.lower_bound({number, 0}), db->rows_.lower_bound({number + 1, 0}));
      return view;
    }

    const std::shared_ptr<Database> db;
    const uint32_t number;
  };

  MemoryRecordStores& stores_;
  absl::Mutex mu_;
  StoredRows rows_ ABSL_GUARDED_BY(mu_);
};

class MemoryRecordStores::Store final : public RecordStore {
 public:
  Store(MemoryRecordStores& stores, std::filesystem::path directory)
      : stores_(stores), directory_(std::move(directory)) {}

  absl::StatusOr<std::vector<std::string>> List(const std::string& prefix) override {
    const absl::MutexLock lock(&stores_.mu_);
    std::vector<std::string> keys;
    for (const auto& [key, contents] : stores_.records_[directory_]) {
      if (key.starts_with(prefix)) keys.push_back(key);
    }
    return keys;
  }

  absl::Status Remove(const std::string& key) override {
    const absl::MutexLock lock(&stores_.mu_);
    if (stores_.records_[directory_].erase(key) > 0) return absl::OkStatus();
    return NotFound("record ", Quoted(key), ": not found");
  }

  absl::StatusOr<std::shared_ptr<RowDatabase>> OpenRows(const std::string& key,
                                                        const RowUse& /*use*/) override {
    if (key.empty()) return std::make_shared<Database>(stores_, StoredRows());
    ASSIGN_OR_RETURN(const auto contents, Find(key));
    return std::make_shared<Database>(stores_, contents->rows);
  }

  absl::Status RecordRows(const std::string& key, RowDatabase& rows) override {
    RETURN_IF_ERROR(stores_.BeforeWrite(0));
    const absl::MutexLock lock(&mu_);
    drafts_[key] = static_cast<Database&>(rows).Copy();
    return absl::OkStatus();
  }

  absl::Status Verify(const std::string& key) override { return Describe(key).status(); }

  absl::StatusOr<stored::RecordFiles> ListFiles(const std::string& key) override {
    ASSIGN_OR_RETURN(const auto held, Hold(key));
    return held->files();
  }

  absl::StatusOr<std::unique_ptr<HeldRecord>> Hold(const std::string& key) override {
    ASSIGN_OR_RETURN(const auto contents, Find(key));
    auto held = std::make_unique<Held>();
    held->packed = contents->Pack();
    held->listed.set_key(key);
    stored::RecordFiles::File& file = *held->listed.add_files();
    file.set_name("all");
    file.set_bytes(held->packed.size());
    file.set_id(std::to_string(contents->id));
    return held;
  }

  absl::StatusOr<std::unique_ptr<RecordCopy>> BeginCopy(const stored::RecordFiles& files) override {
    if (files.files_size() != 1) return InvalidArgument("a record on the heap has one file");
    return std::make_unique<Copy>(*this, files);
  }

 private:
  struct Held final : HeldRecord {
    const stored::RecordFiles& files() const override { return listed; }

    absl::Status Read(int /*file*/, uint64_t offset, std::span<std::byte> out) override {
      packed.copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
      return absl::OkStatus();
    }

    absl::Status Verify(int /*file*/) override { return absl::OkStatus(); }  // Memory cannot rot.

    stored::RecordFiles listed;
    std::string packed;
  };

  struct Copy final : RecordCopy {
    Copy(Store& store, stored::RecordFiles files) : store(store), files(std::move(files)) {}

    absl::Status Append(int /*file*/, std::span<const std::byte> bytes) override {
      packed.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
      return absl::OkStatus();
    }

    absl::Status Share(int /*file*/, const std::string& key) override {
      ASSIGN_OR_RETURN(const auto contents, store.Find(key));
      packed = contents->Pack();
      return absl::OkStatus();
    }

    absl::Status Commit() override {
      RETURN_IF_ERROR(store.stores_.BeforeWrite(packed.size()));
      auto contents = std::make_shared<Contents>();
      if (!contents->Unpack(packed) || !absl::SimpleAtoi(files.files(0).id(), &contents->id)) {
        return StateLost("it is no record");
      }
      const absl::MutexLock lock(&store.stores_.mu_);
      store.stores_.records_[store.directory_][files.key()] = std::move(contents);
      return absl::OkStatus();
    }

    Store& store;
    const stored::RecordFiles files;
    std::string packed;
  };

  struct Writer final : ItemWriter {
    Writer(Store& store, std::string key) : store(store), key(std::move(key)) {}

    absl::Status Append(std::span<const std::byte> item) override {
      contents.items.emplace_back(item.begin(), item.end());
      contents.bytes += item.size();
      return absl::OkStatus();
    }

    absl::Status Commit(const stored::Manifest& manifest) override {
      contents.manifest = manifest;
      contents.bytes += manifest.ByteSizeLong();
      RETURN_IF_ERROR(store.stores_.BeforeWrite(contents.bytes));
      for (const auto& [id, row] : contents.rows) contents.bytes += row.size();
      const absl::MutexLock lock(&store.stores_.mu_);
      store.stores_.records_[store.directory_][key] =
          std::make_shared<Contents>(std::move(contents));
      return absl::OkStatus();
    }

    Store& store;
    const std::string key;
    Contents contents;
  };

  struct Reader final : ItemReader {
    const stored::Manifest& manifest() const override { return contents->manifest; }

    absl::StatusOr<std::span<const std::byte>> Next() override {
      if (next == contents->items.size()) return StateLost("item ", next, " is missing");
      return contents->items[next++];
    }

    std::shared_ptr<const Contents> contents;
    size_t next = 0;
  };

  std::string format() const override { return "memory"; }

  absl::StatusOr<std::unique_ptr<ItemWriter>> SaveItems(const std::string& key) override {
    auto writer = std::make_unique<Writer>(*this, key);
    const absl::MutexLock lock(&mu_);
    if (auto draft = drafts_.extract(key)) writer->contents.rows = std::move(draft.mapped());
    return writer;
  }

  absl::StatusOr<std::unique_ptr<ItemReader>> LoadItems(const std::string& key) override {
    auto reader = std::make_unique<Reader>();
    ASSIGN_OR_RETURN(reader->contents, Find(key));
    return reader;
  }

  absl::StatusOr<std::shared_ptr<const Contents>> Find(const std::string& key) {
    const absl::MutexLock lock(&stores_.mu_);
    const auto& records = stores_.records_[directory_];
    if (!records.contains(key)) return NotFound("not found");
    return records.at(key);
  }

  MemoryRecordStores& stores_;
  const std::filesystem::path directory_;
  absl::Mutex mu_;
  std::map<std::string, StoredRows> drafts_ ABSL_GUARDED_BY(mu_);
};

std::unique_ptr<RecordStore> MemoryRecordStores::Open(const std::filesystem::path& directory) {
  return std::make_unique<Store>(*this, directory);
}

void MemoryRecordStores::SetWriteHook(WriteHook hook) {
  const absl::MutexLock lock(&mu_);
  hook_ = std::move(hook);
}

absl::Status MemoryRecordStores::BeforeWrite(uint64_t bytes) {
  absl::ReleasableMutexLock lock(&mu_);
  const WriteHook hook = hook_;
  lock.Release();
  return hook ? hook(bytes) : absl::OkStatus();
}

void MemoryRecordStores::Forget(const std::filesystem::path& directory_prefix) {
  const absl::MutexLock lock(&mu_);
  std::erase_if(records_,
                [&](const auto& entry) { return IsUnder(entry.first, directory_prefix); });
}

uint64_t MemoryRecordStores::bytes(const std::filesystem::path& directory_prefix) const {
  const absl::MutexLock lock(&mu_);
  uint64_t total = 0;
  for (const auto& [directory, records] : records_) {
    if (!IsUnder(directory, directory_prefix)) continue;
    for (const auto& [key, contents] : records) total += contents->bytes;
  }
  return total;
}

}  // namespace stepwell::storage
