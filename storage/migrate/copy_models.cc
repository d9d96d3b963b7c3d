#include "storage/migrate/copy_models.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "storage/migrate/copy.h"

namespace stepwell::storage {
namespace {

constexpr int kUnjournaledField = 4;     // Of VolumeLabel.
constexpr int kCheckpointField = 4;      // Of Manifest.
constexpr int kImportRequestField = 11;  // Of ModelHeader.

// For the small files of a record or a log.
constexpr uint64_t kOverheadBytes = uint64_t{128} << 10;
// A batch was at most about a chunk. In a store narrow rows take up to twice as much.
constexpr uint64_t kBatchBytes = 2 * kChunkElements * sizeof(float);

// "snapshot/<model>", "checkpoint/<model>/<name>" or "part/<model>/<ticket>".
struct OldRecord {
  std::string key;
  uint64_t number = 0;         // Of its copy.
  stored::ModelHeader header;  // Empty if its manifest is damaged.
  stored::CheckpointEntry checkpoint;
  uint64_t bytes = kOverheadBytes;
};

// On a lead, the first of a model's records is its snapshot. On a follower it is the newest.
using OldModels = std::map<uint64_t, std::vector<OldRecord>>;

absl::StatusOr<OldRecord> DescribeOld(OldVolume& old, const std::string& key) {
  OldRecord record = {.key = key};
  const absl::StatusOr<stored::Manifest> manifest = old.Describe(key);
  if (absl::IsDataLoss(manifest.status())) return record;  // Copying it reports that.
  RETURN_IF_ERROR(manifest.status());
  record.header = manifest->model();
  record.checkpoint.set_request_id(manifest->request_id());
  if (const auto* field = DroppedField(*manifest, kCheckpointField);
      field != nullptr && field->type() == field->TYPE_LENGTH_DELIMITED &&
      !record.checkpoint.mutable_checkpoint()->ParseFromString(field->length_delimited())) {
    record.checkpoint.clear_checkpoint();
  }
  record.bytes += manifest->ByteSizeLong() + manifest->row_batches() * kBatchBytes;
  for (const v1::Tensor& tensor : manifest->tensors()) {
    record.bytes += OwnPart(tensor).count * ElementBytes(FromProto(tensor.dtype()));
  }
  return record;
}

absl::StatusOr<OldModels> ListOldModels(OldVolume& old, bool lead) {
  OldModels models;
  for (const std::string& kind : lead ? std::vector<std::string>{"snapshot/", "checkpoint/"}
                                      : std::vector<std::string>{"part/"}) {
    ASSIGN_OR_RETURN(const std::vector<std::string> keys, old.List(kind));
    for (const std::string& key : keys) {
      const std::pair<std::string, std::string> parts =
          absl::StrSplit(key.substr(kind.size()), absl::MaxSplits('/', 1));
      uint64_t id = 0;
      ASSIGN_OR_RETURN(OldRecord record, DescribeOld(old, key));
      if (!absl::SimpleAtoi(parts.first, &id) ||
          (!lead && !absl::SimpleAtoi(parts.second, &record.number))) {
        return StateLost("a record has the key ", Quoted(key));
      }
      if (kind == "checkpoint/" && !models.contains(id)) continue;  // Its model was deleted.
      record.checkpoint.mutable_checkpoint()->set_name(parts.second);
      if (lead) record.number = models[id].size() + 1;
      models[id].push_back(std::move(record));
    }
  }
  for (auto& [id, records] : models) {
    if (lead) {
      std::stable_sort(records.begin() + 1, records.end(), [](const auto& a, const auto& b) {
        return a.checkpoint.checkpoint().created_unix_micros() <
               b.checkpoint.checkpoint().created_unix_micros();
      });
    } else {
      std::ranges::sort(records, std::greater(), &OldRecord::number);
    }
  }
  return models;
}

absl::Status CheckRoom(OldVolume& old, const OldModels& models, uint64_t free) {
  uint64_t needed = kOverheadBytes;
  for (const auto& [id, records] : models) {
    needed += kOverheadBytes;
    for (const OldRecord& record : records) needed += record.bytes + record.bytes / 64;
    const absl::Status scanned = old.ScanJournal(id, 0, [&](const OldVolume::Entry& row) {
      needed +=
          std::accumulate(row.chunk_sizes.begin(), row.chunk_sizes.end(),
                          kBlockBytes + row.entry.ByteSizeLong() + 16 * row.chunk_sizes.size());
      return absl::OkStatus();
    });
    if (!absl::IsDataLoss(scanned)) RETURN_IF_ERROR(scanned);
  }
  if (needed <= free) return absl::OkStatus();
  return ResourceExhausted("it needs about ", (needed >> 20) + 1,
                           " MiB of free disk, and there are ", free >> 20,
                           " MiB; make room, or go on with release 0.1");
}

absl::Status WriteCatalog(const std::vector<OldRecord>& records, bool unlogged,
                          ModelFolder& folder) {
  const auto numbers_of = [](const OldRecord& record) {
    stored::RecordNumbers numbers;
    numbers.set_lead(record.number);
    numbers.set_followers(record.header.ticket());
    return numbers;
  };
  stored::CatalogEntry entry;
  entry.set_name(records[0].header.name());
  *entry.mutable_snapshot() = numbers_of(records[0]);
  entry.set_unlogged(unlogged);
  entry.set_import_request_id(DroppedNumber(records[0].header, kImportRequestField));

  int64_t created = 0;
  for (const OldRecord& record : std::span(records).subspan(1)) {
    if (entry.name().empty()) entry.set_name(record.header.name());
    stored::CheckpointEntry checkpoint = record.checkpoint;
    created = std::max(created + 1, checkpoint.checkpoint().created_unix_micros());
    checkpoint.mutable_checkpoint()->set_created_unix_micros(created);
    *checkpoint.mutable_record() = numbers_of(record);
    RETURN_IF_ERROR(folder.WriteCheckpoint(checkpoint));
    RETURN_IF_ERROR(folder.ReadCheckpoint(created).status());
  }
  if (entry.name().empty()) entry.set_name(absl::StrCat("damaged-", folder.id()));
  RETURN_IF_ERROR(folder.WriteEntry(entry));
  return folder.ReadEntry().status();
}

}  // namespace

absl::StatusOr<std::vector<std::string>> CopyModels(OldVolume& old, Volume& volume) {
  const bool lead = old.label().membership().shard() == 0;
  const bool unlogged = DroppedNumber(old.label(), kUnjournaledField) != 0;
  ASSIGN_OR_RETURN(const OldModels models, ListOldModels(old, lead));
  RETURN_IF_ERROR(CheckRoom(old, models, volume.FreeBytes()));

  std::vector<std::string> damage;
  const auto survive = [&](const absl::Status& status) {
    if (!absl::IsDataLoss(status)) return status;
    damage.emplace_back(status.message());
    return absl::OkStatus();
  };
  for (const auto& [id, records] : models) {
    ModelFolder folder(volume, id);
    RETURN_IF_ERROR(survive(CopyJournal(old, folder, lead, records[0].header.log_position())));
    for (const OldRecord& record : records) {
      const uint64_t followers = lead ? record.header.ticket() : 0;
      RETURN_IF_ERROR(survive(CopyRecord(old, record.key, folder, record.number, followers)));
    }
    if (lead) RETURN_IF_ERROR(WriteCatalog(records, unlogged, folder));
  }
  return damage;
}

}  // namespace stepwell::storage
