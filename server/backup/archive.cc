// A stored manifest is kManifestMagic, then an XXH3 checksum of the message, then the message.

#include "server/backup/archive.h"

#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <string_view>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "storage/format_version.h"

namespace stepwell::server {
namespace {

constexpr const char* kManifests = "manifests";
constexpr const char* kObjects = "objects";
constexpr std::string_view kManifestMagic = "stepwell backup\n";
constexpr size_t kManifestHeadBytes = kManifestMagic.size() + sizeof(uint64_t);
constexpr uint64_t kMostManifestBytes = uint64_t{256} << 20;

std::string KeyIn(const char* folder, const std::string& name) {
  return absl::StrCat(folder, "/", name);
}

std::string HeadOf(std::string_view message) {
  const uint64_t checksum = XXH3_64bits(message.data(), message.size());
  return std::string(kManifestMagic)
      .append(reinterpret_cast<const char*>(&checksum), sizeof(checksum));
}

absl::Status CheckNotNewer(const char* what, uint32_t found, uint32_t known) {
  if (found <= known) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrCat(what, " the newer format ", found,
                                               ", and this release reads up to format ", known,
                                               "; upgrade Stepwell"));
}

// A correct checksum does not make a manifest trustworthy, since anyone could have written it.
// RecordStore::BeginCopy checks the names of records and their files.
absl::Status CheckManifest(const BackupName& name, const stored::BackupManifest& manifest) {
  const stored::VolumeLabel& label = manifest.label();
  RETURN_IF_ERROR(CheckNotNewer("it has", manifest.format_version(), kBackupFormatVersion));
  RETURN_IF_ERROR(
      CheckNotNewer("its records have", label.format_version(), storage::kFormatVersion));
  if (manifest.name() != name.ToString()) {
    return StateLost("it is the manifest of ", Quoted(manifest.name()));
  }
  const uint32_t shards = ShardsOf(manifest);
  if (label.id() == 0 || label.membership().shard() != 0 ||
      std::cmp_not_equal(label.membership().volumes_size() + 1, shards)) {
    return StateLost("its label is not that of a lead");
  }
  std::set<uint64_t> ids;
  std::set<std::string> names;
  for (const stored::BackupManifest::Model& model : manifest.models()) {
    const std::string& called = model.entry().name();
    if (called.empty() || !names.insert(called).second || !ids.insert(model.id()).second ||
        std::cmp_not_equal(model.shards_size(), shards)) {
      return StateLost("model ", Quoted(called), " is not listed once, with every shard");
    }
    for (const Archive::File* file : FilesOf(model)) {
      const std::optional<BackupName> writer = BackupName::OfObject(file->object());
      if (!writer || writer->series != name.series) {
        return StateLost(Quoted(file->object()), " is not an object of its series");
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<stored::BackupManifest> FetchManifest(ObjectStore& store, const BackupName& name,
                                                     uint64_t bytes) {
  if (bytes < kManifestHeadBytes || bytes > kMostManifestBytes) return StateLost("it is damaged");
  std::string whole;
  RETURN_IF_ERROR(
      store.Get(KeyIn(kManifests, name.ToString()), bytes, [&](std::span<const std::byte> next) {
        whole.append(reinterpret_cast<const char*>(next.data()), next.size());
        return absl::OkStatus();
      }));
  const std::string_view message = std::string_view(whole).substr(kManifestHeadBytes);
  stored::BackupManifest manifest;
  if (!whole.starts_with(HeadOf(message)) ||
      !manifest.ParseFromArray(message.data(), static_cast<int>(message.size()))) {
    return StateLost("it is damaged");
  }
  RETURN_IF_ERROR(CheckManifest(name, manifest));
  return manifest;
}

class RunningChecksum {
 public:
  RunningChecksum() { XXH3_64bits_reset(&state_); }

  void Add(std::span<const std::byte> bytes) {
    XXH3_64bits_update(&state_, bytes.data(), bytes.size());
  }
  uint64_t value() const { return XXH3_64bits_digest(&state_); }

 private:
  XXH3_state_t state_{};
};

}  // namespace

absl::StatusOr<Archive::Manifests> Archive::ListManifests(std::optional<uint64_t> series) {
  ASSIGN_OR_RETURN(const ObjectStore::Listing listing,
                   store_->List(kManifests, series ? SeriesName(*series) : ""));
  Manifests manifests;
  for (const auto& [text, bytes] : listing) {
    if (const std::optional<BackupName> name = BackupName::Parse(text)) manifests[*name] = bytes;
  }
  return manifests;
}

absl::StatusOr<stored::BackupManifest> Archive::ReadManifest(const BackupName& name,
                                                             uint64_t bytes) {
  absl::StatusOr<stored::BackupManifest> manifest = FetchManifest(*store_, name, bytes);
  RETURN_IF_ERROR(Annotate(manifest.status(), KeyIn(kManifests, name.ToString())));
  return manifest;
}

absl::Status Archive::WriteManifest(const stored::BackupManifest& manifest) {
  std::string whole = manifest.SerializeAsString();
  whole.insert(0, HeadOf(whole));
  if (whole.size() > kMostManifestBytes) {
    return ResourceExhausted("the models have too many files for one backup; delete checkpoints");
  }
  const std::string key = KeyIn(kManifests, manifest.name());
  size_t offset = 0;
  const auto source = [&](std::span<std::byte> next) {
    std::memcpy(next.data(), &whole[std::exchange(offset, offset + next.size())], next.size());
    return absl::OkStatus();
  };
  return Annotate(store_->Put(key, whole.size(), source), key);
}

absl::Status Archive::RemoveManifest(const BackupName& name) {
  const std::string key = KeyIn(kManifests, name.ToString());
  return Annotate(store_->Remove(key), key);
}

absl::StatusOr<std::vector<Archive::Summary>> Archive::Summarize(const Manifests& manifests) {
  std::vector<Summary> summaries;
  for (const auto& [name, bytes] : manifests) {
    const absl::StatusOr<stored::BackupManifest> manifest = ReadManifest(name, bytes);
    if (manifest.ok()) {
      summaries.push_back({name, DescribeBackup(name, *manifest), manifest->label().id()});
    } else if (IsUnusable(manifest.status())) {
      v1::Backup& backup = summaries.emplace_back(Summary{name, DescribeBackup(name, {})}).backup;
      backup.clear_shards();
      backup.set_problem(std::string(manifest.status().message()));
    } else if (!absl::IsNotFound(manifest.status())) {  // Its server may have removed it since.
      return manifest.status();
    }
  }
  return summaries;
}

absl::StatusOr<ObjectStore::Listing> Archive::ListObjects(uint64_t series) {
  return store_->List(kObjects, SeriesName(series));
}

absl::StatusOr<uint64_t> Archive::WriteObject(const std::string& object, uint64_t bytes,
                                              ObjectStore::Source source) {
  const std::string key = KeyIn(kObjects, object);
  RunningChecksum checksum;
  const auto summing = [&](std::span<std::byte> next) {
    RETURN_IF_ERROR(source(next));
    checksum.Add(next);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(Annotate(store_->Put(key, bytes, summing), key));
  return checksum.value();
}

absl::Status Archive::ReadObject(const File& file, ObjectStore::Sink sink) {
  const std::string key = KeyIn(kObjects, file.object());
  RunningChecksum checksum;
  const auto summing = [&](std::span<const std::byte> next) {
    checksum.Add(next);
    return sink(next);
  };
  RETURN_IF_ERROR(Annotate(store_->Get(key, file.file().bytes(), summing), key));
  if (checksum.value() != file.checksum()) return StateLost(key, " is damaged");
  return absl::OkStatus();
}

absl::Status Archive::RemoveObject(const std::string& object) {
  const std::string key = KeyIn(kObjects, object);
  return Annotate(store_->Remove(key), key);
}

bool IsUnusable(const absl::Status& failure) {
  return absl::IsDataLoss(failure) || absl::IsUnimplemented(failure);
}

absl::Status BlameStore(const absl::Status& status) {
  if (!absl::IsUnavailable(status)) return status;
  return InvalidArgument(status.message(), "; check --backup-to, and try again");
}

std::vector<const Archive::File*> FilesOf(const stored::BackupManifest::Model& model) {
  std::vector<const Archive::File*> files;
  for (const stored::BackupManifest::Shard& shard : model.shards()) {
    for (const stored::BackupManifest::Record& record : shard.records()) {
      for (const Archive::File& file : record.files()) files.push_back(&file);
    }
  }
  return files;
}

absl::Status CheckListed(const Archive::File& file, const ObjectStore::Listing& objects) {
  const auto found = objects.find(file.object());
  if (found == objects.end()) return StateLost(KeyIn(kObjects, file.object()), " is missing");
  if (found->second == file.file().bytes()) return absl::OkStatus();
  return StateLost(KeyIn(kObjects, file.object()), " has ", found->second, " bytes, not ",
                   file.file().bytes());
}

uint32_t ShardsOf(const stored::BackupManifest& manifest) {
  return std::max(1U, manifest.label().membership().shards());
}

v1::Backup DescribeBackup(const BackupName& name, const stored::BackupManifest& manifest) {
  v1::Backup backup;
  backup.set_name(name.ToString());
  backup.set_series(SeriesName(name.series));
  backup.set_created_unix_micros(name.unix_micros);
  backup.set_shards(ShardsOf(manifest));
  backup.set_uploaded_bytes(manifest.uploaded_bytes());
  backup.set_problem(manifest.problem());
  std::set<std::string> counted;
  for (const stored::BackupManifest::Model& model : manifest.models()) {
    v1::Backup::Model& described = *backup.add_models();
    described.set_name(model.entry().name());
    described.set_step(model.step());
    for (const Archive::File* file : FilesOf(model)) {
      if (!counted.insert(file->object()).second) continue;
      backup.set_bytes(backup.bytes() + file->file().bytes());
    }
  }
  return backup;
}

}  // namespace stepwell::server
