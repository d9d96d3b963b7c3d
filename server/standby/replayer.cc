#include "server/standby/replayer.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/standby/state_hash.h"
#include "server/tables/shortages.h"

namespace stepwell::server {
namespace {

// Hashing a table reads all of it. If a replica has more rows than kRowsAlwaysCompared, they are
// hashed only after the log has grown by kLoggedBytesForARow for each row.
constexpr uint64_t kRowsAlwaysCompared = 100'000;
constexpr uint64_t kLoggedBytesForARow = 256;

}  // namespace

Replayer::Replayer(Context& context, std::shared_ptr<storage::ModelFolder> folder,
                   Comparisons& comparisons, std::function<bool()> make_room)
    : context_(context),
      folder_(std::move(folder)),
      comparisons_(comparisons),
      make_room_(std::move(make_room)),
      alarm_(context.scheduler, Scheduler::Lane::kRecovery, [this] { Work(); }) {}

void Replayer::OnFrames() {
  wanted_ = true;
  {
    const absl::MutexLock lock(&mu_);
    framed_at_ = context_.options.clock();
  }
  Wake();
}

void Replayer::OnFolder(bool loaded) {
  if (loaded) wanted_ = true;
  folder_changed_ = true;
  Wake();
}

void Replayer::Wake() {
  {
    const absl::MutexLock lock(&mu_);
    due_since_ = std::min(due_since_, context_.options.clock());
  }
  if (context_.options.manual) Work();
  alarm_.RingWithin(absl::ZeroDuration());
}

absl::Duration Replayer::lag() const {
  const absl::MutexLock lock(&mu_);
  return std::max(absl::ZeroDuration(),
                  context_.options.clock() - std::min(due_since_, working_since_));
}

void Replayer::Work() {
  const Turnstile::Turn turn(turnstile_);
  {
    const absl::MutexLock lock(&mu_);
    working_since_ = std::exchange(due_since_, absl::InfiniteFuture());
  }
  const bool was_warm = warm_.has_value();
  Advance(wanted_);
  // If the replica fell behind the log or differed from the primary's, load the snapshot again.
  if (was_warm && !warm_) {
    folder_changed_ = true;
    Advance(wanted_);
  }
  const absl::MutexLock lock(&mu_);
  working_since_ = absl::InfiniteFuture();
}

void Replayer::Advance(bool may_load) {
  const auto advance = [&] {
    if (folder_changed_.exchange(false)) {
      ASSIGN_OR_RETURN(base_, FindBase());
    }
    if (warm_ && (!base_ || warm_->replica->header().timeline() != base_->timeline)) Drop();
    if (!base_ || (!warm_ && !may_load)) return absl::OkStatus();
    if (!warm_) RETURN_IF_ERROR(Load());
    RETURN_IF_ERROR(Compare());
    RETURN_IF_ERROR(Follow());
    return Compare();
  };
  absl::Status status = advance();
  while (IsShortOfMemory(status) && make_room_()) {
    Drop();
    status = advance();
  }
  if (status.ok()) return;
  // If the folder has changed, the failure probably only means that a file was replaced.
  if (!absl::IsCancelled(status) && !folder_changed_) {
    spdlog::warn("this standby keeps model #{} only on disk until its next snapshot: {}",
                 folder_->id(), std::string(status.message()));
  }
  Drop();
  base_.reset();
}

absl::StatusOr<std::optional<Replayer::Base>> Replayer::FindBase() {
  std::vector<uint64_t> records;
  uint64_t timeline = 0;
  if (context_.options.shard == 0) {
    const absl::StatusOr<stored::CatalogEntry> entry = folder_->ReadEntry();
    if (absl::IsNotFound(entry.status())) return std::nullopt;
    RETURN_IF_ERROR(entry.status());
    records = {entry->snapshot().lead()};
    timeline = entry->timeline();
  } else {
    // Only the lead knows which record is committed, so take the newest. If that is wrong, Compare
    // finds that the replica's ticket differs.
    ASSIGN_OR_RETURN(const std::vector<uint64_t> timelines, folder_->ListLogs());
    if (timelines.empty()) return std::nullopt;
    ASSIGN_OR_RETURN(records, folder_->ListStates());
    timeline = timelines.back();
  }
  for (const uint64_t record : std::views::reverse(records)) {
    ASSIGN_OR_RETURN(const stored::Manifest manifest, DescribeRecord(context_, *folder_, record));
    const stored::ModelHeader& header = manifest.model();
    if (header.timeline() == timeline) {
      return Base{record, timeline, header.log_position(), header.ticket(), header.rounds().step()};
    }
    if (context_.options.shard == 0) return Base{record, timeline};
  }
  return std::nullopt;
}

absl::Status Replayer::Load() {
  ASSIGN_OR_RETURN(auto replica,
                   Replica::Load(context_, folder_, base_->record,
                                 MemoryBudget::Reservation(context_.workspace.budget)));
  Coordinator coordinator(replica->TakeRounds());
  warm_.emplace(WarmReplica{std::move(replica), std::move(coordinator)});
  rows_compared_at_ = 0;
  return absl::OkStatus();
}

absl::Status Replayer::Follow() {
  ASSIGN_OR_RETURN(const std::shared_ptr<storage::Log> log, folder_->ReadLog(base_->timeline));
  const auto on_applied = [&](const stored::LogEntry& applied) {
    if (context_.options.shard == 0) warm_->coordinator.Apply(applied);
  };
  return warm_->replica->Follow(*log, base_->timeline, on_applied,
                                std::bind_front(&Replayer::NoteCapture, this));
}

absl::Status Replayer::NoteCapture(const stored::Captured& captured) {
  if (captured.unlogged()) return absl::CancelledError("only the next record has its rows");
  RETURN_IF_ERROR(Compare());
  Replica& replica = *warm_->replica;
  const std::shared_ptr<const Replica::Summary> now = replica.Survey();
  uint64_t rows = 0;
  for (const v1::TableStatus& table : now->tables) rows += table.rows();
  Hash hash{.position = replica.next_position() - 1, .ticket = replica.header().ticket()};
  hash.with_rows = rows <= kRowsAlwaysCompared ||
                   rows * kLoggedBytesForARow <= now->logged_bytes - rows_compared_at_;
  if (hash.with_rows) rows_compared_at_ = now->logged_bytes;

  peer::Claim claim;
  claim.set_state(hash.ticket);
  claim.set_optimizer_state(true);
  claim.set_rows(hash.with_rows);
  ASSIGN_OR_RETURN(const PinnedTensors state, replica.Pin(claim));
  ASSIGN_OR_RETURN(hash.value, HashState(state));
  hash_ = hash;
  return absl::OkStatus();
}

absl::Status Replayer::Compare() {
  if (!hash_ || hash_->position != base_->position) return absl::OkStatus();
  const Hash own = *std::exchange(hash_, std::nullopt);
  if (own.ticket != base_->ticket) return absl::CancelledError("it began from the wrong record");
  peer::Request::Open wanted;
  wanted.set_record(base_->record);
  wanted.set_optimizer_state(true);
  wanted.set_rows(own.with_rows);
  ASSIGN_OR_RETURN(const PinnedTensors recorded, PinRecord(context_, folder_, wanted));
  ASSIGN_OR_RETURN(const uint64_t theirs, HashState(recorded));
  ++comparisons_.made;
  if (theirs == own.value) return absl::OkStatus();
  ++comparisons_.mismatched;
  const stored::ModelHeader& header = warm_->replica->header();
  spdlog::error(
      "model {} differs from the primary's at step {}, so one of the two machines is at fault",
      header.name().empty() ? absl::StrCat("#", folder_->id()) : Quoted(header.name()),
      base_->step);
  return absl::CancelledError("it differs");
}

void Replayer::Drop() {
  warm_.reset();
  hash_.reset();
}

void Replayer::Reset() {
  const Turnstile::Turn turn(turnstile_);
  Drop();
  base_.reset();
  folder_changed_ = false;
}

bool Replayer::LeaveIfIdle() {
  const Turnstile::Turn turn(turnstile_, std::try_to_lock);
  if (!turn || !warm_) return false;
  if (const absl::MutexLock lock(&mu_);
      context_.options.clock() < framed_at_ + context_.options.idle_after) {
    return false;
  }
  wanted_ = false;
  Drop();
  return true;
}

std::optional<WarmReplica> Replayer::Finish() {
  const Turnstile::Turn turn(turnstile_);
  if (!warm_) return std::nullopt;
  folder_changed_ = true;  // An interrupted shipment may have changed the folder.
  Advance(/*may_load=*/false);
  return std::exchange(warm_, std::nullopt);
}

}  // namespace stepwell::server
