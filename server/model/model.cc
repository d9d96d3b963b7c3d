#include "server/model/model.h"

#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/error_detail.h"
#include "server/model/attachments.h"
#include "server/model/job.h"
#include "server/model/requests.h"
#include "server/rounds/mode.h"

namespace stepwell::server {

using Extent = ModelState::Extent;
using PushState = Coordinator::PushState;

Model::Model(Cluster& cluster, std::unique_ptr<ModelState> state)
    : cluster_(cluster),
      context_(cluster.context()),
      name_(state->header().name()),
      id_(state->header().id()),
      import_request_id_(state->header().import_request_id()),
      store_(cluster, id_),
      driver_(std::make_unique<Driver>(context_, std::move(state))) {
  const absl::MutexLock lock(&mu_);
  ResetSaved();
}

absl::StatusOr<v1::OpenResponse::Opened> Model::Open(const v1::OpenRequest& request,
                                                     const TensorList& declared) {
  const auto rivals = [&] {
    if (request.takeover()) return Presence::Sessions();
    return presence_.OfOtherProcesses(request.process(), request.worker());
  };
  while (true) {
    const Presence::Sessions asked = rivals();
    if (presence_.FindAlive(asked)) {
      return AlreadyExists("another process is training the model as this worker; use another ",
                           "model name or worker name, or open it with takeover");
    }
    const absl::MutexLock lock(&mu_);
    RETURN_IF_ERROR(Wake());
    if (rivals() != asked) continue;  // A third process has taken the seat meanwhile.
    Tick();
    auto opened = driver_->Open(request, declared);
    FollowSessions();
    if (opened.ok()) Tick(&opened->session());
    Publish();
    return opened;
  }
}

void Model::FollowSessions() {
  presence_.Follow(driver_->state().header().generation(), driver_->state().roster());
}

absl::StatusOr<std::unique_ptr<StagedValues>> Model::Begin(const v1::Session& session,
                                                           StagedValues::Purpose purpose) {
  presence_.Hear(session);
  absl::ReleasableMutexLock lock(&mu_);
  RETURN_IF_ERROR(WakeForRetry());
  RETURN_IF_ERROR(driver_->CheckSession(session));
  TensorListRef tensors = driver_->state().shard().tensors();
  lock.Release();
  return std::make_unique<StagedValues>(std::move(tensors), purpose, context_.workspace);
}

absl::StatusOr<Reading> Model::Push(const v1::Session& session, v1::Push push,
                                    std::unique_ptr<StagedValues> values, Waiter& waiter) {
  absl::StatusOr<Reading> answer = TakePush(session, std::move(push), std::move(values), waiter);
  if (DetailOf(answer.status()).reason() == v1::ErrorDetail::REASON_DIVERGED) {
    const absl::MutexLock records_lock(&records_mu_);
    WarnOnFailure(KeepFiniteState(), "keep a finite checkpoint of");
  }
  return answer;
}

absl::StatusOr<Reading> Model::TakePush(const v1::Session& session, v1::Push push,
                                        std::unique_ptr<StagedValues> values, Waiter& waiter) {
  RETURN_IF_ERROR(values->Finish());
  RETURN_IF_ERROR(CheckPush(push, values->has_gradients()));
  if (!push.attachments().empty()) {
    RETURN_IF_ERROR(CheckAttachments(push.attachments(), {session.worker()}));
  }
  const absl::Status room = values->kept().ok() ? MakeJournalRoom() : values->kept();
  const uint64_t sequence = push.sequence();
  const v1::Version held = push.held();
  const v1::Encoding encoding = push.encoding();
  // The worker has changed these in its own copy, which has to be put right if that does not count.
  const std::vector<uint32_t> changed_tensors = values->Valued();
  std::set<std::string> changed_attachments;
  for (const v1::Attachment& each : push.attachments()) {
    if (each.worker().empty()) changed_attachments.insert(each.name());
  }

  const absl::MutexLock lock(&mu_);
  if (push.between_steps()) {
    RETURN_IF_ERROR(WakeForRetry());
    RETURN_IF_ERROR(driver_->Push(session, std::move(push), std::move(values), room).status());
    Publish();
    ModelState& state = driver_->state();
    ASSIGN_OR_RETURN(Reading nothing, state.Read(state.version(), Extent::kValues));
    *nothing.header.mutable_version() = held;
    nothing.header.mutable_outcome()->set_step(state.roster().step());
    return nothing;
  }
  RETURN_IF_ERROR(AwaitLaggards(session, sequence, waiter));
  ASSIGN_OR_RETURN(Driver::Admission admission,
                   driver_->Push(session, std::move(push), std::move(values), room));
  if (!admission.turned_away) {
    if (driver_->state().coordinator().round().empty()) Publish();
    RETURN_IF_ERROR(AwaitCommit(session, sequence, waiter));
    // A retry is answered, so that a worker who has given up waiting can learn the outcome and
    // close.
    if (!admission.retry) RETURN_IF_ERROR(AwaitLaggards(session, std::nullopt, waiter));
  }

  RETURN_IF_ERROR(driver_->CheckFinite());
  ModelState& state = driver_->state();
  // A retry may mean that a follower was not where the lead thought, and a pin puts that right.
  const bool still = !admission.retry && !HasLeases(state.roster().mode());
  ASSIGN_OR_RETURN(Reading reading, state.Read(held, still ? Extent::kWhileStill : Extent::kValues,
                                               changed_tensors));
  Supplement(encoding, held, changed_attachments, reading.header);
  *reading.header.mutable_outcome() = admission.turned_away
                                          ? *std::move(admission.turned_away)
                                          : state.coordinator().OutcomeFor(session.worker());
  return reading;
}

void Model::Supplement(const v1::Encoding& encoding, const v1::Version& held,
                       const std::set<std::string>& resend, v1::Update::Header& header) {
  if (encoding.attachments()) driver_->state().ListAttachments(held, resend, header);
  if (!encoding.touched() || held.generation() != header.version().generation()) return;
  if (auto touched = driver_->touched_rows().Between(held.step(), header.version().step())) {
    *header.mutable_touched() = *std::move(touched);
  }
}

absl::Status Model::AwaitLaggards(const v1::Session& session, std::optional<uint64_t> sequence,
                                  Waiter& waiter) {
  while (true) {
    RETURN_IF_ERROR(WakeForRetry());
    Tick(&session);
    RETURN_IF_ERROR(driver_->CheckSession(session));
    RETURN_IF_ERROR(driver_->CheckFinite());
    const Coordinator& coordinator = driver_->state().coordinator();
    if (!coordinator.IsHeldBack(session.worker())) return absl::OkStatus();
    if (sequence && coordinator.Lookup(session, *sequence).value_or(PushState::kCommitted) !=
                        PushState::kUnknown) {
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(waiter.Wait(mu_, changed_, [&] { return coordinator.DescribeLaggards(); }));
  }
}

absl::Status Model::AwaitCommit(const v1::Session& session, uint64_t sequence, Waiter& waiter) {
  while (true) {
    ASSIGN_OR_RETURN(const bool committed, driver_->IsCommitted(session, sequence));
    if (committed) return absl::OkStatus();
    const Coordinator& coordinator = driver_->state().coordinator();
    RETURN_IF_ERROR(waiter.Wait(
        mu_, changed_, [&] { return coordinator.DescribeAwaited(); }, coordinator.GraceLeft()));
    RETURN_IF_ERROR(WakeForRetry());
    Tick(&session);
  }
}

void Model::Tick(const v1::Session* caller) {
  if (!HasLeases(driver_->state().roster().mode())) return;
  if (caller != nullptr) presence_.Hear(*caller);
  if (driver_->AdvanceTo(context_.options.clock(), presence_.TakeHeard())) Publish();
}

absl::StatusOr<Reading> Model::Pull(const v1::PullRequest& request, Waiter& waiter) {
  RETURN_IF_ERROR(CheckEncoding(request.encoding()));
  if (!request.checkpoint().empty()) return store_.ReadCheckpoint(request);
  if (request.has_session()) presence_.Hear(request.session());
  const absl::MutexLock lock(&mu_);
  uint64_t generation = request.held().generation();
  while (true) {
    RETURN_IF_ERROR(Wake());
    if (request.has_session()) RETURN_IF_ERROR(driver_->CheckSession(request.session()));
    RETURN_IF_ERROR(driver_->CheckHeld(request.held()));
    ModelState& state = driver_->state();
    if (generation == 0) generation = state.header().generation();
    if (!request.has_after() || state.roster().step() > request.after() ||
        state.coordinator().finished() || state.header().generation() != generation) {
      return Read(request);
    }
    RETURN_IF_ERROR(
        waiter.Wait(mu_, changed_, [&] { return state.coordinator().DescribeAwaited(); }));
  }
}

absl::StatusOr<Reading> Model::Read(const v1::PullRequest& request) {
  ModelState& state = driver_->state();
  Reading reading;
  if (WantsOnlyContents(request)) {
    *reading.header.mutable_version() = state.version();
  } else {
    Extent extent = request.optimizer_state() ? Extent::kWithState : Extent::kValues;
    if (request.rows()) extent = Extent::kWithRows;
    ASSIGN_OR_RETURN(reading, state.Read(request.held(), extent, AsSpan(request.resend())));
    Supplement(request.encoding(), request.held(), {}, reading.header);
  }
  if (request.job()) {
    ASSIGN_OR_RETURN(*reading.header.mutable_job(), JobOf(state.CurrentHeader()));
  }
  if (request.has_contents()) {
    RETURN_IF_ERROR(store_.blobs().AddContents(state.CurrentHeader(), request, reading));
  }
  return reading;
}

absl::Status Model::CheckPushIsToCome(const v1::Session& session, uint64_t sequence) {
  const absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(WakeForRetry());
  RETURN_IF_ERROR(driver_->CheckSession(session));
  ASSIGN_OR_RETURN(const PushState known, driver_->state().coordinator().Lookup(session, sequence));
  if (known == PushState::kUnknown) return absl::OkStatus();
  return InvalidArgument("push ", sequence, " has been made; upload before pushing");
}

absl::Status Model::UploadContents(const v1::UploadRequest& request, ReceiveValues receive) {
  const v1::Session& session = request.session();
  if (!request.tensors().empty()) return InvalidArgument("upload tensors or attachments, not both");
  RETURN_IF_ERROR(CheckAttachments(request.attachments(), {session.worker()}));
  RETURN_IF_ERROR(MakeJournalRoom());
  presence_.Hear(session);
  RETURN_IF_ERROR(CheckPushIsToCome(session, request.sequence()));
  ASSIGN_OR_RETURN(BlobWriter contents,
                   store_.blobs().NewWriter(session, request.sequence(), request.attachments()));
  StagedValues values(std::make_shared<TensorList>(), StagedValues::Purpose::kUpload,
                      context_.workspace, &contents);
  RETURN_IF_ERROR(receive(values));
  RETURN_IF_ERROR(CheckPushIsToCome(session, request.sequence()));
  RETURN_IF_ERROR(contents.Commit());

  const absl::MutexLock lock(&mu_);
  if (deleted()) store_.blobs().RemoveAll().IgnoreError();
  RETURN_IF_ERROR(WakeForRetry());
  driver_->state().CountBlob(contents.bytes());
  return absl::OkStatus();
}

absl::Status Model::Upload(const v1::Session& session, const TensorListRef& upload,
                           ReceiveValues receive) {
  RETURN_IF_ERROR(MakeJournalRoom());
  {
    const absl::MutexLock lock(&mu_);
    RETURN_IF_ERROR(Wake());
    RETURN_IF_ERROR(driver_->BeginUpload(session, *upload));
  }
  StagedValues values(upload, StagedValues::Purpose::kUpload, context_.workspace);
  absl::Status status = receive(values);

  const absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(Wake());
  if (status.ok()) status = driver_->FinishUpload(session, values);
  driver_->state().shard().ReleaseSurplus();
  Publish();
  return status;
}

absl::StatusOr<Reading> Model::LookUp(const v1::LookupRequest& request, const RowQuery& query) {
  RETURN_IF_ERROR(CheckEncoding(request.encoding()));
  if (!request.checkpoint().empty()) {
    return store_.LookUpInCheckpoint(request.checkpoint(), query, request.records());
  }
  if (request.has_session()) presence_.Hear(request.session());
  const absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(Wake());
  if (request.has_session()) RETURN_IF_ERROR(driver_->CheckSession(request.session()));
  return driver_->state().LookUp(query, request.records());
}

absl::Status Model::WriteRows(const v1::Session& session, ReceiveValues receive) {
  RETURN_IF_ERROR(MakeJournalRoom());
  ASSIGN_OR_RETURN(const auto values, Begin(session, StagedValues::Purpose::kRows));
  RETURN_IF_ERROR(receive(*values));
  const absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(Wake());
  absl::Status status = driver_->WriteRows(session, values->rows());
  Publish();
  return status;
}

absl::Status Model::Close(const v1::Session& session) {
  const absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(WakeForRetry());
  Tick();
  absl::Status status = driver_->Close(session);
  FollowSessions();
  Publish();
  return status;
}

v1::ModelStatus Model::Status() {
  // A push that leaves its round open is not published, since that would cost every push as much as
  // the whole round. It shows here, whenever the model is not busy.
  if (mu_.TryLock()) {
    if (driver_) Publish();
    mu_.Unlock();
  }
  const absl::MutexLock lock(&status_mu_);
  v1::ModelStatus status = status_;
  status.set_snapshot_step(saved_.step);
  status.set_journal_bytes(progress_.journaled_bytes - saved_.journaled_bytes);
  status.set_idle_seconds(absl::ToDoubleSeconds(absl::Now() - pace_.idle_since));
  return status;
}

ModelOverview Model::Survey() {
  ModelOverview overview{.status = Status()};
  const absl::MutexLock lock(&status_mu_);
  const absl::Time now = absl::Now();
  if (!overview.status.waiting_for().empty()) overview.waiting = now - pace_.round_since;
  overview.idle = now - pace_.idle_since;
  overview.snapshot_age = now - saved_at_;
  overview.dropped = pace_.dropped;
  overview.memory = progress_.memory;
  overview.checkpoints = checkpoints_;
  return overview;
}

void Model::Publish() {
  v1::ModelStatus status = driver_->state().Status();
  const Progress progress = CurrentProgress();
  leased_ = HasLeases(status.mode());
  changed_.SignalAll();
  const absl::MutexLock lock(&status_mu_);
  status_.Swap(&status);
  if (progress.state_bytes != progress_.state_bytes || progress.row_bytes != progress_.row_bytes) {
    context_.SetSnapshotBytes(id_, progress.state_bytes + progress.row_bytes);
  }
  progress_ = progress;
  pace_ = {driver_->idle_since(), driver_->round_since(), driver_->dropped()};
}

Model::Progress Model::CurrentProgress() const {
  ModelState& state = driver_->state();
  return {.changes = state.changes(),
          .journaled_bytes = state.journaled_bytes(),
          .step = state.roster().step(),
          .value_bytes = state.shard().value_bytes(),
          .state_bytes = state.shard().state_bytes(),
          .row_bytes = state.shard().row_bytes(),
          .memory = state.shard().memory()};
}

void Model::ResetSaved() {
  const Progress saved{.step = driver_->state().header().rounds().step()};
  {
    const absl::MutexLock lock(&status_mu_);
    saved_ = saved;
    saved_at_ = absl::Now();
  }
  const ModelState& state = driver_->state();
  context_.observer.OnLoaded(name_, state.header().generation(), state.roster().last_outcome());
  FollowSessions();
  Publish();
}

}  // namespace stepwell::server
