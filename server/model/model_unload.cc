// The calls of Model that take it out of memory and bring it back.

#include <spdlog/spdlog.h>

#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/model/model.h"

namespace stepwell::server {

absl::Status Model::Wake() {
  used_at_ = absl::GetCurrentTimeNanos();
  if (driver_ || !gone_.ok()) return gone_;
  // With a commit in doubt the journal may have what followers and workers must not hear of yet.
  RETURN_IF_ERROR(context_.volume.health());
  ASSIGN_OR_RETURN(
      auto state,
      ModelState::Recover(cluster_, id_, MemoryBudget::Reservation(context_.workspace.budget)));
  driver_ = std::make_unique<Driver>(context_, std::move(state));
  to_unload_.reset();
  ResetSaved();
  spdlog::info("brought model {} back into memory", Quoted(name_));
  return absl::OkStatus();
}

absl::Status Model::WakeForRetry() {
  absl::Status status = Wake();
  if (!absl::IsResourceExhausted(status)) return status;
  return Restate(status, Unavailable.code, status.message());
}

std::optional<absl::Time> Model::IdleSince() const {
  const absl::Time used_at = absl::FromUnixNanos(used_at_);
  const absl::MutexLock lock(&status_mu_);
  const bool idle = status_.finished() || absl::Now() >= used_at + context_.options.idle_after;
  return idle && !status_.unloaded() ? std::optional(used_at) : std::nullopt;
}

bool Model::UnloadIfIdle() {
  if (!context_.journaling() && !Snapshot().ok()) return false;
  const absl::MutexLock records_lock(&records_mu_);
  const absl::MutexLock lock(&mu_);
  if (!driver_ || !IdleSince() || !driver_->state().coordinator().round().empty() ||
      !context_.volume.health().ok()) {
    return false;
  }
  if (const absl::MutexLock status_lock(&status_mu_);
      !context_.journaling() && driver_->state().changes() != saved_.changes) {
    return false;
  }
  Unload();
  UnloadFollowers();
  return true;
}

bool Model::UnloadUnused() {
  const absl::MutexLock lock(&mu_);
  if (!driver_) return false;
  Unload();
  return true;
}

bool Model::GiveUpCaches() {
  const absl::MutexLock lock(&mu_);
  if (!driver_ || !driver_->state().shard().tables().GiveWay()) return false;
  Publish();
  return true;
}

void Model::UnloadFollowers() {
  if (!to_unload_) return;
  peer::Order order;
  *order.mutable_anchor() = *to_unload_;
  order.mutable_unload();
  if (cluster_.SendToAll(order).ok()) to_unload_.reset();
}

void Model::Unload() {
  if (driver_) to_unload_ = driver_->state().remote().anchor();
  driver_.reset();
  spdlog::info("model {} has left memory, to make room", Quoted(name_));
  const absl::MutexLock lock(&status_mu_);
  status_.set_unloaded(true);
  status_.clear_memory_bytes();
  for (v1::TableStatus& table : *status_.mutable_tables()) table.clear_memory_bytes();
  progress_.memory = {};
}

void Model::PublishUnloaded(const stored::ModelHeader& restored) {
  const Roster roster(restored.rounds());
  context_.observer.OnLoaded(name_, restored.generation(), roster.last_outcome());
  const absl::MutexLock lock(&status_mu_);
  status_.set_generation(restored.generation());
  status_.set_step(roster.step());
  status_.set_diverged(restored.diverged());
  status_.clear_waiting_for();
  status_.clear_last_outcome();
  if (roster.last_outcome() != nullptr) *status_.mutable_last_outcome() = *roster.last_outcome();
  progress_.step = roster.step();
  saved_ = progress_;
}

}  // namespace stepwell::server
