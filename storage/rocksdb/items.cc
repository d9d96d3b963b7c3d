#include "storage/rocksdb/items.h"

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"

namespace stepwell::storage {
namespace {

// Tensors that have not changed but must be written again get a file apart from those that have,
// which the next record can then link.
constexpr char kChangedFile = 0;
constexpr char kSettledFile = 1;
constexpr char kFirstLinkedFile = 2;

std::string ItemFile(char number) { return absl::StrCat("items-", int{number}, ".sst"); }

bool SameValues(const stored::Manifest& a, const stored::Manifest& b, int tensor) {
  return tensor < std::min({a.versions_size(), b.versions_size(), b.tensors_size()}) &&
         a.versions(tensor) != 0 && a.versions(tensor) == b.versions(tensor) &&
         a.metadata().float_type() == b.metadata().float_type() &&
         a.tensors(tensor).SerializeAsString() == b.tensors(tensor).SerializeAsString();
}

}  // namespace

ItemCursor::Place ItemCursor::Next(const RecordContents& contents) {
  for (; tensor_ < contents.manifest.tensors_size(); ++tensor_, index_ = 0) {
    if (index_ < ChunkCount(OwnPart(contents.manifest.tensors(tensor_)).count)) {
      return {contents.homes[tensor_], TableKey(tensor_, index_++)};
    }
  }
  return {kChangedFile, TableKey(tensor_, index_++)};
}

void ItemFilesWriter::Share(const RocksDisk::Path& base) {
  absl::StatusOr<RecordContents> old = RecordContents::Read(engine_.disk, base);
  if (!old.ok()) return;
  const stored::Manifest& manifest = contents_.manifest;
  std::map<char, std::pair<uint64_t, std::vector<int>>> unchanged;  // Bytes and tensors, by file.
  uint64_t total = 0;
  for (int i = 0; i < manifest.tensors_size(); ++i) {
    const v1::Tensor& tensor = manifest.tensors(i);
    const uint64_t bytes = OwnPart(tensor).count * ElementBytes(FromProto(tensor.dtype()));
    total += bytes;
    if (!SameValues(manifest, old->manifest, i)) continue;
    unchanged[old->homes[i]].first += bytes;
    unchanged[old->homes[i]].second.push_back(i);
  }
  char next = kFirstLinkedFile;
  for (const auto& [file, part] : unchanged) {
    // These bound the room that stale tensors take, and the number of files.
    const bool worthwhile =
        part.first > old->file_sizes[ItemFile(file)] / 4 * 3 && part.first > total / 32;
    const RocksDisk::Path link = directory_ / ItemFile(next);
    const bool linked = worthwhile && engine_.disk.env.LinkFile(base / ItemFile(file), link).ok();
    for (const int tensor : part.second) contents_.homes[tensor] = linked ? next : kSettledFile;
    if (linked) ++next;
  }
}

absl::Status ItemFilesWriter::Append(std::span<const std::byte> item) {
  const auto [number, key] = cursor_.Next(contents_);
  if (number >= kFirstLinkedFile) return absl::OkStatus();
  if (!files_.contains(number)) {  // On demand, since a table file cannot be empty.
    const auto file = files_.try_emplace(number, rocksdb::EnvOptions(), engine_.ForItems()).first;
    RETURN_IF_ERROR(FromRocks(file->second.Open(directory_ / ItemFile(number))));
  }
  return FromRocks(files_.at(number).Put(key.slice(), AsSlice(item)));
}

absl::Status ItemFilesWriter::Finish() {
  for (auto& [number, file] : files_) RETURN_IF_ERROR(FromRocks(file.Finish()));
  return absl::OkStatus();
}

absl::Status ItemFilesReader::Open(RocksEngine& engine, const RocksDisk::Path& directory) {
  ASSIGN_OR_RETURN(contents_, RecordContents::Read(engine.disk, directory));
  for (const auto& [name, size] : contents_.file_sizes) {
    if (!IsItemFile(name)) continue;
    rocksdb::SstFileReader& file = files_.try_emplace(name, engine.ForItems()).first->second;
    RETURN_IF_ERROR(FromRocks(file.Open(directory / name)));
    iterators_[name].reset(file.NewIterator(rocksdb::ReadOptions()));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::span<const std::byte>> ItemFilesReader::Next() {
  const auto [number, key] = cursor_.Next(contents_);
  if (const std::unique_ptr<rocksdb::Iterator>& item = iterators_[ItemFile(number)]) {
    item->Seek(key.slice());
    RETURN_IF_ERROR(FromRocks(item->status()));
    if (item->Valid() && item->key() == key.slice()) return AsBytes(item->value());
  }
  return StateLost("an item is missing from ", ItemFile(number));
}

}  // namespace stepwell::storage
