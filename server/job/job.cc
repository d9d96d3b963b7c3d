#include "server/job/job.h"

#include <algorithm>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/error_detail.h"
#include "server/job/attachments.h"
#include "server/job/job_message.h"
#include "server/job/model_status.h"
#include "server/job/opening.h"
#include "server/job/requests.h"
#include "server/job/table_changes.h"
#include "server/job/uploads.h"
#include "server/rounds/mode.h"

namespace stepwell::server {
namespace {

using PushState = Coordinator::PushState;
using Turn = Turnstile::Turn;

constexpr const char* kOlderVolume =
    ", so its data directory is older than the job; put back the right one, or open the model "
    "again";

// A smaller push arrives so quickly that logging it ahead would gain little.
constexpr uint64_t kLeastLoggedAhead = uint64_t{2} << 20;

// StateLost if a client holds more than the model does.
absl::Status CheckHeld(const v1::Version& held, const v1::Version& now) {
  const bool ahead = held.step() > now.step() || held.revision() > now.revision() ||
                     (held.revision() == now.revision() && held.tensors() > now.tensors());
  if (held.generation() > now.generation() || (held.generation() == now.generation() && ahead)) {
    return StateLost("the server is at step ", now.step(), ", behind the step ", held.step(),
                     " that it gave this client", kOlderVolume);
  }
  return absl::OkStatus();
}

// The query for the answer to a push. It asks again for every tensor and attachment that the push
// sets, since the worker's own copy must be corrected if the step keeps another worker's values.
Replica::Query QueryFor(const v1::Push& push, const StagedValues& values) {
  Replica::Query query{
      .held = push.held(), .encoding = push.encoding(), .tensors_again = values.Valued()};
  for (const v1::Attachment& each : push.attachments()) {
    if (each.worker().empty()) query.attachments_again.insert(each.name());
  }
  return query;
}

Replica::Query QueryFor(const v1::PullRequest& request) {
  return {.held = request.held(),
          .optimizer_state = request.optimizer_state(),
          .rows = request.rows(),
          .encoding = request.encoding(),
          .scan = request.has_scan() ? std::optional(request.scan()) : std::nullopt,
          .tensors_again = {request.resend().begin(), request.resend().end()}};
}

// How many tensors of the answer to a push may be sent before the step is durable. If a crash loses
// the step, the worker sends the push again, so the tensors whose values it pushed must still be
// intact in its copy.
uint32_t ProvisionalTensors(const v1::Push& push, const StagedValues& values) {
  if (!push.encoding().provisional() || values.SetsAParameter()) return 0;
  const std::vector<uint32_t> buffers = values.Valued();
  return buffers.empty() ? UINT32_MAX : buffers.front();
}

// Whether the update brings a client that holds `held` nothing but new values: no change to the
// list of tensors, and no attachments.
bool HasOnlyValues(const v1::Update::Header& header, const v1::Version& held) {
  const v1::Version& now = header.version();
  return now.generation() == held.generation() && now.revision() == held.revision() &&
         now.tensors() == held.tensors() && header.attachments().empty();
}

}  // namespace

Job::Job(Context& context, std::shared_ptr<storage::ModelFolder> folder,
         std::unique_ptr<Committer> committer, Coordinator coordinator, Presence& presence,
         OnChange on_change)
    : context_(context),
      presence_(presence),
      on_change_(std::move(on_change)),
      blobs_(context, std::move(folder)),
      committer_(std::move(committer)),
      replica_(committer_->replica()),
      coordinator_(std::move(coordinator)),
      round_(std::in_place, context, coordinator_, *committer_, blobs_),
      deadline_(context.scheduler, Scheduler::Lane::kPrompt, [this] { Tick(); }) {}

absl::Status Job::Start() {
  const Turn turn(turnstile_);
  RETURN_IF_ERROR(round_->ReserveForWorkers());
  const stored::ModelHeader& header = replica_.header();
  presence_.Follow(header.generation(), coordinator_.roster());
  context_.observer.OnLoaded(header.name(), header.generation(),
                             coordinator_.roster().last_outcome());
  AdvanceClock();
  UpdateOverview();
  return absl::OkStatus();
}

absl::Status Job::CheckSession(const v1::Session& session) const {
  RETURN_IF_ERROR(suspension());
  const stored::ModelHeader& header = replica_.header();
  if (session.generation() < header.id()) {
    return NotFound("the model was deleted, and another now has its name; open that one afresh");
  }
  if (session.generation() < header.generation()) {
    return RolledBack("the model was restored or rolled back, and is now at step ",
                      coordinator_.roster().step(), "; open it again and resume from its cursor");
  }
  if (session.generation() > header.generation()) {
    return StateLost("the server has an earlier generation of the model", kOlderVolume);
  }
  return coordinator_.roster().Find(session.worker(), session.id()).status();
}

absl::Status Job::CheckWriter(const v1::Session* session) const {
  return session != nullptr ? CheckSession(*session) : suspension();
}

absl::Status Job::Hear(const v1::Session& session) {
  if (presence_.Hear(session)) return suspension();
  const Turn turn(turnstile_);
  return CheckSession(session);
}

absl::Status Job::CheckFinite() const {
  if (!committer_->diverged()) return absl::OkStatus();
  return WithDetail(absl::FailedPreconditionError(absl::StrCat(
                        "step ", coordinator_.roster().step(), " left a value that is not finite; ",
                        "restore one of the model's checkpoints, and lower the learning rate")),
                    v1::ErrorDetail::REASON_DIVERGED);
}

absl::Status Job::Commit(const stored::LogEntry& entry) {
  RETURN_IF_ERROR(committer_->Commit(entry));
  coordinator_.Apply(entry);
  presence_.Follow(replica_.header().generation(), coordinator_.roster());
  return absl::OkStatus();
}

void Job::AdvanceClock() {
  if (!HasLeases(coordinator_.roster().mode())) return;
  const Heard heard = presence_.TakeHeard();
  coordinator_.AdvanceTo(context_.options.clock(), heard);
  deadline_.RingWithin(coordinator_.TimeToNextChange());
}

void Job::Advance() {
  if (!HasLeases(coordinator_.roster().mode())) return;
  AdvanceClock();
  if (round_->CloseIfReady()) UpdateOverview();
}

void Job::Tick() {
  const Turn turn(turnstile_);
  if (!suspension().ok() || !HasLeases(coordinator_.roster().mode())) return;
  Advance();
  UpdateOverview();  // A lease that has run out may free a worker that is held back.
}

absl::StatusOr<v1::OpenResponse::Opened> Job::Open(const v1::OpenRequest& request,
                                                   const TensorList& declared) {
  const auto rivals = [&] {
    if (request.takeover()) return Presence::Sessions();
    return presence_.OfOtherProcesses(request.process(), request.worker());
  };
  while (true) {
    const Presence::Sessions asked = rivals();
    if (presence_.FindAlive(asked)) return SeatIsTaken();
    const Turn turn(turnstile_);
    RETURN_IF_ERROR(suspension());
    if (rivals() != asked) continue;  // A third process has taken the seat meanwhile.
    const auto last = opens_.find(request.worker());
    if (last != opens_.end() && last->second.first == request.process() &&
        last->second.second > request.count()) {
      return OpenIsLate();
    }
    Advance();
    const absl::Cleanup update = [this] { UpdateOverview(); };
    stored::LogEntry entry;
    ASSIGN_OR_RETURN(*entry.mutable_opened(),
                     PlanOpen(request, declared, coordinator_, *committer_));
    RETURN_IF_ERROR(Commit(entry));
    opens_[request.worker()] = {request.process(), request.count()};
    std::erase_if(opens_, [&](const auto& each) {
      return !coordinator_.roster().seats().contains(each.first);
    });
    round_->Withdraw(request.worker());
    v1::OpenResponse::Opened opened = DescribeSeat(request.worker(), replica_.header(),
                                                   coordinator_, context_.volume.label().id());
    presence_.Hear(opened.session());
    Advance();
    return opened;
  }
}

absl::Status Job::Close(const v1::Session& session) {
  const Turn turn(turnstile_);
  RETURN_IF_ERROR(CheckSession(session));
  Advance();
  if (!coordinator_.roster().seats().at(session.worker()).working()) return absl::OkStatus();
  stored::LogEntry entry;
  entry.mutable_finished()->set_worker(session.worker());
  RETURN_IF_ERROR(Commit(entry));
  round_->Withdraw(session.worker());
  round_->CloseIfReady();
  UpdateOverview();
  return absl::OkStatus();
}

absl::StatusOr<std::optional<uint64_t>> Job::FindVersion(const v1::PublishRequest& request) {
  const Turn turn(turnstile_);
  RETURN_IF_ERROR(suspension());
  // This may be the retry of a commit that is in doubt, which must not be told that it was refused.
  RETURN_IF_ERROR(context_.volume.health());
  return server::FindVersion(replica_.header(), request);
}

absl::StatusOr<uint64_t> Job::Publish(std::span<const VersionPart> parts) {
  std::vector<StagedValues*> values;
  std::vector<uint64_t> requests;
  for (const VersionPart& part : parts) {
    values.push_back(part.values);
    if (part.request->request_id() != 0) requests.push_back(part.request->request_id());
  }
  const Turn turn(turnstile_);
  RETURN_IF_ERROR(suspension());
  const absl::Cleanup update = [this] { UpdateOverview(); };
  const uint64_t version =
      std::max(parts.front().request->version(), NextVersion(replica_.header()));
  ASSIGN_OR_RETURN(const auto entry, committer_->CommitVersion(version, values, requests));
  coordinator_.Apply(entry);
  round_->NoteActivity();
  return version;
}

absl::StatusOr<std::unique_ptr<StagedValues>> Job::BeginPush(const v1::Session& session) {
  RETURN_IF_ERROR(Hear(session));
  auto values = std::make_unique<StagedValues>(summary()->tensors, StagedValues::Purpose::kPush,
                                               context_.workspace);
  LogAhead(*values);
  return values;
}

void Job::LogAhead(StagedValues& values) {
  const uint64_t bytes = summary()->value_bytes;
  if (bytes < kLeastLoggedAhead) return;
  absl::ReleasableMutexLock lock(&mu_);
  const uint64_t position = lone_position_;
  lock.Release();
  // The room that this takes is not reserved, so it must leave the step its own.
  const std::shared_ptr<LogWriter> writer = replica_.log_writer();
  if (position == 0 || !writer || !context_.disk.CheckRoom(2 * bytes, "").ok()) return;
  // Padding, the index and a usual entry come to less than this.
  const uint64_t expected = bytes + bytes / 64 + (uint64_t{64} << 10);
  values.WatchGradients(
      [=](std::span<const BufferRef> chunks) { writer->WriteAhead(position, chunks, expected); });
}

absl::StatusOr<Reading> Job::Push(const v1::Session& session, v1::Push push,
                                  std::unique_ptr<StagedValues> values, const absl::Status& room,
                                  Waiter& waiter) {
  RETURN_IF_ERROR(values->Finish());
  RETURN_IF_ERROR(CheckPush(push, values->has_gradients()));
  if (!push.attachments().empty()) {
    RETURN_IF_ERROR(CheckAttachments(push.attachments(), {session.worker()}));
  }
  const absl::Status refusal = values->kept().ok() ? room : values->kept();
  const Replica::Query query = QueryFor(push, *values);
  const v1::Encoding encoding = push.encoding();
  const uint64_t known_contributors = push.known_contributors();
  const uint64_t sequence = push.sequence();
  const uint32_t provisional_tensors = ProvisionalTensors(push, *values);
  const Cluster::Listener listener = TellOfFollowers(waiter);

  if (push.between_steps()) {
    const Turn turn(turnstile_);
    RETURN_IF_ERROR(CheckSession(session));
    RETURN_IF_ERROR(CheckHeld(query.held, summary()->version));
    RETURN_IF_ERROR(round_->Admit(session, std::move(push), std::move(values), refusal).status());
    UpdateOverview();
    ASSIGN_OR_RETURN(Reading nothing, committer_->Read({.held = summary()->version}));
    *nothing.header.mutable_version() = query.held;
    nothing.header.set_finished(coordinator_.finished());
    nothing.header.mutable_outcome()->set_step(coordinator_.roster().step());
    return OnceDurable(std::move(nothing));
  }

  std::optional<Round::Admission> admission;
  bool held_back = false;
  // Takes the push as far as it can go for now. Returns whether it is ready to be answered.
  const auto proceed = [&]() -> absl::StatusOr<bool> {
    RETURN_IF_ERROR(CheckSession(session));
    presence_.Hear(session);
    Advance();
    RETURN_IF_ERROR(CheckFinite());
    if (!admission) {
      RETURN_IF_ERROR(CheckHeld(query.held, summary()->version));
      ASSIGN_OR_RETURN(const PushState known, coordinator_.Lookup(session, sequence));
      held_back = known == PushState::kUnknown && coordinator_.IsHeldBack(session.worker());
      if (held_back) return false;
      ASSIGN_OR_RETURN(admission,
                       round_->Admit(session, std::move(push), std::move(values), refusal));
      if (admission->turned_away) return true;
      if (round_->CloseIfReady(session.worker())) {
        UpdateOverview();
        RETURN_IF_ERROR(CheckFinite());
      } else {
        AdvanceClock();  // Its grace may have begun.
        const absl::MutexLock lock(&mu_);
        reasons_are_current_ = false;
      }
    }
    ASSIGN_OR_RETURN(const bool committed, round_->IsCommitted(session, sequence));
    // A retry is answered, so that a worker who has given up waiting can learn the outcome and
    // close.
    held_back = committed && !admission->retry && coordinator_.IsHeldBack(session.worker());
    return committed && !held_back;
  };
  while (true) {
    uint64_t seen = 0;
    absl::StatusOr<bool> ready;
    absl::StatusOr<Reading> answer;
    {
      const Turn turn(turnstile_);
      ready = proceed();
      seen = progress();
      if (ready.value_or(false))
        answer = Answer(session, query, encoding, known_contributors, admission.value());
    }
    if (answer.ok()) {
      // Only a commit shows that this server is still the primary, and such a push made none.
      if (admission->retry || admission->turned_away) RETURN_IF_ERROR(context_.Confirm());
      answer->provisional_tensors = provisional_tensors;
      if (provisional_tensors == 0) answer->header.clear_provisional();
      if (!answer->header.provisional()) RETURN_IF_ERROR(answer->receipt.Await());
      return answer;
    }
    // An error can reveal the latest step too, so that must be durable first. No other call may be
    // about to sync it.
    RETURN_IF_ERROR(summary()->receipt.Await());
    RETURN_IF_ERROR(ready.status());
    if (*ready) return answer;
    RETURN_IF_ERROR(AwaitProgress(seen, held_back, waiter));
  }
}

absl::StatusOr<Reading> Job::Answer(const v1::Session& session, const Replica::Query& query,
                                    const v1::Encoding& encoding, uint64_t known_contributors,
                                    const Round::Admission& admission) {
  // A retry may mean that a follower was not where the lead thought, and a pin puts that right.
  const bool awaited = !admission.retry && !HasLeases(coordinator_.roster().mode());
  absl::StatusOr<Reading> read = committer_->Read(query, awaited);
  if (committer_->followers().failed()) UpdateOverview();
  ASSIGN_OR_RETURN(Reading reading, std::move(read));
  // The followers' answers to the pin may have just revealed a divergence.
  if (!awaited) RETURN_IF_ERROR(CheckFinite());
  AddTouchedRows(encoding, query.held, reading);
  reading.header.set_finished(coordinator_.finished());
  *reading.header.mutable_outcome() =
      admission.turned_away ? *admission.turned_away
                            : coordinator_.OutcomeFor(session.worker(), known_contributors);
  reading.receipt = summary()->receipt;
  reading.header.set_provisional(awaited && !reading.receipt.durable() &&
                                 HasOnlyValues(reading.header, query.held));
  return reading;
}

void Job::AddTouchedRows(const v1::Encoding& encoding, const v1::Version& held, Reading& reading) {
  const v1::Version& now = reading.header.version();
  if (!encoding.touched() || held.generation() != now.generation()) return;
  if (auto touched = round_->touched_rows().Between(held.step(), now.step())) {
    *reading.header.mutable_touched() = *std::move(touched);
  }
}

absl::StatusOr<Reading> Job::OnceDurable(absl::StatusOr<Reading> reading) const {
  if (reading.ok()) RETURN_IF_ERROR(summary()->receipt.Await());
  return reading;
}

absl::StatusOr<Reading> Job::Pull(const v1::PullRequest& request, Waiter& waiter) {
  const Cluster::Listener listener = TellOfFollowers(waiter);
  return OnceDurable(ReadWhenDue(request, waiter));
}

absl::StatusOr<Reading> Job::ReadWhenDue(const v1::PullRequest& request, Waiter& waiter) {
  bool finished = false;
  while (true) {
    const uint64_t seen = progress();
    RETURN_IF_ERROR(request.has_session() ? Hear(request.session()) : suspension());
    const v1::Version now = summary()->version;
    RETURN_IF_ERROR(CheckHeld(request.held(), now));
    {
      const absl::MutexLock lock(&mu_);
      finished = overviews_.back().second.status.finished();
    }
    const uint64_t generation = request.held().generation();
    if (summary()->published && now.step() == 0) {
      if (!request.wait()) return NotFound("no version of it has been published yet");
    } else if (!request.has_after() || now.step() > request.after() || finished ||
               (generation != 0 && generation != now.generation())) {
      break;
    } else if (context_.options.alone() && request.encoding().changes_per_byte() > 0) {
      replica_.KeepBase(request.held(), request.encoding());
    }
    RETURN_IF_ERROR(AwaitProgress(seen, /*held_back=*/false, waiter));
  }
  if (const auto now = summary(); request.list_only()) {
    Reading listing = Listing(now->tensors, now->version);
    listing.header.set_finished(finished);
    return listing;
  }
  if (context_.options.alone() && !request.job() && !request.has_contents() && !request.rows() &&
      !request.has_scan() && !request.encoding().touched()) {
    peer::Claim unused;
    ASSIGN_OR_RETURN(Reading reading, replica_.Read(QueryFor(request), unused));
    reading.header.set_finished(finished);
    return reading;
  }
  if (!WantsOnlyContents(request)) RETURN_IF_ERROR(committer_->followers().CheckUp());
  const Turn turn(turnstile_);
  RETURN_IF_ERROR(request.has_session() ? CheckSession(request.session()) : suspension());
  absl::StatusOr<Reading> reading = Read(request);
  if (committer_->followers().failed()) UpdateOverview();
  return reading;
}

absl::StatusOr<Reading> Job::Read(const v1::PullRequest& request) {
  Reading reading;
  if (WantsOnlyContents(request)) {
    *reading.header.mutable_version() = summary()->version;
  } else {
    ASSIGN_OR_RETURN(reading, committer_->Read(QueryFor(request)));
    reading.header.set_finished(coordinator_.finished());
    AddTouchedRows(request.encoding(), request.held(), reading);
  }
  if (request.job()) {
    ASSIGN_OR_RETURN(*reading.header.mutable_job(), JobOf(CurrentHeader()));
  }
  if (request.has_contents()) {
    RETURN_IF_ERROR(blobs_.AddContents(CurrentHeader(), request, reading));
  }
  return reading;
}

absl::StatusOr<Reading> Job::LookUp(const v1::LookupRequest& request, const RowQuery& query) {
  RETURN_IF_ERROR(request.has_session() ? Hear(request.session()) : suspension());
  if (context_.options.alone() || request.direct()) {
    // With a decision in doubt, the lead does not know which step is the latest.
    if (!context_.options.alone()) RETURN_IF_ERROR(context_.volume.health());
    return replica_.LookUp(request, query, summary()->version.generation());
  }
  RETURN_IF_ERROR(committer_->followers().CheckUp());
  const Turn turn(turnstile_);
  RETURN_IF_ERROR(suspension());
  absl::StatusOr<Reading> reading = committer_->LookUp(request, query);
  if (committer_->followers().failed()) UpdateOverview();
  return reading;
}

absl::Status Job::Upload(const v1::Session& session, const TensorListRef& upload,
                         ReceiveValues receive, const Groups& groups) {
  {
    const Turn turn(turnstile_);
    RETURN_IF_ERROR(CheckSession(session));
    RETURN_IF_ERROR(BeginUpload(*upload, groups, *committer_));
  }
  StagedValues values(upload, StagedValues::Purpose::kUpload, context_.workspace);
  absl::Status status = receive(values);

  const Turn turn(turnstile_);
  if (!round_) return suspension();
  if (status.ok()) status = CheckSession(session);
  const size_t tables = summary()->tensors->tables().size();
  if (status.ok()) status = FinishUpload(values, groups, *committer_);
  replica_.Abort();
  if (summary()->tensors->tables().size() != tables) round_->StartOver();
  UpdateOverview();
  return status;
}

absl::Status Job::CheckPushIsToCome(const v1::Session& session, uint64_t sequence) {
  const Turn turn(turnstile_);
  RETURN_IF_ERROR(CheckSession(session));
  ASSIGN_OR_RETURN(const PushState known, coordinator_.Lookup(session, sequence));
  if (known == PushState::kUnknown) return absl::OkStatus();
  return InvalidArgument("push ", sequence, " has been made; upload before pushing");
}

absl::Status Job::UploadContents(const v1::UploadRequest& request, ReceiveValues receive) {
  const v1::Session& session = request.session();
  if (!request.tensors().empty()) return InvalidArgument("upload tensors or attachments, not both");
  RETURN_IF_ERROR(CheckAttachments(request.attachments(), {session.worker()}));
  presence_.Hear(session);
  RETURN_IF_ERROR(CheckPushIsToCome(session, request.sequence()));
  ASSIGN_OR_RETURN(BlobWriter contents,
                   blobs_.NewWriter(session, request.sequence(), request.attachments()));
  StagedValues values(std::make_shared<TensorList>(), StagedValues::Purpose::kUpload,
                      context_.workspace, &contents);
  RETURN_IF_ERROR(receive(values));
  RETURN_IF_ERROR(CheckPushIsToCome(session, request.sequence()));
  RETURN_IF_ERROR(contents.Commit());
  RETURN_IF_ERROR(blobs_.Replicate(session, request.sequence()));
  replica_.CountBlob(contents.bytes());
  on_change_(*summary(), /*finished=*/false, /*followers_behind=*/false);
  return suspension();
}

absl::StatusOr<std::unique_ptr<StagedValues>> Job::BeginWrite(const v1::Session* session) {
  RETURN_IF_ERROR(session != nullptr ? Hear(*session) : suspension());
  return std::make_unique<StagedValues>(summary()->tensors, StagedValues::Purpose::kRows,
                                        context_.workspace);
}

absl::Status Job::ChangeTables(const v1::Session* session, const TableChanges& changes) {
  const Turn turn(turnstile_);
  RETURN_IF_ERROR(CheckWriter(session));
  ASSIGN_OR_RETURN(const TableChanges selected,
                   SelectTableChanges(changes, *summary(), /*opening=*/false));
  round_->touched_rows().NoteWrite(coordinator_.roster().step());
  absl::Status status = committer_->CommitTableChanges(selected);
  if (std::ranges::any_of(selected, &v1::TableChange::drop)) round_->StartOver();
  UpdateOverview();
  return status;
}

absl::Status Job::WriteRows(const v1::Session* session, StagedRows& rows) {
  const Turn turn(turnstile_);
  RETURN_IF_ERROR(CheckWriter(session));
  if (context_.journaling()) {  // Once in the log, and once in a snapshot.
    RETURN_IF_ERROR(context_.disk.CheckRoom(2 * rows.bytes(), "the rows"));
  }
  return CommitRows(rows, /*logged=*/true);
}

absl::Status Job::WriteUnloggedRows(StagedRows& rows) {
  const Turn turn(turnstile_);
  return CommitRows(rows, /*logged=*/false);
}

absl::Status Job::CommitRows(StagedRows& rows, bool logged) {
  round_->touched_rows().NoteWrite(coordinator_.roster().step());
  absl::Status status = committer_->CommitRows(rows, logged);
  UpdateOverview();
  return status;
}

absl::Status Job::InTurn(absl::FunctionRef<absl::Status(Committer&, const Coordinator&)> work) {
  const Turn turn(turnstile_);
  if (!round_) return suspension();
  return work(*committer_, coordinator_);
}

absl::StatusOr<Image> Job::Capture(bool purge) {
  const Turn turn(turnstile_);
  ASSIGN_OR_RETURN(Image image, committer_->Capture(purge));
  *image.manifest.mutable_model()->mutable_rounds() = coordinator_.roster().Save();
  const auto now = replica_.Survey();
  DescribeTensors(*now, committer_->followers().figures(), context_.options.shards(),
                  *image.manifest.mutable_status());
  return image;
}

stored::ModelHeader Job::CurrentHeader() const {
  stored::ModelHeader header = replica_.header();
  *header.mutable_rounds() = coordinator_.roster().Save();
  return header;
}

void Job::Suspend(absl::Status why) {
  const Turn turn(turnstile_);
  const absl::MutexLock lock(&mu_);
  suspension_ = std::move(why);
  ++progress_;
  progressed_.SignalAll();
  deadline_.RingWithin(absl::ZeroDuration());
}

absl::Status Job::SuspendFor(const v1::Session* session, absl::Status why) {
  const Turn turn(turnstile_);
  RETURN_IF_ERROR(CheckWriter(session));
  const absl::MutexLock lock(&mu_);
  suspension_ = std::move(why);
  return absl::OkStatus();
}

bool Job::SuspendIfIdle(absl::Status why) {
  const Turn turn(turnstile_, std::try_to_lock);
  const absl::MutexLock lock(&mu_);
  if (!turn || waiters_ > 0 || !coordinator_.round().empty()) return false;
  suspension_ = std::move(why);
  return true;
}

MemoryBudget::Reservation Job::End() {
  deadline_.Stop();
  const Turn turn(turnstile_);
  round_.reset();
  return replica_.Close();
}

absl::Status Job::suspension() const {
  const absl::MutexLock lock(&mu_);
  return suspension_;
}

uint64_t Job::progress() const {
  const absl::MutexLock lock(&mu_);
  return progress_;
}

Cluster::Listener Job::TellOfFollowers(Waiter& waiter) const {
  return committer_->followers().Listen([&waiter](const absl::Status& health) {
    // If this fails, so does the call's own next write.
    waiter.Interject(std::string(health.message())).IgnoreError();
  });
}

absl::Status Job::AwaitProgress(uint64_t seen, bool held_back, Waiter& waiter) {
  while (true) {
    absl::ReleasableMutexLock lock(&mu_);
    ++waiters_;
    bool report = false;
    while (progress_ == seen && suspension_.ok() && !report) {
      report = waiter.Sleep(mu_, progressed_, waiters_);
    }
    --waiters_;
    if (!report) return absl::OkStatus();
    const bool current = reasons_are_current_;
    lock.Release();
    if (!current) Refresh();
    absl::ReleasableMutexLock relock(&mu_);
    const std::string reason = held_back ? laggards_ : awaited_;
    relock.Release();
    RETURN_IF_ERROR(waiter.Tell(reason));
  }
}

void Job::WakeWaiters() {
  const absl::MutexLock lock(&mu_);
  progressed_.SignalAll();
}

// A push that leaves its round open is not shown at once, since that would cost every push as much
// as the whole round.
void Job::Refresh() {
  const Turn turn(turnstile_, std::try_to_lock);
  if (!turn || !round_) return;
  AdvanceClock();
  replica_.Survey();
  UpdateOverview(/*progressed=*/false);
  std::string awaited =
      replica_.header().published() ? "the next version" : coordinator_.DescribeAwaited();
  std::string laggards = coordinator_.DescribeLaggards();
  const absl::MutexLock lock(&mu_);
  awaited_ = std::move(awaited);
  laggards_ = std::move(laggards);
  reasons_are_current_ = true;
}

void Job::UpdateOverview(bool progressed) {
  const std::shared_ptr<const Replica::Summary> now = summary();
  const RemoteReplicas& followers = committer_->followers();
  ModelOverview overview{.memory = now->memory};
  DescribeRun(replica_.header(), coordinator_, overview.status);
  DescribeTensors(*now, followers.figures(), context_.options.shards(), overview.status);
  overview.status.set_diverged(committer_->diverged());
  overview.status.set_problem(std::string(followers.loss().message()));
  const bool finished = overview.status.finished();
  const bool lone = context_.options.alone() && context_.journaling() &&
                    coordinator_.roster().mode().sync().workers() == 1;
  {
    const absl::MutexLock lock(&mu_);
    if (!overviews_.empty() && overviews_.back().first.position == now->receipt.position) {
      overviews_.pop_back();
    }
    overviews_.emplace_back(now->receipt, std::move(overview));
    DropOutdatedOverviews();
    lone_position_ = lone ? replica_.next_position() : 0;
    pace_ = round_->pace();
    reasons_are_current_ = false;
    if (progressed) {
      ++progress_;
      progressed_.SignalAll();
    }
  }
  if (progressed || followers.lost_steps()) on_change_(*now, finished, followers.failed());
}

void Job::DropOutdatedOverviews() {
  while (overviews_.size() > 1 && overviews_[1].first.durable()) overviews_.pop_front();
}

ModelOverview Job::Survey() {
  Refresh();
  const absl::MutexLock lock(&mu_);
  DropOutdatedOverviews();
  ModelOverview overview = overviews_.front().second;
  const absl::Time now = absl::Now();
  if (!overview.status.waiting_for().empty()) overview.waiting = now - pace_.round_since;
  overview.idle = now - pace_.idle_since;
  overview.status.set_idle_seconds(absl::ToDoubleSeconds(overview.idle));
  overview.dropped = pace_.dropped;
  return overview;
}

}  // namespace stepwell::server
