#include "storage/rocksdb/rocks_journal.h"

#include <optional>
#include <string>

#include "base/errors.h"
#include "base/status_macros.h"
#include "storage/rocksdb/coding.h"
#include "storage/rocksdb/journal_row.h"
#include "storage/rocksdb/segment.h"

namespace stepwell::storage {
namespace {

// Up to here a second sync would cost more than RocksDB's copying and rewriting of the chunks.
constexpr uint64_t kMostInlineBytes = uint64_t{128} << 10;

std::string KeyOf(uint64_t model, uint64_t position) {
  return Encode(kJournalPrefix, model, position);
}

}  // namespace

absl::Status RocksJournal::Recover() {
  const auto index = [&](std::string_view key, std::string_view value) -> absl::Status {
    Decoder fields(key.substr(kJournalPrefix.size()));
    const uint64_t model = fields.Number();
    const uint64_t position = fields.Number();
    ASSIGN_OR_RETURN(const JournalRow row, JournalRow::Decode(value));
    // No claim is under way, so the segment stays sealed: a crash may have left bytes at its end.
    index_.Add(model, position, {.segment = row.extent.segment});
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(database_.Scan(kJournalPrefix, kJournalPrefix, index));
  return segments_.Sweep(index_.Segments());
}

absl::Status RocksJournal::Append(uint64_t model, uint64_t position,
                                  const stored::JournalEntry& entry,
                                  std::span<const BufferRef> chunks) {
  RETURN_IF_ERROR(database_.health());
  uint64_t bytes = 0;
  for (const BufferRef& chunk : chunks) bytes += chunk->size();

  Extent extent;
  if (bytes > kMostInlineBytes) {
    const JournalIndex::Tail tail = index_.Claim(model);
    absl::StatusOr<Extent> written = AppendToSegment(segments_, tail.segment, tail.size, chunks);
    if (!written.ok()) {
      index_.Abandon(model);
      if (absl::IsResourceExhausted(written.status())) return written.status();
      return database_.Fail(written.status());
    }
    extent = *written;
  }
  // If this fails the claim stands, since the row may turn out to exist and need its segment.
  RETURN_IF_ERROR(database_.Put(KeyOf(model, position),
                                JournalRow::Encode(entry.SerializeAsString(), chunks, extent)));
  index_.Add(model, position, {.segment = extent.segment, .size = extent.offset + bytes});
  return absl::OkStatus();
}

absl::Status RocksJournal::Replay(uint64_t model, uint64_t after, Device& device, Visitor visit) {
  uint64_t position = after + 1;
  const auto locate = [&](const absl::Status& status) {
    return Annotate(status, "journal of model ", model, ", entry ", position);
  };
  absl::Status visited;
  const auto replay = [&](std::string_view key, std::string_view value) -> absl::Status {
    if (key != KeyOf(model, position)) return StateLost("missing");
    ASSIGN_OR_RETURN(const JournalRow row, JournalRow::Decode(value));
    stored::JournalEntry entry;
    if (!entry.ParseFromArray(row.entry.data(), static_cast<int>(row.entry.size()))) {
      return StateLost("malformed");
    }
    visited = visit(position, entry, [&]() -> absl::StatusOr<std::vector<BufferRef>> {
      auto chunks = LoadChunks(row, segments_, device);
      RETURN_IF_ERROR(locate(chunks.status()));
      return chunks;
    });
    ++position;
    return visited;
  };
  const absl::Status scanned =
      database_.Scan(Encode(kJournalPrefix, model), Successor(KeyOf(model, after)), replay);
  return visited.ok() ? locate(scanned) : visited;
}

absl::Status RocksJournal::Truncate(uint64_t model, uint64_t through) {
  RETURN_IF_ERROR(database_.health());
  const absl::MutexLock lock(&truncation_mu_);
  const std::optional<JournalIndex::Range> held = index_.Held(model, through);
  if (held) {
    RETURN_IF_ERROR(database_.DeleteRange(KeyOf(model, held->first), KeyOf(model, held->last)));
  }
  // Only what was deleted: an entry that has arrived since still has its row.
  for (const uint64_t segment : index_.Drop(model, held ? held->last : 0)) {
    segments_.Discard(segment);
  }
  return absl::OkStatus();
}

}  // namespace stepwell::storage
