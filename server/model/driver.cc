#include "server/model/driver.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "server/model/hyperparameters.h"
#include "server/optim/clipping.h"
#include "server/rounds/mode.h"
#include "server/shard/fold.h"
#include "server/shard/limits.h"
#include "server/shard/placement.h"

namespace stepwell::server {
namespace {

using PushState = Coordinator::PushState;

constexpr const char* kOlderVolume =
    ", so its data directory is older than the job; put back the right one, or open the model "
    "again";

}  // namespace

Driver::Driver(Context& context, std::unique_ptr<ModelState> state)
    : context_(context), state_(std::move(state)) {}

absl::StatusOr<v1::OpenResponse::Opened> Driver::Open(const v1::OpenRequest& request,
                                                      const TensorList& declared) {
  const stored::ModelHeader& header = state_->header();
  const bool adopting = !header.hyperparameters().has_optimizer();
  if (!adopting && !request.run_id().empty() && request.run_id() != header.run_id()) {
    return AlreadyExists("the model belongs to run ", Quoted(header.run_id()), ", not ",
                         Quoted(request.run_id()), "; use another name, or delete it first");
  }
  if (adopting) RETURN_IF_ERROR(Adopt(request, declared));
  for (const v1::Tensor& tensor : declared.values()) {
    const std::optional<uint32_t> index = state_->tensors().Find(tensor.name());
    if (!index) {
      return InvalidArgument("the model has no ", Describe(tensor),
                             "; open it without that and then add it, or use a new model name");
    }
    RETURN_IF_ERROR(state_->tensors().CheckMatches(*index, tensor));
  }

  const Roster& roster = state_->roster();
  stored::JournalEntry entry;
  const v1::Mode mode = IsSet(request.mode()) ? WithDefaults(request.mode()) : roster.mode();
  ASSIGN_OR_RETURN(*entry.mutable_opened(),
                   state_->coordinator().PlanOpen(request.worker(), mode, kMaxWorkers));
  if (request.has_hyperparameters()) {
    if (adopting) {
      entry.mutable_opened()->set_run_id(request.run_id());
    } else {
      RETURN_IF_ERROR(CheckHyperparameters(request.hyperparameters(), header.hyperparameters(),
                                           state_->tensors()));
    }
    *entry.mutable_opened()->mutable_hyperparameters() = request.hyperparameters();
    entry.DiscardUnknownFields();
  }
  RETURN_IF_ERROR(state_->Commit(entry));
  staged_.erase(request.worker());
  if (staged_.empty()) idle_since_ = absl::Now();

  v1::OpenResponse::Opened opened;
  v1::Session& session = *opened.mutable_session();
  session.set_model(header.name());
  session.set_worker(request.worker());
  session.set_volume(context_.volume.label().id());
  session.set_generation(header.generation());
  session.set_id(entry.opened().session());
  opened.set_step(roster.step());
  const stored::Seat& seat = roster.seats().at(request.worker()).stored;
  if (seat.has_cursor()) opened.set_cursor(seat.cursor());
  *opened.mutable_hyperparameters() = header.hyperparameters();
  *opened.mutable_mode() = roster.mode();
  return opened;
}

// An imported model has no optimizer, and knows only the names and shapes of its tensors. The first
// worker to open it says the rest.
absl::Status Driver::Adopt(const v1::OpenRequest& request, const TensorList& declared) {
  if (!request.hyperparameters().has_optimizer()) {
    return InvalidArgument("the model was imported without an optimizer; open it with one");
  }
  stored::JournalEntry entry;
  *entry.mutable_uploaded()->mutable_amended() = {declared.values().begin(),
                                                  declared.values().end()};
  // With the state, which a tensor that becomes a buffer must not have.
  const TensorListRef held = state_->shard().PinWithState(Pins::Holder::kClient).list;
  ASSIGN_OR_RETURN(const TensorListRef amended, held->Amended(entry.uploaded().amended()));
  for (const v1::Tensor& tensor : declared.values()) {
    const std::optional<uint32_t> index = amended->Find(tensor.name());
    if (!index) return InvalidArgument("the model has no ", Describe(tensor));
    RETURN_IF_ERROR(amended->CheckMatches(*index, tensor));
  }
  ASSIGN_OR_RETURN(const auto adaptor,
                   OptimizerAdaptor::Create(request.hyperparameters(), *amended));
  RETURN_IF_ERROR(Annotate(adaptor.CheckState(*amended), "the model was imported with state"));
  if (declared.values().empty()) return absl::OkStatus();

  ASSIGN_OR_RETURN(const uint64_t ticket, state_->remote().ProposeAmendments(entry.uploaded()));
  entry.set_ticket(ticket);
  return state_->Commit(entry);
}

absl::Status Driver::CheckSession(const v1::Session& session) const {
  const stored::ModelHeader& header = state_->header();
  if (session.generation() < header.id()) {
    return NotFound("the model was deleted, and another now has its name; open that one afresh");
  }
  if (session.generation() < header.generation()) {
    return RolledBack("the model was restored or rolled back, and is now at step ",
                      state_->roster().step(), "; open it again and resume from its cursor");
  }
  if (session.generation() > header.generation()) {
    return StateLost("the server has an earlier generation of the model", kOlderVolume);
  }
  return state_->roster().Find(session.worker(), session.id()).status();
}

absl::Status Driver::CheckHeld(const v1::Version& held) const {
  const uint64_t generation = state_->header().generation();
  const uint64_t step = state_->roster().step();
  const bool ahead = held.step() > step || held.tensors() > state_->tensors().size();
  if (held.generation() > generation || (held.generation() == generation && ahead)) {
    return StateLost("the server is at step ", step, ", behind the step ", held.step(),
                     " that it gave this client", kOlderVolume);
  }
  return absl::OkStatus();
}

bool Driver::AdvanceTo(absl::Time now, const absl::flat_hash_set<uint64_t>& heard) {
  state_->coordinator().AdvanceTo(now, heard);
  return StepIfReady();
}

absl::StatusOr<Driver::Admission> Driver::Push(const v1::Session& session, v1::Push push,
                                               std::unique_ptr<StagedValues> values,
                                               const absl::Status& room) {
  RETURN_IF_ERROR(CheckSession(session));
  RETURN_IF_ERROR(CheckHeld(push.held()));
  Coordinator& coordinator = state_->coordinator();
  ASSIGN_OR_RETURN(const PushState known, coordinator.Lookup(session, push.sequence()));
  if (known != PushState::kUnknown) return Admission{.retry = true};

  // This may be the retry of a commit that is in doubt, which must not be told that it was refused.
  if (context_.journaling()) RETURN_IF_ERROR(context_.volume.health());
  if (std::optional<v1::Outcome> late = coordinator.TurnAway(session, push)) {
    context_.observer.OnPushTurnedAway(state_->header().name());
    return Admission{.turned_away = std::move(late)};
  }
  RETURN_IF_ERROR(room);
  RETURN_IF_ERROR(
      SettleHyperparameters(push, state_->header().hyperparameters(), state_->tensors()));
  if (context_.journaling()) {
    RETURN_IF_ERROR(context_.CheckDiskRoom(state_->shard().value_bytes(), "this step"));
  }
  RETURN_IF_ERROR(coordinator.Admit(session.worker(), std::move(push)));
  staged_[session.worker()] = std::move(values);
  const absl::Time now = absl::Now();
  if (staged_.size() == 1) round_since_ = pushed_at_ = now;
  push_gap_ = now - std::exchange(pushed_at_, now);
  context_.Pass(Point::kStaged);
  StepIfReady(session.worker());
  return Admission();
}

absl::StatusOr<bool> Driver::IsCommitted(const v1::Session& session, uint64_t sequence) const {
  RETURN_IF_ERROR(CheckSession(session));
  ASSIGN_OR_RETURN(const PushState known, state_->coordinator().Lookup(session, sequence));
  if (known != PushState::kUnknown) return known == PushState::kCommitted;
  return last_abort_.ok() ? Unavailable("the push was dropped; send it again") : last_abort_;
}

absl::Status Driver::Close(const v1::Session& session) {
  RETURN_IF_ERROR(CheckSession(session));
  if (!state_->roster().seats().at(session.worker()).working()) return absl::OkStatus();
  stored::JournalEntry entry;
  entry.mutable_finished()->set_worker(session.worker());
  RETURN_IF_ERROR(state_->Commit(entry));
  staged_.erase(session.worker());
  StepIfReady();
  return absl::OkStatus();
}

bool Driver::StepIfReady(std::string_view last_worker) {
  std::optional<stored::Stepped> stepped = state_->coordinator().PlanStep();
  if (!stepped) return false;
  ResolveSchedule(*stepped);
  const absl::Status status = Step(*std::move(stepped), last_worker);
  dropping_ = !status.ok();
  if (dropping_) {
    if (status != last_abort_) {  // Workers try again several times a second.
      spdlog::warn("model {} could not take a step: {}", Quoted(state_->header().name()),
                   std::string(status.message()));
    }
    state_->coordinator().AbortRound();
    last_abort_ = status;
    context_.observer.OnRoundDropped(state_->header().name());
  }
  staged_.clear();
  return true;
}

absl::Status Driver::Step(stored::Stepped stepped, std::string_view last_worker) {
  const absl::Time start = absl::Now();
  std::vector<Contribution> contributions;
  std::vector<uint64_t> staleness;
  for (const auto& [worker, pending] : state_->coordinator().round()) {
    if (pending.push.skip()) continue;
    contributions.push_back({staged_.at(worker).get(), pending.weight(), pending.scale});
    staleness.push_back(pending.staleness);
  }

  // Every shard folds and journals its own part, all at once.
  absl::StatusOr<FoldedRound> folded;
  const auto prepare_here = [&] {
    folded = Fold(state_->tensors(), contributions, context_.workspace);
    if (!folded.ok()) return;
    if (absl::Status status = state_->JournalFolded(folded->chunks); !status.ok()) folded = status;
    context_.Pass(Point::kPrepared);
  };
  Cluster::Reports votes;
  if (state_->remote().empty()) {
    prepare_here();
  } else {
    RETURN_IF_ERROR(state_->remote().Verdict());  // Or each retry would be journaled in vain.
    ASSIGN_OR_RETURN(votes, state_->remote().Give(Proposal(stepped), prepare_here));
    RETURN_IF_ERROR(CheckSameTensors(votes));
  }
  RETURN_IF_ERROR(folded.status());
  context_.Pass(Point::kVoted);
  staged_.clear();  // The model's own reservation covers the one gradient that is left.

  std::vector<std::span<const double>> by_shard = {folded->sums_of_squares};
  for (const peer::Report& vote : votes.by_follower) {
    by_shard.emplace_back(vote.sums_of_squares().data(), vote.sums_of_squares().size());
  }
  ASSIGN_OR_RETURN(const std::vector<double> sums_of_squares,
                   SumByTensor(state_->tensors(), folded->tensors, std::move(by_shard)));

  const std::vector<float> scales =
      optim::ClipScales(stepped.hyperparameters().clip(), sums_of_squares);
  stepped.mutable_outcome()->set_grad_norm(optim::GlobalNorm(sums_of_squares));
  stepped.mutable_tensors()->Add(folded->tensors.begin(), folded->tensors.end());
  stepped.mutable_clip_scales()->Add(scales.begin(), scales.end());
  stored::JournalEntry entry;
  entry.set_ticket(votes.ticket);
  *entry.mutable_stepped() = std::move(stepped);
  StepReport report{.compute = round_since_ - idle_since_,
                    .wait = start - round_since_,
                    .prepare = absl::Now() - start,
                    .last_worker = last_worker,
                    .last_worker_delay = push_gap_,
                    .staleness = staleness,
                    .outcome = &entry.stepped().outcome()};

  RETURN_IF_ERROR(state_->Commit(entry, std::move(folded->chunks), &report));
  idle_since_ = start + report.prepare + report.commit + report.apply;
  // Options that applied to no parameter would only mislead whoever is shown them.
  v1::Hyperparameters& used = *entry.mutable_stepped()->mutable_hyperparameters();
  if (GroupsCoverAll(used, state_->tensors())) used.clear_optimizer();
  report.hyperparameters = &used;
  context_.observer.OnStep(state_->header().name(), report);
  return absl::OkStatus();
}

peer::Order Driver::Proposal(const stored::Stepped& stepped) const {
  peer::Order order;
  peer::Order::Step& step = *order.mutable_step();
  step.mutable_stepped()->mutable_outcome()->set_step(stepped.outcome().step());
  *step.mutable_stepped()->mutable_hyperparameters() = stepped.hyperparameters();
  for (const auto& [worker, pending] : state_->coordinator().round()) {
    if (pending.push.skip()) continue;
    peer::Order::Step::Member& member = *step.add_members();
    member.set_worker(worker);
    member.set_session(state_->roster().seats().at(worker).stored.session());
    member.set_sequence(pending.push.sequence());
    member.set_weight(pending.weight());
    member.set_scale(pending.scale);
  }
  return order;
}

absl::Status Driver::CheckSameTensors(const Cluster::Reports& votes) const {
  int member = 0;
  for (const auto& [worker, pending] : state_->coordinator().round()) {
    if (pending.push.skip()) continue;
    const uint64_t digest = staged_.at(worker)->Digest();
    for (const peer::Report& vote : votes.by_follower) {
      if (member < vote.digests_size() && vote.digests(member) == digest) continue;
      return InvalidArgument("worker ", Quoted(worker), " sent different tensors to different ",
                             "shards, so the round was dropped; send each shard its part of each");
    }
    ++member;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint32_t>> Driver::SelectNew(const TensorList& upload) const {
  const TensorList& own = state_->tensors();
  std::vector<uint32_t> selected;
  for (uint32_t index = 0; index < upload.size(); ++index) {
    const v1::Tensor& tensor = upload[index];
    if (const std::optional<uint32_t> existing = own.Find(tensor.name())) {
      RETURN_IF_ERROR(own.CheckMatches(*existing, tensor));
      if (upload.Find(tensor.name())) continue;  // Another worker added it first.
      if (const uint64_t step = state_->roster().step(); step > 0) {
        return InvalidArgument("optimizer state can be set only at step 0, and the model is at ",
                               "step ", step, "; to go back, restore a checkpoint");
      }
    }
    selected.push_back(index);
  }
  return selected;
}

absl::Status Driver::BeginUpload(const v1::Session& session, const TensorList& upload) {
  RETURN_IF_ERROR(CheckSession(session));
  ASSIGN_OR_RETURN(const std::vector<uint32_t> selected, SelectNew(upload));
  ASSIGN_OR_RETURN(const TensorListRef fresh, state_->ReserveUpload(upload, selected));
  ASSIGN_OR_RETURN(const auto adaptor,
                   OptimizerAdaptor::Create(state_->header().hyperparameters(), state_->tensors()));
  absl::Status status = adaptor.CheckState(*fresh);
  if (!status.ok()) state_->shard().ReleaseSurplus();
  return status;
}

absl::Status Driver::FinishUpload(const v1::Session& session, StagedValues& values) {
  RETURN_IF_ERROR(BeginUpload(session, values.tensors()));
  ASSIGN_OR_RETURN(const std::vector<uint32_t> selected, SelectNew(values.tensors()));
  return selected.empty() ? absl::OkStatus() : state_->CommitUpload(values, selected);
}

}  // namespace stepwell::server
