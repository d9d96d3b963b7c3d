#include "storage/rocksdb/rocks_stores.h"

#include <rocksdb/sst_file_reader.h>
#include <rocksdb/sst_file_writer.h>

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include "absl/base/call_once.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "storage/rocksdb/record_files.h"
#include "storage/rocksdb/row_database.h"
#include "storage/rocksdb/table_key.h"
#include "tensor/cpu_device.h"

namespace stepwell::storage {
namespace {

// Tensors that have not changed but must be written again get a file apart from those that have,
// which the next record can then link.
constexpr char kChangedFile = 0;
constexpr char kSettledFile = 1;
constexpr char kFirstLinkedFile = 2;

std::string ItemFile(char number) { return absl::StrCat("items-", int{number}, ".sst"); }

absl::Status CheckKey(const std::string& key) {
  const auto plain = [](char c) { return absl::ascii_isalnum(c) || c == '/'; };
  if (key.empty() || !std::ranges::all_of(key, plain))
    return InvalidArgument("a record's key must be made of letters, digits and slashes");
  return absl::OkStatus();
}

bool SameValues(const stored::Manifest& a, const stored::Manifest& b, int tensor) {
  return tensor < std::min({a.versions_size(), b.versions_size(), b.tensors_size()}) &&
         a.versions(tensor) != 0 && a.versions(tensor) == b.versions(tensor) &&
         a.metadata().float_type() == b.metadata().float_type() &&
         a.tensors(tensor).SerializeAsString() == b.tensors(tensor).SerializeAsString();
}

// Says where each item of a record is, in turn: the number of its file, and its key there.
class ItemCursor {
 public:
  std::pair<char, TableKey> Next(const RecordContents& contents) {
    for (; tensor_ < contents.manifest.tensors_size(); ++tensor_, index_ = 0) {
      if (index_ < ChunkCount(OwnPart(contents.manifest.tensors(tensor_)).count)) {
        return {contents.homes[tensor_], TableKey(tensor_, index_++)};
      }
    }
    return {kChangedFile, TableKey(tensor_, index_++)};
  }

 private:
  int tensor_ = 0;  // Batches of rows count as one more, after the last.
  uint64_t index_ = 0;
};

// Record "state/7" is the directory "state-7.1". It is made under a temporary name, and renaming it
// commits it. One that replaces it has the next edition, "state-7.2", and the highest counts.
class RocksStore final : public RecordStore {
 public:
  using Path = RocksDisk::Path;

  RocksStore(RocksEngine& engine, Path directory)
      : engine_(engine), disk_(engine.disk), directory_(std::move(directory)) {}

  absl::StatusOr<std::vector<std::string>> List(const std::string& prefix) override {
    const absl::ReaderMutexLock lock(&mu_);
    ASSIGN_OR_RETURN(const auto records, Survey());
    std::vector<std::string> keys;
    for (const auto& [key, editions] : records) {
      if (key.starts_with(prefix)) keys.push_back(key);
    }
    return keys;
  }

  absl::Status Remove(const std::string& key) override {
    std::vector<RocksDisk::Scratch> discarded;  // Deleted after the unlock, since that is slow.
    const absl::MutexLock lock(&mu_);
    ASSIGN_OR_RETURN(auto records, Survey());
    if (!records.contains(key)) return NotFound("record ", Quoted(key), ": not found");
    for (const auto& [edition, path] : records[key]) {
      ASSIGN_OR_RETURN(discarded.emplace_back(), disk_.Discard(path));
    }
    return disk_.SyncDirectory(directory_);
  }

  absl::StatusOr<std::shared_ptr<RowDatabase>> OpenRows(const std::string& key,
                                                        const RowUse& use) override {
    auto rows = std::make_shared<RocksRows>(engine_, directory_, use);
    if (key.empty()) return rows;
    const absl::ReaderMutexLock lock(&mu_);
    const absl::StatusOr<Path> path = Find(key);
    RETURN_IF_ERROR(
        Annotate(path.ok() ? rows->Restore(*path) : path.status(), "record ", Quoted(key)));
    return rows;
  }

  absl::Status RecordRows(const std::string& key, RowDatabase& rows) override {
    Draft draft{.source = &rows};
    ASSIGN_OR_RETURN(draft.directory, NewDirectory());
    ASSIGN_OR_RETURN(draft.row_catalog, static_cast<RocksRows&>(rows).Checkpoint(*draft.directory));
    const absl::MutexLock lock(&memo_mu_);
    // An earlier draft of the same rows has been given up.
    std::erase_if(drafts_, [&](const auto& entry) { return entry.second.source == &rows; });
    drafts_[key] = std::move(draft);
    return absl::OkStatus();
  }

  absl::Status Verify(const std::string& key) override {
    CpuDevice device;
    ASSIGN_OR_RETURN(const LoadedRecord record, Load(key, device));
    for (const v1::Tensor& tensor : record.manifest.tensors()) {
      for (size_t left = ChunkCount(OwnPart(tensor).count); left > 0; --left) {
        RETURN_IF_ERROR(record.chunks->Next().status());
      }
    }
    for (uint64_t left = record.manifest.row_batches(); left > 0; --left) {
      RETURN_IF_ERROR(record.chunks->NextRows().status());
    }
    ASSIGN_OR_RETURN(const auto rows, OpenRows(key, {.read_only = true}));
    return Annotate(static_cast<RocksRows&>(*rows).Verify(), "record ", Quoted(key));
  }

  absl::StatusOr<stored::RecordFiles> ListFiles(const std::string& key) override {
    const absl::ReaderMutexLock lock(&mu_);
    ASSIGN_OR_RETURN(const Path path, Find(key));
    return ListFilesAt(path, key);
  }

  absl::StatusOr<std::unique_ptr<HeldRecord>> Hold(const std::string& key) override {
    const absl::ReaderMutexLock lock(&mu_);
    ASSIGN_OR_RETURN(const Path path, Find(key));
    ASSIGN_OR_RETURN(stored::RecordFiles files, ListFilesAt(path, key));
    ASSIGN_OR_RETURN(RocksDisk::Scratch links, NewDirectory());
    return HoldRecordFiles(disk_, std::move(files), path, std::move(links));
  }

  absl::StatusOr<std::unique_ptr<RecordCopy>> BeginCopy(const stored::RecordFiles& files) override {
    RETURN_IF_ERROR(CheckKey(files.key()));
    ASSIGN_OR_RETURN(RocksDisk::Scratch draft, NewDirectory());
    const auto publish = [this, key = files.key()](const Path& whole) {
      return Publish(key, whole).status();
    };
    return CopyRecordFiles(disk_, files, std::move(draft),
                           {std::bind_front(&RocksStore::LinkFile, this), publish});
  }

 private:
  struct Draft {
    const RowDatabase* source = nullptr;
    RocksDisk::Scratch directory;
    std::string row_catalog;
  };

  // Writes the items in at most two new table files, which later records may share.
  class Writer final : public ItemWriter {
   public:
    Writer(RocksStore& store, std::string key, Draft draft)
        : store_(store),
          key_(std::move(key)),
          directory_(std::move(draft.directory)),
          contents_{.row_catalog = std::move(draft.row_catalog)} {}

    void Begin(const stored::Manifest& manifest) override {
      contents_.manifest = manifest;
      contents_.homes.resize(manifest.tensors_size());
      const absl::ReaderMutexLock lock(&store_.mu_);
      if (const Path base = store_.base(); !base.empty()) Share(base);
    }

    absl::Status Append(std::span<const std::byte> item) override {
      const auto [number, key] = cursor_.Next(contents_);
      if (number >= kFirstLinkedFile) return absl::OkStatus();
      if (!files_.contains(number)) {  // On demand, since a table file cannot be empty.
        files_.try_emplace(number, rocksdb::EnvOptions(), store_.engine_.ForItems());
        RETURN_IF_ERROR(FromRocks(files_.at(number).Open(*directory_ / ItemFile(number))));
      }
      return FromRocks(files_.at(number).Put(key.slice(), AsSlice(item)));
    }

    absl::Status Commit(const stored::Manifest& manifest) override {
      for (const auto& [store, count] : manifest.row_counts()) {
        if (count > 0 && contents_.row_catalog.empty())
          return InvalidArgument("its rows were not recorded");
      }
      contents_.manifest = manifest;
      for (auto& [number, file] : files_) RETURN_IF_ERROR(FromRocks(file.Finish()));
      RETURN_IF_ERROR(contents_.Write(store_.disk_, *directory_));
      RETURN_IF_ERROR(store_.disk_.SyncDirectory(*directory_));
      ASSIGN_OR_RETURN(const Path path, store_.Publish(key_, *directory_));
      if (!manifest.versions().empty()) store_.SetBase(path);
      return absl::OkStatus();
    }

   private:
    // Links the files of the record in `base` that are mostly still current. Append then skips the
    // items that they hold. Whatever cannot be linked is written.
    void Share(const Path& base) {
      absl::StatusOr<RecordContents> old = RecordContents::Read(store_.disk_, base);
      if (!old.ok()) return;
      const stored::Manifest& manifest = contents_.manifest;
      // Bytes and tensors, by file.
      std::map<char, std::pair<uint64_t, std::vector<int>>> unchanged;
      uint64_t total = 0;
      for (int i = 0; i < manifest.tensors_size(); ++i) {
        const uint64_t bytes = ByteCount(manifest.tensors(i));
        total += bytes;
        if (!SameValues(manifest, old->manifest, i)) continue;
        unchanged[old->homes[i]].first += bytes;
        unchanged[old->homes[i]].second.push_back(i);
      }
      char next = kFirstLinkedFile;
      for (const auto& [file, part] : unchanged) {
        // These bound the room that stale tensors take, and the number of files.
        const bool worthwhile =
            part.first > old->tables[ItemFile(file)].bytes() / 4 * 3 && part.first > total / 32;
        const Path link = *directory_ / ItemFile(next);
        const bool linked =
            worthwhile && store_.disk_.env.LinkFile(base / ItemFile(file), link).ok();
        for (const int tensor : part.second) contents_.homes[tensor] = linked ? next : kSettledFile;
        if (linked) ++next;
      }
    }

    RocksStore& store_;
    const std::string key_;
    const RocksDisk::Scratch directory_;
    RecordContents contents_;
    ItemCursor cursor_;
    std::map<char, rocksdb::SstFileWriter> files_;
  };

  // Keeps the files of the items open, and so outlasts the record.
  class Reader final : public ItemReader {
   public:
    Reader(RocksStore& store, Path path) : store_(store), path_(std::move(path)) {}

    absl::Status Open() {
      ASSIGN_OR_RETURN(contents_, RecordContents::Read(store_.disk_, path_));
      for (const auto& [name, table] : contents_.tables) {
        if (!IsItemFile(name)) continue;
        auto& file = files_.try_emplace(name, store_.engine_.ForItems()).first->second;
        RETURN_IF_ERROR(FromRocks(file.Open(path_ / name)));
        iterators_[name].reset(file.NewIterator(rocksdb::ReadOptions()));
      }
      return absl::OkStatus();
    }

    const stored::Manifest& manifest() const override { return contents_.manifest; }

    absl::StatusOr<std::span<const std::byte>> Next() override {
      absl::StatusOr<std::span<const std::byte>> item = Seek();
      // A record becomes the base for sharing files only once its items are read, and stops being
      // one if an item turns out to be damaged.
      if (!manifest().versions().empty()) store_.SetBase(item.ok() ? path_ : Path());
      return item;
    }

   private:
    absl::StatusOr<std::span<const std::byte>> Seek() {
      const auto [number, key] = cursor_.Next(contents_);
      if (const std::unique_ptr<rocksdb::Iterator>& item = iterators_[ItemFile(number)]) {
        item->Seek(key.slice());
        RETURN_IF_ERROR(FromRocks(item->status()));
        if (item->Valid() && item->key() == key.slice()) return AsBytes(item->value());
      }
      return StateLost("an item is missing from ", ItemFile(number));
    }

    RocksStore& store_;
    const Path path_;
    RecordContents contents_;
    ItemCursor cursor_;
    std::map<std::string, rocksdb::SstFileReader> files_;
    std::map<std::string, std::unique_ptr<rocksdb::Iterator>> iterators_;
  };

  std::string format() const override { return "rocksdb"; }

  absl::StatusOr<std::unique_ptr<ItemWriter>> SaveItems(const std::string& key) override {
    RETURN_IF_ERROR(CheckKey(key));
    absl::ReleasableMutexLock lock(&memo_mu_);
    auto found = drafts_.extract(key);
    lock.Release();
    Draft draft = found ? std::move(found.mapped()) : Draft();
    if (!draft.directory) {
      ASSIGN_OR_RETURN(draft.directory, NewDirectory());
    }
    return std::make_unique<Writer>(*this, key, std::move(draft));
  }

  absl::StatusOr<std::unique_ptr<ItemReader>> LoadItems(const std::string& key) override {
    const absl::ReaderMutexLock lock(&mu_);
    ASSIGN_OR_RETURN(const Path path, Find(key));
    auto reader = std::make_unique<Reader>(*this, path);
    RETURN_IF_ERROR(reader->Open());
    return reader;
  }

  absl::StatusOr<stored::RecordFiles> ListFilesAt(const Path& path, const std::string& key) {
    ASSIGN_OR_RETURN(stored::RecordFiles files, ListRecordFiles(disk_, path));
    files.set_key(key);
    return files;
  }

  absl::Status LinkFile(const std::string& key, const std::string& id, const Path& link) {
    const absl::ReaderMutexLock lock(&mu_);
    ASSIGN_OR_RETURN(const Path path, Find(key));
    ASSIGN_OR_RETURN(const stored::RecordFiles files, ListRecordFiles(disk_, path));
    const auto file = std::ranges::find(files.files(), id, &stored::RecordFiles::File::id);
    if (file == files.files().end()) return NotFound("record ", Quoted(key), " has no such file");
    return disk_.Link(path / file->name(), link);
  }

  void SweepOnce() {
    absl::call_once(swept_, [this] { disk_.Sweep(directory_); });
  }

  absl::StatusOr<RocksDisk::Scratch> NewDirectory() {
    SweepOnce();
    return disk_.NewScratch(directory_);
  }

  // The directories of the records, by key and edition.
  absl::StatusOr<std::map<std::string, std::map<uint64_t, Path>>> Survey()
      ABSL_SHARED_LOCKS_REQUIRED(mu_) {
    SweepOnce();
    ASSIGN_OR_RETURN(const std::vector<std::string> names, disk_.List(directory_));
    std::map<std::string, std::map<uint64_t, Path>> records;
    for (const std::string& name : names) {
      const std::pair<std::string, std::string> parts = absl::StrSplit(name, '.');
      if (uint64_t edition = 0; absl::SimpleAtoi(parts.second, &edition)) {
        records[absl::StrReplaceAll(parts.first, {{"-", "/"}})][edition] = directory_ / name;
      }
    }
    return records;
  }

  absl::StatusOr<Path> Find(const std::string& key) ABSL_SHARED_LOCKS_REQUIRED(mu_) {
    ASSIGN_OR_RETURN(auto records, Survey());
    if (!records.contains(key)) return NotFound("not found");
    return records[key].rbegin()->second;
  }

  absl::StatusOr<Path> Publish(const std::string& key, const Path& draft) {
    std::vector<absl::StatusOr<RocksDisk::Scratch>> discarded;
    const absl::MutexLock lock(&mu_);
    ASSIGN_OR_RETURN(auto records, Survey());
    const std::map<uint64_t, Path>& older = records[key];
    const Path path = directory_ / absl::StrCat(absl::StrReplaceAll(key, {{"/", "-"}}), ".",
                                                older.empty() ? 1 : older.rbegin()->first + 1);
    RETURN_IF_ERROR(FromRocks(disk_.env.RenameFile(draft, path)));
    if (const absl::Status synced = disk_.SyncDirectory(directory_); !synced.ok()) {
      discarded.push_back(disk_.Discard(path));
      return synced;
    }
    for (const auto& [edition, replaced] : older) discarded.push_back(disk_.Discard(replaced));
    return path;
  }

  Path base() {
    const absl::MutexLock lock(&memo_mu_);
    return base_;
  }
  void SetBase(const Path& path) {
    const absl::MutexLock lock(&memo_mu_);
    base_ = path;
  }

  RocksEngine& engine_;
  RocksDisk& disk_;
  const Path directory_;
  absl::once_flag swept_;
  absl::Mutex mu_;  // Keeps records where they are while their files are opened or linked.
  absl::Mutex memo_mu_ ABSL_ACQUIRED_AFTER(mu_);
  Path base_ ABSL_GUARDED_BY(memo_mu_);  // The record whose files the next one may share.
  std::map<std::string, Draft> drafts_ ABSL_GUARDED_BY(memo_mu_);  // From RecordRows, by key.
};

class RocksStores final : public RecordStores {
 public:
  explicit RocksStores(const RocksOptions& options) : engine_(options) {}

  std::unique_ptr<RecordStore> Open(const std::filesystem::path& directory) override {
    return std::make_unique<RocksStore>(engine_, directory);
  }
  VolumeStats Stats() const override { return engine_.Stats(); }

 private:
  RocksEngine engine_;
};

}  // namespace

std::unique_ptr<RecordStores> NewRocksStores(const RocksOptions& options) {
  return std::make_unique<RocksStores>(options);
}

}  // namespace stepwell::storage
