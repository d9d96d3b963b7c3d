#include <xxhash.h>

#include <cstring>
#include <map>
#include <vector>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"
#include "storage/migrate/copy.h"
#include "tensor/cpu_device.h"

namespace stepwell::storage {
namespace {

// What is compared of a record's chunks, or of one store's rows.
struct Tally {
  // The sum of a store does not depend on the order of its rows.
  void AddRow(std::span<const std::byte> row) { Add(row, 0); }
  void AddChunk(const Buffer& chunk) { Add(chunk.bytes(), count); }
  void Add(std::span<const std::byte> bytes, uint64_t seed) {
    sum += XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
    ++count;
  }
  bool operator==(const Tally&) const = default;

  uint64_t count = 0;
  uint64_t sum = 0;
};

// One attempt to copy a record.
class RecordMigration final : public ChunkSource {
 public:
  RecordMigration(OldVolume& old, const std::string& from, RecordStore& records,
                  const std::string& to)
      : old_(old), from_(from), records_(records), to_(to) {}

  // Not OK if it was reading the original that failed.
  const absl::Status& read_status() const { return read_status_; }

  absl::Status Write(uint64_t followers_record) {
    ASSIGN_OR_RETURN(source_, Reading(old_.Load(from_, device_)));
    stored::Manifest manifest = source_.manifest;
    manifest.DiscardUnknownFields();
    manifest.clear_request_id();
    manifest.set_followers_record(followers_record);

    ASSIGN_OR_RETURN(const std::shared_ptr<RowDatabase> rows, records_.OpenRows(""));
    if (manifest.row_batches() > 0) {
      ASSIGN_OR_RETURN(const LoadedRecord batches, Reading(old_.Load(from_, device_)));
      for (uint64_t left = manifest.row_batches(); left > 0; --left) {
        ASSIGN_OR_RETURN(const BufferRef batch, Reading(batches.chunks->NextRows()));
        RETURN_IF_ERROR(WriteBatch(batch->bytes(), *rows));
      }
      RETURN_IF_ERROR(records_.RecordRows(to_, *rows));
    }
    for (const auto& [store, tally] : rows_) (*manifest.mutable_row_counts())[store] = tally.count;
    header_ = manifest.model();
    return records_.Record(to_, std::move(manifest), *this);
  }

  absl::Status Compare() {
    ASSIGN_OR_RETURN(const LoadedRecord copy, records_.Load(to_, device_));
    Tally chunks;
    while (chunks.count < chunks_.count) {
      ASSIGN_OR_RETURN(const BufferRef chunk, copy.chunks->Next());
      chunks.AddChunk(*chunk);
    }
    std::map<uint32_t, Tally> rows;
    if (!rows_.empty()) {
      ASSIGN_OR_RETURN(const std::shared_ptr<RowDatabase> database, records_.OpenRows(to_));
      for (const auto& [store, count] : copy.manifest.row_counts()) {
        const auto view = database->Store(store)->Freeze();
        const auto add = [&tally = rows[store]](RowStore::Bytes row) { tally.AddRow(row); };
        uint64_t position = 0;
        for (bool more = true; more;) {
          ASSIGN_OR_RETURN(more, view->Scan(position, 1 << 16, add));
        }
      }
    }
    const bool same = chunks == chunks_ && rows == rows_ &&
                      copy.manifest.model().SerializeAsString() == header_.SerializeAsString();
    return same ? absl::OkStatus() : Unavailable("its copy reads back differently");
  }

  absl::StatusOr<BufferRef> Next() override {
    ASSIGN_OR_RETURN(BufferRef chunk, Reading(source_.chunks->Next()));
    chunks_.AddChunk(*chunk);
    return chunk;
  }

 private:
  template <typename T>
  absl::StatusOr<T> Reading(absl::StatusOr<T> result) {
    read_status_.Update(result.status());
    return result;
  }

  // A batch is its shape, then the ids, the steps and the floats of all its rows. A store has each
  // row's id, step, step of its last change and floats together, padded to whole words. No feed
  // reaches back beyond this record, so that change may as well have been at step 0.
  absl::Status WriteBatch(std::span<const std::byte> batch, RowDatabase& database) {
    struct {
      uint32_t table, form, width, count;
    } shape{};
    if (batch.size() >= sizeof(shape)) std::memcpy(&shape, batch.data(), sizeof(shape));
    constexpr size_t kWord = sizeof(int64_t);
    const size_t float_bytes = shape.width * sizeof(float);
    const bool sightings = shape.form == v1::Rows::FORM_SIGHTINGS;
    if ((!sightings && shape.form != v1::Rows::FORM_RECORDS) || shape.width > kChunkElements ||
        batch.size() != sizeof(shape) + shape.count * (2 * kWord + float_bytes)) {
      return read_status_ = StateLost("a batch of rows is malformed");
    }
    const std::byte* const ids = batch.data() + sizeof(shape);
    const std::byte* const steps = ids + shape.count * kWord;
    const std::byte* const floats = steps + shape.count * kWord;
    const uint32_t store = 2 * shape.table + (sightings ? 1 : 0);
    const size_t row_bytes = 3 * kWord + float_bytes + float_bytes % kWord;

    std::vector<std::byte> memory(shape.count * row_bytes);
    std::vector<RowStore::Row> rows(shape.count);
    for (size_t i = 0; i < rows.size(); ++i) {
      std::byte* const row = &memory[i * row_bytes];
      std::memcpy(&rows[i].id, ids + i * kWord, kWord);
      std::memcpy(row, ids + i * kWord, kWord);
      std::memcpy(row + kWord, steps + i * kWord, kWord);
      std::memcpy(row + 3 * kWord, floats + i * float_bytes, float_bytes);
      rows[i].bytes = {row, row_bytes};
      rows_[store].AddRow(rows[i].bytes);
    }
    return database.Store(store)->Write(rows);
  }

  OldVolume& old_;
  const std::string& from_;
  RecordStore& records_;
  const std::string& to_;
  CpuDevice device_;
  LoadedRecord source_;
  absl::Status read_status_;
  stored::ModelHeader header_;
  Tally chunks_;
  std::map<uint32_t, Tally> rows_;
};

// A record with an impossible tensor and no items, so that loading it is DataLoss.
absl::Status RecordLoss(RecordStore& records, const std::string& key) {
  stored::Manifest manifest;
  v1::Tensor& tensor = *manifest.add_tensors();
  tensor.set_name("found damaged in format 1");
  tensor.add_shape(-1);
  ASSIGN_OR_RETURN(const auto writer, records.RecordPieces(key));
  return writer->Commit(manifest);
}

}  // namespace

absl::Status CopyRecord(OldVolume& old, const std::string& key, ModelFolder& folder,
                        uint64_t record, uint64_t followers_record) {
  const std::string to = ModelFolder::StateKey(record);
  RecordMigration copy(old, key, folder.records(), to);
  absl::Status status = copy.Write(followers_record);
  if (status.ok()) status = copy.Compare();
  if (absl::IsDataLoss(copy.read_status())) {
    status = RecordLoss(folder.records(), to);
    if (status.ok()) return copy.read_status();
  }
  return absl::IsDataLoss(status) ? Unavailable(status.message()) : status;
}

}  // namespace stepwell::storage
