#include "server/model/driver.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/error_detail.h"
#include "proto/tensors.h"
#include "server/model/attachments.h"
#include "server/model/hyperparameters.h"
#include "server/model/left_behind.h"
#include "server/rounds/mode.h"
#include "server/shard/adoption.h"
#include "server/shard/limits.h"
#include "server/shard/table_spec.h"

namespace stepwell::server {
namespace {

using PushState = Coordinator::PushState;

constexpr const char* kOlderVolume =
    ", so its data directory is older than the job; put back the right one, or open the model "
    "again";

// Drops the members of groups that are not parameters or tables among `tensors`.
void KeepGroupsWithin(v1::Hyperparameters& hyperparameters, const TensorList& tensors) {
  RenameInGroups(hyperparameters, [&](const std::string& name) {
    const std::optional<uint32_t> index = tensors.Find(name);
    return index && tensors[*index].role() != v1::ROLE_BUFFER ? name : "";
  });
}

}  // namespace

Driver::Driver(Context& context, std::unique_ptr<ModelState> state)
    : context_(context), state_(std::move(state)), blobs_(context, state_->header().id()) {
  touched_rows_.NoteWrite(state_->roster().step());  // There is no telling that none came last.
}

absl::StatusOr<v1::OpenResponse::Opened> Driver::Open(const v1::OpenRequest& request,
                                                      const TensorList& declared) {
  const stored::ModelHeader& header = state_->header();
  const bool adopting = !header.hyperparameters().has_optimizer();
  if (!adopting && request.run_id() != header.run_id()) {
    const auto describe = [](const std::string& id) { return id.empty() ? "none" : Quoted(id); };
    return AlreadyExists("the model belongs to another run: its run_id is ",
                         describe(header.run_id()), ", not ", describe(request.run_id()),
                         "; give its run_id to resume it, or use another name");
  }
  ASSIGN_OR_RETURN(v1::Hyperparameters hyperparameters,
                   adopting ? Adopt(request, declared) : PlanHyperparameters(request, declared));
  for (const v1::Tensor& tensor : declared.values()) {
    if (request.lenient() && tensor.role() != v1::ROLE_TABLE) continue;
    const std::optional<uint32_t> index = state_->tensors().Find(tensor.name());
    if (!index) {
      return InvalidArgument("the model has no ", Describe(tensor),
                             "; open it without that and then add it, or use a new model name");
    }
    RETURN_IF_ERROR(state_->tensors().CheckMatches(*index, tensor));
  }

  const Roster& roster = state_->roster();
  stored::JournalEntry entry;
  const bool keeps_mode =
      !IsSet(request.mode()) || (request.mode_is_default() && HasLeases(roster.mode()));
  const v1::Mode mode = keeps_mode ? roster.mode() : WithDefaults(request.mode());
  ASSIGN_OR_RETURN(*entry.mutable_opened(),
                   state_->coordinator().PlanOpen(request.worker(), mode, kMaxWorkers));
  entry.mutable_opened()->set_process(request.process());
  if (request.has_hyperparameters() || request.remove_groups() || request.remove_clip() ||
      request.remove_schedule()) {
    if (adopting) {
      entry.mutable_opened()->set_run_id(request.run_id());
    } else {
      RETURN_IF_ERROR(
          CheckHyperparameters(hyperparameters, header.hyperparameters(), state_->tensors()));
    }
    *entry.mutable_opened()->mutable_hyperparameters() = std::move(hyperparameters);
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
  *opened.mutable_attachments() = seat.attachments();
  if (seat.step() > 0) *opened.mutable_outcome() = state_->coordinator().OutcomeFor(seat.worker());
  return opened;
}

v1::Hyperparameters Driver::PlanHyperparameters(const v1::OpenRequest& request,
                                                const TensorList& declared) const {
  const TensorList& tensors = state_->tensors();
  v1::Hyperparameters proposed = request.hyperparameters();
  if (request.lenient()) KeepGroupsWithin(proposed, tensors);
  v1::Hyperparameters own = state_->header().hyperparameters();
  if (request.remove_clip()) own.clear_clip();
  if (request.remove_schedule()) own.clear_schedule();
  return MergeHyperparameters(std::move(proposed), std::move(own), request.remove_groups(), tensors,
                              declared);
}

// An imported model has no optimizer, and knows only the names and shapes of its tensors. The first
// worker to open it says the rest.
absl::StatusOr<v1::Hyperparameters> Driver::Adopt(const v1::OpenRequest& request,
                                                  const TensorList& declared) {
  v1::Hyperparameters proposed = request.hyperparameters();
  if (!proposed.has_optimizer() && proposed.groups().empty()) {
    return InvalidArgument("the model was imported without an optimizer; open it with one");
  }
  const Attachments& attachments = state_->header().attachments();
  stored::JournalEntry entry;
  for (const v1::Tensor& tensor : declared.values()) {
    const auto kept = std::ranges::find(attachments, tensor.name(), &v1::Attachment::name);
    if (kept == attachments.end()) {
      *entry.mutable_uploaded()->add_amended() = tensor;
    } else if (!request.lenient()) {
      return InvalidArgument(Quoted(tensor.name()), " was imported as ", Quoted(kept->dtype()),
                             ", which the server only keeps; open the model without it, or ",
                             "import it as floats of 16 bits or more");
    }
  }
  RETURN_IF_ERROR(AddFrozenTies(request.attachments(), attachments, state_->tensors(),
                                *entry.mutable_uploaded()));
  // With the state, which a tensor that becomes a buffer must not have.
  const TensorListRef held = state_->shard().PinWithState(Holder::kClient).list;
  ASSIGN_OR_RETURN(const TensorListRef amended, held->Amended(entry.uploaded().amended()));
  for (const v1::Tensor& tensor : entry.uploaded().amended()) {
    const std::optional<uint32_t> index = amended->Find(tensor.name());
    if (!index) return InvalidArgument("the model has no ", Describe(tensor));
    RETURN_IF_ERROR(amended->CheckMatches(*index, tensor));
  }
  ASSIGN_OR_RETURN(proposed, FirstHyperparameters(std::move(proposed), declared));
  if (request.lenient()) KeepGroupsWithin(proposed, *amended);
  ASSIGN_OR_RETURN(const auto adaptor, OptimizerAdaptor::Create(proposed, *amended));
  RETURN_IF_ERROR(Annotate(adaptor.CheckState(*amended), "the model was imported with state"));
  RETURN_IF_ERROR(Amend(std::move(entry)));
  return proposed;
}

absl::Status Driver::CheckChanges(
    const Attachments& attachments,
    const google::protobuf::RepeatedPtrField<v1::Amendment>& amendments) const {
  const Attachments& held = state_->header().attachments();
  RETURN_IF_ERROR(CheckRoomForChanges(held, attachments, ""));
  if (amendments.empty()) return CheckNamesAreFree(attachments, state_->tensors());
  ASSIGN_OR_RETURN(const TensorListRef amended, state_->tensors().Amended(amendments));
  return CheckNamesAreFree(attachments, *amended);
}

absl::Status Driver::Amend(stored::JournalEntry entry) {
  if (entry.uploaded().amended().empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto own, SurveyAdoption(state_->shard(), entry.uploaded()));
  ASSIGN_OR_RETURN(const auto votes, state_->remote().ProposeAmendments(entry.uploaded()));
  RETURN_IF_ERROR(CheckTies(state_->tensors(), entry.uploaded(), own, votes.by_follower));
  entry.set_ticket(votes.ticket);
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
  const bool ahead = held.step() > step || held.tensors() > state_->tensors().size() ||
                     held.revision() > state_->header().revision();
  if (held.generation() > generation || (held.generation() == generation && ahead)) {
    return StateLost("the server is at step ", step, ", behind the step ", held.step(),
                     " that it gave this client", kOlderVolume);
  }
  return absl::OkStatus();
}

absl::Status Driver::CheckFinite() const {
  if (!state_->header().diverged()) return absl::OkStatus();
  return WithDetail(absl::FailedPreconditionError(absl::StrCat(
                        "step ", state_->roster().step(), " left a value that is not finite; ",
                        "restore one of the model's checkpoints, and lower the learning rate")),
                    v1::ErrorDetail::REASON_DIVERGED);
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
  if (!push.between_steps()) {
    const bool sets_a_parameter =
        values->SetsAParameter() ||
        std::ranges::any_of(push.attachments(), &v1::Attachment::parameter);
    if (std::optional<v1::Outcome> late = coordinator.TurnAway(session, push, sets_a_parameter)) {
      context_.observer.OnPushTurnedAway(state_->header().name());
      WarnIfLeftBehind(state_->header().name(), coordinator, session.worker());
      return Admission{.turned_away = std::move(late)};
    }
  }
  RETURN_IF_ERROR(room);
  RETURN_IF_ERROR(blobs_.Locate(session, push));
  // Between steps they may not count, and are checked only if they do.
  if (!push.between_steps()) RETURN_IF_ERROR(CheckChanges(push.attachments(), push.amendments()));
  const stored::Seat& seat = state_->roster().seats().at(session.worker()).stored;
  RETURN_IF_ERROR(CheckRoomForChanges(seat.attachments(), push.attachments(), seat.worker()));
  RETURN_IF_ERROR(
      SettleHyperparameters(push, state_->header().hyperparameters(), state_->tensors()));
  if (context_.journaling()) {
    const uint64_t dense = state_->shard().value_bytes() * (values->sets() == nullptr ? 1 : 2);
    RETURN_IF_ERROR(context_.CheckDiskRoom(dense + values->rows().bytes(), "this step"));
  }
  if (push.between_steps()) {
    RETURN_IF_ERROR(CommitBetweenSteps(session.worker(), push, *values));
    return Admission();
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
  for (const uint32_t table : fresh->tables()) {  // It may have come with a layout of its own.
    status.Update(CheckLayout((*fresh)[table], state_->header().hyperparameters().optimizer(),
                              adaptor.slots(state_->tensors().size())));
  }
  if (!status.ok()) state_->shard().ReleaseSurplus();
  return status;
}

absl::Status Driver::WriteRows(const v1::Session& session, StagedRows& rows) {
  RETURN_IF_ERROR(CheckSession(session));
  if (context_.journaling()) RETURN_IF_ERROR(context_.CheckDiskRoom(2 * rows.bytes(), "the rows"));
  touched_rows_.NoteWrite(state_->roster().step());
  return state_->CommitRows(rows, /*bytes_at_once=*/UINT64_MAX);
}

absl::Status Driver::FinishUpload(const v1::Session& session, StagedValues& values) {
  if (values.rows().size() > 0) {
    return InvalidArgument("a table is added empty; write its rows afterwards");
  }
  RETURN_IF_ERROR(BeginUpload(session, values.tensors()));
  ASSIGN_OR_RETURN(const std::vector<uint32_t> selected, SelectNew(values.tensors()));
  stored::JournalEntry counts;
  for (const uint32_t index : values.tensors().tables()) {
    const v1::Tensor& table = values.tensors()[index];
    if (table.steps() > 0 && state_->roster().step() == 0 && state_->tensors().Find(table.name())) {
      *counts.mutable_uploaded()->add_amended() = table;
    }
  }
  RETURN_IF_ERROR(Amend(std::move(counts)));
  return selected.empty() ? absl::OkStatus() : state_->CommitUpload(values, selected);
}

}  // namespace stepwell::server
