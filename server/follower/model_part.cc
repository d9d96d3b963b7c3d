// How a part follows its lead, and serves clients. model_part_orders.cc has what each order does.

#include "server/follower/model_part.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace stepwell::server {
namespace {

absl::Status LeadIsOlder() {
  return StateLost("it has steps that the lead lacks, so the data directory of shard 0 is older ",
                   "than the cluster; put back the right one");
}

}  // namespace

ModelPart::ModelPart(Context& context, const peer::Anchor& anchor)
    : context_(context), id_(anchor.model()), name_(anchor.name()), store_(context, id_) {}

PartOverview ModelPart::Survey() const {
  const absl::MutexLock lock(&overview_mu_);
  PartOverview overview = overview_;
  overview.model = name_;
  return overview;
}

absl::StatusOr<peer::Report> ModelPart::Obey(const peer::Order& order) {
  peer::Report report;
  if (order.look_up().record() != 0) {
    RETURN_IF_ERROR(LookUp(order.look_up(), nullptr, report));
  } else if (order.has_save()) {
    RETURN_IF_ERROR(Save(order.save()));
  } else if (order.has_open()) {
    RETURN_IF_ERROR(Open(order));
  } else if (order.has_prune()) {
    RETURN_IF_ERROR(Prune(order));
  } else {
    return ObeyInTurn(order);
  }
  return report;
}

absl::StatusOr<peer::Report> ModelPart::ObeyInTurn(const peer::Order& order) {
  const absl::MutexLock lock(&mu_);
  if (removed_) return Unavailable("the model was deleted");
  // A proposal that the lead gave up on could otherwise displace the one that it goes on to commit.
  if (order.ticket() <= last_order_) return Unavailable("an order came after a later one");
  last_order_ = order.ticket();
  if (order.has_unload()) {
    Unload(order.anchor());
    return peer::Report();
  }
  RETURN_IF_ERROR(Reach(order.anchor()));
  RETURN_IF_ERROR(Receive(order.parcel()));
  if (delivery_ && delivery_->first_ticket != order.upload().first_ticket()) {
    delivery_.reset();
    state_->DropProposal();
  }

  peer::Report report;
  if (order.has_step()) {
    RETURN_IF_ERROR(Step(order, report));
  } else if (order.has_upload()) {
    RETURN_IF_ERROR(Upload(order, report));
  } else if (order.has_write_rows()) {
    RETURN_IF_ERROR(WriteRows(order));
  } else if (order.has_look_up()) {
    RETURN_IF_ERROR(LookUp(order.look_up(), &state_->shard().tables(), report));
  } else if (order.has_pin()) {
    readings_.Park(order.ticket(), state_->shard().Pin(order.pin().claim()));
  } else if (order.has_capture()) {
    Capture(order.ticket());
  } else if (order.has_restore()) {
    RETURN_IF_ERROR(Restore(order));
  } else if (!order.has_settle()) {
    return Unavailable("it does not know this order; run the same release on every server");
  }
  const Shard& shard = state_->shard();
  context_.SetSnapshotBytes(id_, shard.record_bytes());
  for (v1::TableStatus& table : shard.tables().Status()) *report.add_tables() = std::move(table);
  report.set_memory_bytes(shard.memory().total());
  report.set_diverged(state_->diverged());
  return report;
}

absl::Status ModelPart::Reach(const peer::Anchor& anchor) {
  const uint64_t ticket = anchor.decision().ticket();
  if (state_ && state_->Holds(ticket)) {
    const bool step = anchor.snapshot() != 0;
    if (step) context_.Pass(Point::kCommitted);
    const bool amends = state_->HoldsAmendments();
    RETURN_IF_ERROR(state_->Learn(anchor.decision()));
    if (amends) state_->shard().ReleaseSurplus();
    if (step) context_.Pass(Point::kApplied);
  }
  // Its journal may not say so yet, so this is the only time that it can be noticed.
  if (state_ && state_->ticket() > ticket && context_.journaling()) return LeadIsOlder();
  if (!state_ || state_->ticket() != ticket) {
    std::string wanted = anchor.SerializeAsString();
    if (wanted == unreachable_) return why_unreachable_;
    const absl::Status status = Reload(anchor);
    if (status.code() == StateLost.code || status.code() == RolledBack.code) {
      unreachable_ = std::move(wanted);
      why_unreachable_ = status;
    }
    RETURN_IF_ERROR(status);
  }
  if (generation_.exchange(anchor.generation()) != anchor.generation()) inbox_.Clear();
  ticket_ = ticket;
  snapshot_ = anchor.snapshot();
  const absl::MutexLock lock(&overview_mu_);
  overview_.memory = state_->shard().memory();
  return absl::OkStatus();
}

// After a restart here, a restore, or a rollback.
absl::Status ModelPart::Reload(const peer::Anchor& anchor) {
  MemoryBudget::Reservation memory = state_ ? state_->shard().TakeReservation()
                                            : MemoryBudget::Reservation(context_.workspace.budget);
  generation_ = 0;
  ticket_ = 0;
  inbox_.Clear();
  delivery_.reset();
  state_.reset();
  ASSIGN_OR_RETURN(state_, PartState::Recover(context_, anchor, std::move(memory)));
  RETURN_IF_ERROR(state_->Learn(anchor.decision()));

  const uint64_t ticket = anchor.decision().ticket();
  if (state_->ticket() == ticket) {
    if (anchor.snapshot() != 0) spdlog::info("loaded this shard of model {}", Quoted(name_));
    return absl::OkStatus();
  }
  if (state_->ticket() > ticket) return LeadIsOlder();
  if (anchor.snapshot() == 0) return Unavailable("it restarted while the model was being created");
  if (!context_.journaling()) return RolledBack("it restarted, and lost the latest steps");
  return StateLost("it lacks steps that it voted for, so its data directory is older than the ",
                   "cluster; put back the right one");
}

std::unique_ptr<StagedValues> ModelPart::BeginPush(const v1::Session& session) {
  absl::ReleasableMutexLock lock(&mu_);
  if (!state_ || generation_ != session.generation()) return nullptr;
  TensorListRef tensors = state_->shard().tensors();
  lock.Release();
  return std::make_unique<StagedValues>(std::move(tensors), StagedValues::Purpose::kPush,
                                        context_.workspace);
}

void ModelPart::Stage(const v1::Session& session, uint64_t sequence,
                      std::unique_ptr<StagedValues> values) {
  const absl::MutexLock lock(&mu_);
  if (generation_ != session.generation()) return;
  inbox_.Put(session, sequence, std::move(values));
  context_.Pass(Point::kStaged);
}

absl::StatusOr<PinnedTensors> ModelPart::Fetch(const peer::Claim& claim) {
  if (claim.pin() != 0) return readings_.Collect(claim.pin());
  const absl::MutexLock lock(&mu_);
  if (state_ && state_->ticket() == claim.state()) return state_->shard().Pin(claim);
  return Unavailable("this shard is not at the step that the lead sent");
}

bool ModelPart::GiveUpCaches() {
  const absl::MutexLock lock(&mu_);
  return state_ && state_->GiveUpCaches();
}

void ModelPart::ExpirePins() {
  const absl::Time cutoff = absl::Now() - context_.options.pin_lease;
  readings_.ExpireBefore(cutoff);
  images_.ExpireBefore(cutoff);
}

absl::Status ModelPart::JournalDecision() {
  const absl::MutexLock lock(&mu_);
  return state_ ? state_->JournalDecision() : absl::OkStatus();
}

absl::Status ModelPart::Remove() {
  readings_.ExpireBefore(absl::InfiniteFuture());
  images_.ExpireBefore(absl::InfiniteFuture());
  const absl::MutexLock lock(&mu_);
  removed_ = true;
  generation_ = 0;
  inbox_.Clear();
  delivery_.reset();
  state_.reset();
  context_.SetSnapshotBytes(id_, 0);
  return store_.RemoveAll();
}

}  // namespace stepwell::server
