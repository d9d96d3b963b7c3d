#include "tests/simulation/machine.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::simulation {

Machine::Machine(Fate& fate, size_t index, Settings settings, FickleArbiter& arbiter)
    : fate_(fate),
      index_(index),
      settings_(std::move(settings)),
      line_(arbiter),
      disk_(std::in_place, fate, index) {
  server::ModelOptions& models = settings_.models;
  models.clock = [this, clock = models.clock] { return clock() + clock_error; };
  models.at_point = [this](server::Point point) {
    if (shard() == 0 && fate_.removed == Removed::kDecisionsAreDurable) {
      disk_->SetLogSyncs(point != server::Point::kVoted);
    }
    if (fate_.Strikes(shard() == 0 ? "lead killed in mid-change"
                                   : "follower killed in mid-change")) {
      throw Crash{index_};
    }
  };
}

std::optional<stored::CopyLabel> Machine::label() {
  if (!copy_ || !disk_->volume().health().ok()) return std::nullopt;
  const absl::StatusOr<stored::CopyLabel> label = disk_->volume().ReadCopyLabel();
  return label.ok() ? std::optional(*label) : std::nullopt;
}

absl::Status Machine::Run(const std::function<absl::Status()>& work) {
  if (std::exchange(busy_, true)) return Unavailable("it is busy");
  const absl::Cleanup done = [this] { busy_ = false; };
  try {
    return work();
  } catch (const Crash& crash) {
    if (crash.machine != index_) throw;
  }
  Kill();
  return Unavailable("it died");
}

void Machine::StopServing() {
  lead_.reset();
  follower_.reset();
  copy_.reset();
  line_.is_standbys = true;
}

void Machine::Kill() {
  StopServing();
  disk_->Close();
  frozen = false;
}

void Machine::Restart() {
  Kill();
  spdlog::debug("machine {} starts", index_);
  const absl::Status status = Run([this] { return Start(); });
  if (status.ok()) return;
  StopServing();
  if (fate_.calm()) throw Violation("Progress: a server cannot start: " + status.ToString());
  if (absl::IsUnavailable(status) || absl::IsResourceExhausted(status)) return;
  throw Violation("Durable: " + status.ToString());
}

void Machine::Wipe() {
  if (fate_.removed == Removed::kWipedDisksAreNewCopies) kept_label_ = label();
  Kill();
  disk_.emplace(fate_, index_);
}

absl::Status Machine::Start() {
  RETURN_IF_ERROR(disk_->Open());
  storage::Volume& volume = disk_->volume();
  if (!settings_.copy) {
    return Serve(std::make_shared<server::Context>(volume, settings_.models, observer_));
  }
  if (kept_label_)
    RETURN_IF_ERROR(volume.WriteCopyLabel(*std::exchange(kept_label_, std::nullopt)));
  ASSIGN_OR_RETURN(copy_, server::Copy::Start(volume, settings_.models, observer_, *settings_.copy,
                                              line_, settings_.dial));
  copy_->Advertise(std::to_string(index_));
  return absl::OkStatus();
}

absl::Status Machine::Serve(std::shared_ptr<server::Context> context) {
  if (shard() == 0) {
    ASSIGN_OR_RETURN(lead_, server::Catalog::Start(std::move(context), settings_.link));
  } else {
    ASSIGN_OR_RETURN(follower_, server::Follower::Start(std::move(context)));
  }
  return absl::OkStatus();
}

void Machine::CheckHashes() {
  const v1::ReplicationStatus status = copy_->Status();
  if (status.copies(0).mismatches() > 0) throw Violation("Same: a standby's state differs");
  if (status.copies(0).comparisons() > 0) fate_.Note("hashes compared");
  line_.is_standbys = status.copies(0).role() != v1::ReplicationStatus::ROLE_PRIMARY;
}

void Machine::Tick(bool hand_over) {
  using Stage = server::Copy::Stage;
  if (!copy_ || frozen) return;
  const absl::Status status = Run([&] {
    if (const absl::Status ticked = copy_->Tick(); !ticked.ok()) {
      throw Violation("Progress: a copy has given up: " + ticked.ToString());
    }
    CheckHashes();
    if (copy_->stage() == Stage::kEnded || (hand_over && copy_->has_standby_in_sync())) {
      copy_->HandOver();
      StopServing();
      return Start();
    }
    if (copy_->stage() != Stage::kServing || serves()) return absl::OkStatus();
    fate_.Note("became the primary");
    return Serve(copy_->context());
  });
  if (!status.ok() && !busy_) Kill();
}

}  // namespace stepwell::simulation
