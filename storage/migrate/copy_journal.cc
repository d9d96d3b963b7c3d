#include <xxhash.h>

#include <optional>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "storage/migrate/copy.h"
#include "tensor/cpu_device.h"

namespace stepwell::storage {
namespace {

// On a lead of a cluster, an entry of this kind had the chunks of the step that came next.
constexpr int kFoldedField = 6;
// No snapshot has a position this high, so a log that starts here fails to open for every snapshot.
constexpr uint64_t kPastAnySnapshot = uint64_t{1} << 62;

uint64_t Extend(uint64_t sum, const stored::LogEntry& entry, std::span<const BufferRef> chunks) {
  const std::string bytes = entry.SerializeAsString();
  sum = XXH3_64bits_withSeed(bytes.data(), bytes.size(), sum);
  for (const BufferRef& chunk : chunks) {
    sum = XXH3_64bits_withSeed(chunk->bytes().data(), chunk->size(), sum);
  }
  return sum;
}

// Marks a step of FTRL, so that it replays by the update rule of release 0.1, under which it was
// taken.
void KeepFirstFtrlRule(v1::Hyperparameters& options) {
  if (options.optimizer().has_ftrl())
    options.mutable_optimizer()->mutable_ftrl()->set_from_zero(true);
  for (v1::Group& group : *options.mutable_groups()) {
    if (group.optimizer().has_ftrl())
      group.mutable_optimizer()->mutable_ftrl()->set_from_zero(true);
  }
}

// One attempt to copy a journal. After an entry that is damaged or missing the log starts again, so
// that it opens for exactly those snapshots that do not need the entry.
class JournalCopy {
 public:
  JournalCopy(OldVolume& old, ModelFolder& folder, bool lead)
      : old_(old), folder_(folder), lead_(lead) {}

  const absl::Status& damage() const { return damage_; }

  absl::Status Write(uint64_t after) {
    if (lead_) RETURN_IF_ERROR(StartAfter(after));
    absl::Status added;
    const absl::Status scanned =
        old_.ScanJournal(folder_.id(), lead_ ? after : 0,
                         [&](OldVolume::Entry row) { return added = Add(std::move(row)); });
    if (added.ok() && absl::IsDataLoss(scanned)) return Lose(kPastAnySnapshot, scanned);
    RETURN_IF_ERROR(scanned);
    return log_ == nullptr ? StartAfter(after) : absl::OkStatus();
  }

  absl::Status Compare() {
    log_->DropSpareFiles();
    log_.reset();
    ASSIGN_OR_RETURN(log_, folder_.OpenLog(0, start_));
    uint64_t sum = 0;
    RETURN_IF_ERROR(log_->Read(start_, [&](const Log::Frame& frame, Log::LoadChunks load) {
      const auto chunks = load(device_);
      if (chunks.ok()) sum = Extend(sum, frame.entry, *chunks);
      return chunks.status();
    }));
    return sum == sum_ ? absl::OkStatus() : Unavailable("a log reads back differently");
  }

 private:
  absl::Status StartAfter(uint64_t position) {
    start_ = position;
    sum_ = 0;
    ASSIGN_OR_RETURN(log_, folder_.CreateLog(0, position));
    return absl::OkStatus();
  }

  absl::Status Lose(uint64_t through, const absl::Status& cause) {
    damage_.Update(Annotate(cause, "the journal of model ", folder_.id()));
    return StartAfter(through);
  }

  absl::Status Add(OldVolume::Entry row) {
    if (log_ == nullptr) RETURN_IF_ERROR(StartAfter(row.position - 1));
    if (const uint64_t next = log_->last_position() + 1; row.position != next) {
      RETURN_IF_ERROR(Lose(row.position - 1, StateLost("entry ", next, " is missing")));
    }
    const std::optional<OldVolume::Entry> folded = std::exchange(folded_, std::nullopt);
    stored::LogEntry entry;
    absl::StatusOr<std::vector<BufferRef>> chunks = std::vector<BufferRef>();
    if (DroppedField(row.entry, kFoldedField) != nullptr) {
      folded_ = row;
    } else {
      entry = std::move(row.entry);
      const bool takes_folded = folded && entry.has_stepped() && entry.ticket() != 0;
      chunks = old_.LoadChunks(takes_folded ? *folded : row, device_);
    }
    if (absl::IsDataLoss(chunks.status())) return Lose(row.position, chunks.status());
    RETURN_IF_ERROR(chunks.status());

    entry.set_prepared(!lead_ && entry.ticket() != 0);
    if (entry.stepped().has_hyperparameters()) {
      KeepFirstFtrlRule(*entry.mutable_stepped()->mutable_hyperparameters());
    }
    sum_ = Extend(sum_, entry, *chunks);
    // Entries had no terms. The lowest leaves room for whichever comes next.
    return log_->Append(0, entry, *chunks).status();
  }

  OldVolume& old_;
  ModelFolder& folder_;
  const bool lead_;
  CpuDevice device_;
  std::unique_ptr<Log> log_;
  uint64_t start_ = 0;
  uint64_t sum_ = 0;
  std::optional<OldVolume::Entry> folded_;
  absl::Status damage_;
};

}  // namespace

absl::Status CopyJournal(OldVolume& old, ModelFolder& folder, bool lead, uint64_t after) {
  JournalCopy copy(old, folder, lead);
  absl::Status status = copy.Write(after);
  if (status.ok()) status = copy.Compare();
  if (status.ok()) return copy.damage();
  return absl::IsDataLoss(status) ? Unavailable(status.message()) : status;
}

}  // namespace stepwell::storage
