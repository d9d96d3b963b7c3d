#include "server/commit/participant.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/commit/peer_link.h"
#include "server/commit/row_lookup.h"
#include "server/commit/step_fold.h"
#include "server/replica/warm_replicas.h"

namespace stepwell::server {
namespace {

absl::Status LeadIsOlder() {
  return StateLost("it has steps that the lead lacks, so the data directory of shard 0 is older ",
                   "than the cluster; put back the right one");
}

peer::Tidying TidyingOf(const peer::Request::Prune& prune) {
  if (prune.purge()) return peer::TIDYING_PURGE;
  return prune.idle() ? peer::TIDYING_TRIM : peer::TIDYING_UNSPECIFIED;
}

}  // namespace

Participant::Participant(Context& context, const peer::CommitPoint& point)
    : context_(context),
      name_(point.name()),
      folder_(context.volume.Folder(point.model())),
      overview_{.model = name_},
      expiry_(context.scheduler, Scheduler::Lane::kPrompt,
              [this] { ExpireParked(absl::Now() - context_.options.pin_lease); }) {}

uint64_t Participant::generation() const {
  const absl::MutexLock lock(&mu_);
  return generation_;
}

bool Participant::unsaved() const {
  const absl::MutexLock lock(&mu_);
  return applied_ > snapshot_;
}

bool Participant::undecided() const {
  const absl::MutexLock lock(&mu_);
  return expected_ > applied_;
}

void Participant::ExpectChange(uint64_t ticket) {
  const absl::MutexLock lock(&mu_);
  expected_ = ticket;
}

PartOverview Participant::Survey() const {
  const absl::MutexLock lock(&mu_);
  PartOverview overview = overview_;
  if (replica_) overview.memory = replica_->summary()->memory;
  return overview;
}

std::shared_ptr<Replica> Participant::replica() const {
  const absl::MutexLock lock(&mu_);
  return replica_;
}

absl::StatusOr<peer::Response> Participant::Handle(const peer::Request& request) {
  peer::Response response;
  if (request.look_up().record() != 0) {
    RETURN_IF_ERROR(LookUp(request.look_up(), response));
  } else if (request.has_save()) {
    RETURN_IF_ERROR(Save(request.save()));
  } else if (request.has_verify()) {
    const std::string key = storage::ModelFolder::StateKey(request.verify().record());
    RETURN_IF_ERROR(AsLoss(folder_->records().Verify(key), context_));
  } else if (request.has_open()) {
    ASSIGN_OR_RETURN(PinnedTensors pinned, PinRecord(context_, folder_, request.open()));
    Park(readings_, request.ticket(), std::move(pinned));
  } else if (request.has_prune()) {
    RETURN_IF_ERROR(Prune(request));
    RETURN_IF_ERROR(folder_->Replicate(TidyingOf(request.prune())));
  } else if (request.has_hold()) {
    RETURN_IF_ERROR(held_records_.Hold(request.hold(), response));
  } else if (request.has_read_file()) {
    RETURN_IF_ERROR(held_records_.ReadFile(request.read_file(), response));
  } else {
    RETURN_IF_ERROR(HandleInSequence(request, response));
  }
  return response;
}

absl::Status Participant::HandleInSequence(const peer::Request& request, peer::Response& response) {
  // This comes before the turn, since the turn's holder may be waiting for a capture to let go of
  // its rows.
  images_.DropBefore(request.ticket(), request.point().capture());
  const Turnstile::Turn turn(turnstile_);
  if (removed_) return Unavailable("the model was deleted");
  // A change that the lead gave up on could otherwise displace the one that it goes on to commit.
  if (request.ticket() <= last_request_)
    return Unavailable("the request arrived after a newer one, and was ignored");
  last_request_ = request.ticket();
  if (request.has_unload()) {
    Unload();
    return absl::OkStatus();
  }
  if (request.has_load()) {
    const std::shared_ptr<Replica> loaded = replica();
    if (loaded && loaded->header().timeline() == request.point().timeline())
      return absl::OkStatus();
    // Whether a warm replica can be used depends on the decision, which the next request brings.
    return context_.warm->Has(folder_->id()) ? absl::OkStatus() : Recover(request.point());
  }
  if (const auto& count = request.count_oldest(); request.has_count_oldest()) {
    const std::shared_ptr<Replica> own = replica();
    if (!own || !own->IsPrepared(count.ticket())) return Unavailable("it has lost the change");
    own->tables().CountOldest(count.rows(), *response.mutable_oldest());
  } else {
    RETURN_IF_ERROR(CatchUp(request.point()));
    RETURN_IF_ERROR(Receive(request.chunks()));
    RETURN_IF_ERROR(Act(request, response));
  }
  const std::shared_ptr<const Replica::Summary> now = replica()->Survey();
  *response.mutable_tables() = {now->tables.begin(), now->tables.end()};
  response.set_memory_bytes(now->memory.total());
  response.set_diverged(now->diverged);
  return absl::OkStatus();
}

absl::Status Participant::Act(const peer::Request& request, peer::Response& response) {
  const std::shared_ptr<Replica> own = replica();
  if (Prepares(request)) {
    const absl::Status prepared = Prepare(request, response);
    chunks_.clear();
    if (!prepared.ok()) own->Abort();
    RETURN_IF_ERROR(prepared);
  } else if (request.has_prepare_upload()) {
    ASSIGN_OR_RETURN(const TensorListRef tensors,
                     TensorList::Create(request.prepare_upload().uploaded().tensors()));
    RETURN_IF_ERROR(own->Reserve(*tensors));
  } else if (request.has_reserve_version()) {
    RETURN_IF_ERROR(own->ReserveForVersion(request.reserve_version()));
  } else if (request.has_look_up()) {
    RETURN_IF_ERROR(LookUp(request.look_up(), response));
  } else if (request.has_pin()) {
    ASSIGN_OR_RETURN(PinnedTensors pinned, own->Pin(request.pin().claim()));
    Park(readings_, request.ticket(), std::move(pinned));
    const absl::MutexLock lock(&mu_);
    ++pins_;
    caught_up_.SignalAll();
  } else if (request.has_capture()) {
    images_.ExpireBefore(absl::InfiniteFuture());  // The lead writes one record at a time.
    ASSIGN_OR_RETURN(Image image, own->Capture(request.capture().purge()));
    Park(images_, request.ticket(), std::move(image));
  } else if (!request.has_catch_up()) {
    return Unavailable("it does not know this request; run the same release on every server");
  }
  return absl::OkStatus();
}

absl::Status Participant::CatchUp(const peer::CommitPoint& point) {
  const uint64_t ticket = point.decision().ticket();
  // Whether the replica is at the point, once it has applied a change that the point names.
  const auto reach = [&]() -> absl::StatusOr<bool> {
    const std::shared_ptr<Replica> own = replica();
    if (!own || own->header().timeline() != point.timeline()) return false;
    if (own->IsPrepared(ticket)) {
      if (point.snapshot() != 0) context_.Pass(Point::kCommitted);
      RETURN_IF_ERROR(own->Apply(point.decision()).status());
      decision_logged_ = false;
      if (point.snapshot() != 0) context_.Pass(Point::kApplied);
    }
    // Check for an older lead now. A recovery could hide it, since the log may lack the latest
    // decision.
    if (own->header().ticket() > ticket && context_.journaling() && !own->has_unlogged_rows()) {
      return LeadIsOlder();
    }
    return own->header().ticket() == ticket;
  };
  const auto recover = [&]() -> absl::Status {
    RETURN_IF_ERROR(Recover(point));
    ASSIGN_OR_RETURN(const bool reached, reach());
    if (reached) return absl::OkStatus();
    if (replica()->header().ticket() > ticket) return LeadIsOlder();
    if (point.snapshot() == 0) return Unavailable("it restarted while the model was being created");
    if (!context_.journaling()) return RolledBack("it restarted, and lost the latest steps");
    return StateLost("it lacks steps that it voted for, so its data directory is older than the ",
                     "cluster; put back the right one");
  };
  ASSIGN_OR_RETURN(const bool reached, reach());
  if (!reached) {
    std::string wanted = point.SerializeAsString();
    if (!why_unreachable_.ok() && wanted == unreachable_) return why_unreachable_;
    const absl::Status status = recover();
    if (status.code() == StateLost.code || status.code() == RolledBack.code) {
      unreachable_ = std::move(wanted);
      why_unreachable_ = status;
    }
    RETURN_IF_ERROR(status);
  }
  const absl::MutexLock lock(&mu_);
  replica_->SetSlots(point.slots());
  if (std::exchange(generation_, point.generation()) != point.generation()) inbox_.Clear();
  if (std::exchange(applied_, ticket) != ticket) caught_up_.SignalAll();
  snapshot_ = point.snapshot();
  return absl::OkStatus();
}

// Loads the replica again, after a restart of this server, a restore or a rollback.
absl::Status Participant::Recover(const peer::CommitPoint& point) {
  MemoryBudget::Reservation memory = Unload();
  std::unique_ptr<Replica> recovered;
  if (point.snapshot() == 0) {
    stored::ModelHeader header;
    header.set_id(point.model());
    recovered = std::make_unique<Replica>(context_, folder_, std::move(header));
  } else {
    ASSIGN_OR_RETURN(recovered, TakeWarm(point));
    if (!recovered) {
      ASSIGN_OR_RETURN(recovered,
                       Replica::Load(context_, folder_, point.snapshot(), std::move(memory)));
    }
    RETURN_IF_ERROR(recovered->Replay(point.timeline(), [](const stored::LogEntry&) {}));
    spdlog::info("loaded this shard of model {}", Quoted(name_));
  }
  const absl::MutexLock lock(&mu_);
  replica_ = std::move(recovered);
  timeline_ = point.timeline();
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Replica>> Participant::TakeWarm(const peer::CommitPoint& point) {
  std::optional<WarmReplica> warm = context_.warm->Take(folder_->id());
  const uint64_t ticket = point.decision().ticket();
  if (!warm || warm->replica->header().timeline() != point.timeline() ||
      (warm->replica->header().ticket() != ticket && !warm->replica->IsPrepared(ticket))) {
    return nullptr;
  }
  ASSIGN_OR_RETURN(const auto snapshot, DescribeRecord(context_, *folder_, point.snapshot()));
  warm->replica->Rebase(snapshot.model());
  return std::move(warm->replica);
}

MemoryBudget::Reservation Participant::Unload() {
  chunks_.clear();
  chunk_requests_ = 0;
  decision_logged_ = true;
  images_.ExpireBefore(absl::InfiniteFuture());
  absl::ReleasableMutexLock lock(&mu_);
  const std::shared_ptr<Replica> leaving = std::exchange(replica_, nullptr);
  generation_ = applied_ = 0;
  inbox_.Clear();
  lock.Release();
  return leaving ? leaving->Close() : MemoryBudget::Reservation(context_.workspace.budget);
}

absl::Status Participant::Receive(const peer::Request::Chunks& chunks) {
  if (chunks.earlier() == 0) {
    // The lead has gone on without deciding what was prepared or arriving, so it never will.
    chunks_.clear();
    replica()->Abort();
  } else if (chunks.earlier() != chunk_requests_) {
    return Unavailable("it has missed a part of the change");
  }
  chunk_requests_ = chunks.earlier() + 1;
  for (const std::string& bytes : chunks.chunks()) {
    if (bytes.empty()) return InvalidArgument("a request has an empty chunk");
    const BufferRef& chunk = chunks_.emplace_back(context_.workspace.device.Allocate(bytes.size()));
    std::memcpy(chunk->bytes().data(), bytes.data(), bytes.size());
  }
  return absl::OkStatus();
}

absl::Status Participant::Prepare(const peer::Request& request, peer::Response& vote) {
  const absl::Time start = absl::Now();
  const std::shared_ptr<Replica> own = replica();
  stored::LogEntry entry;
  entry.set_ticket(request.ticket());
  FoldedRows rows;
  if (request.has_prepare_step()) {
    ASSIGN_OR_RETURN(rows, FoldPushes(request.prepare_step(), *entry.mutable_stepped(), vote));
  } else if (request.has_prepare_rows()) {
    *entry.mutable_rows_written() = request.prepare_rows();
  } else if (request.has_prepare_version()) {
    *entry.mutable_published() = request.prepare_version();
  } else {
    *entry.mutable_uploaded() = request.prepare_upload().uploaded();
    ASSIGN_OR_RETURN(const auto ties, own->SurveyAdoption(entry.uploaded()));
    vote.mutable_digests()->Add(ties.begin(), ties.end());
  }
  RETURN_IF_ERROR(own->Prepare(std::move(entry), std::exchange(chunks_, {}),
                               Replica::Syncing::kAtOnce, std::move(rows.batches)));
  *vote.mutable_bounded_rows() = own->tables().PlannedRows();
  decision_logged_ = true;
  if (!request.has_prepare_step()) return absl::OkStatus();
  context_.Pass(Point::kPrepared);

  const absl::MutexLock lock(&mu_);
  overview_.step = request.prepare_step().stepped().outcome().step();
  stepped_.clear();
  for (const auto& member : request.prepare_step().members())
    stepped_[member.session()] = member.sequence();
  stepped_ticket_ = request.ticket();
  ++overview_.votes;
  overview_.preparing += absl::Now() - start;
  return absl::OkStatus();
}

absl::StatusOr<FoldedRows> Participant::FoldPushes(const peer::Request::PrepareStep& step,
                                                   stored::Stepped& stepped, peer::Response& vote) {
  const TensorListRef tensors = replica()->summary()->tensors;
  std::vector<std::unique_ptr<StagedValues>> pushes;
  std::vector<Contribution> contributions;
  auto forwarded = chunks_.begin();
  for (const peer::Request::PrepareStep::Member& member : step.members()) {
    std::unique_ptr<StagedValues>& push = pushes.emplace_back();
    if (!member.empty()) {
      const absl::MutexLock lock(&mu_);
      ASSIGN_OR_RETURN(push, inbox_.Take(member));
    }
    for (uint32_t left = member.forwarded(); left > 0; --left) {
      if (!push || forwarded == chunks_.end())
        return InvalidArgument("the lead sent fewer forwarded rows than the step lists");
      ASSIGN_OR_RETURN(const RowBatch rows, RowBatch::Parse(std::move(*forwarded++)));
      push->rows().AddForwarded(rows);
    }
    contributions.push_back(
        {push.get(), member.weight(), member.scale(), member.counts(), member.complete()});
    vote.add_digests(push ? push->Digest(*tensors) : 0);
  }
  stepped = step.stepped();
  ASSIGN_OR_RETURN(FoldedStep folded, FoldStep(*tensors, contributions, step.unanimous(),
                                               context_.workspace, stepped));
  const std::vector<double>& sums = folded.dense.sums_of_squares;
  vote.mutable_sums_of_squares()->Add(sums.begin(), sums.end());
  for (const uint32_t table : stepped.tables()) {
    vote.add_row_sums(folded.rows.sums_of_squares[table].Serialize());
  }
  if (step.touched()) AddTouched(folded.rows, *vote.mutable_touched());
  chunks_ = std::move(folded.dense.chunks);
  return std::move(folded.rows);
}

absl::Status Participant::LookUp(const peer::Request::LookUp& look_up, peer::Response& response) {
  ASSIGN_OR_RETURN(const auto ids, RowBatch::Copy(context_.workspace.device, look_up.ids()));
  const v1::Rows::Form form = FormOfLookUp(look_up.records());
  std::vector<RowBatch> found;
  if (look_up.record() == 0) {
    ASSIGN_OR_RETURN(RowReaders::Found live, replica()->LookUp(RequestsFor(ids), {.form = form}));
    found = std::move(live.batches);
  } else {
    ASSIGN_OR_RETURN(const auto record, record_tables_.Open(look_up.record()));
    ASSIGN_OR_RETURN(found, record->LookUp(RequestsFor(ids), form));
  }
  for (const RowBatch& rows : found) {
    response.add_rows(rows.buffer()->bytes().data(), rows.buffer()->size());
  }
  return absl::OkStatus();
}

absl::Status Participant::Save(const peer::Request::Save& save) {
  ASSIGN_OR_RETURN(Image image, images_.Collect(save.capture()));
  if (save.checkpoint()) RETURN_IF_ERROR(context_.disk.CheckRoom(image.bytes, "a checkpoint"));
  {
    const absl::MutexLock lock(&mu_);
    snapshot_room_.reset();
  }
  DiskBudget::Reservation room = context_.disk.ReserveForSnapshot(image.bytes);
  RETURN_IF_ERROR(SaveRecord(*folder_, save.capture(), std::move(image)));
  RETURN_IF_ERROR(folder_->Replicate());
  context_.Pass(Point::kSaved);
  const absl::MutexLock lock(&mu_);
  snapshot_room_ = std::move(room);
  return absl::OkStatus();
}

absl::Status Participant::Prune(const peer::Request& request) {
  const peer::CommitPoint& point = request.point();
  absl::ReleasableMutexLock lock(&mu_);
  if (generation_ == point.generation()) {
    inbox_.Prune(request.prune());
    snapshot_ = std::max(snapshot_, point.snapshot());
  }
  const DiskBudget::Reservation room = std::move(snapshot_room_);
  const std::shared_ptr<storage::Log> log =
      replica_ && timeline_ == point.timeline() ? replica_->log() : nullptr;
  lock.Release();

  // A record that the lead has had written since it sent this has a later number.
  ASSIGN_OR_RETURN(const std::vector<uint64_t> records, folder_->ListStates());
  for (const uint64_t record : records) {
    if (record > request.ticket() || std::ranges::count(request.prune().records(), record) > 0) {
      continue;
    }
    record_tables_.Close();
    RETURN_IF_ERROR(folder_->records().Remove(storage::ModelFolder::StateKey(record)));
  }
  RETURN_IF_ERROR(folder_->RemoveLogsBefore(point.timeline()));
  if (!log) return absl::OkStatus();  // Its next recovery truncates it.
  ASSIGN_OR_RETURN(const auto snapshot, DescribeRecord(context_, *folder_, point.snapshot()));
  if (snapshot.model().timeline() != point.timeline()) return absl::OkStatus();
  RETURN_IF_ERROR(log->Truncate(snapshot.model().log_position()));
  if (request.prune().purge()) return log->Purge();
  if (request.prune().idle() || context_.disk.IsShort()) log->DropSpareFiles();
  return absl::OkStatus();
}

template <typename Pinned>
void Participant::Park(Parking<Pinned>& parking, uint64_t ticket, Pinned pinned) {
  parking.Park(ticket, std::move(pinned));
  expiry_.RingWithin(context_.options.pin_lease);
}

void Participant::ExpireParked(absl::Time cutoff) {
  const bool readings_left = readings_.ExpireBefore(cutoff);
  if (images_.ExpireBefore(cutoff) || readings_left) {
    expiry_.RingWithin(context_.options.pin_lease / 8);
  }
}

std::unique_ptr<StagedValues> Participant::BeginPush(const v1::Session& session) {
  const absl::MutexLock lock(&mu_);
  if (!replica_ || generation_ != session.generation()) return nullptr;
  return std::make_unique<StagedValues>(replica_->summary()->tensors, StagedValues::Purpose::kPush,
                                        context_.workspace);
}

void Participant::Stage(const v1::Session& session, uint64_t sequence,
                        std::unique_ptr<StagedValues> values) {
  const absl::MutexLock lock(&mu_);
  if (generation_ != session.generation()) return;
  inbox_.Put(session, sequence, std::move(values));
  context_.Pass(Point::kStaged);
}

absl::StatusOr<PinnedTensors> Participant::Fetch(const peer::Claim& claim) {
  if (claim.pin() != 0) return readings_.Collect(claim.pin());
  const std::shared_ptr<Replica> own = replica();
  return own ? own->Pin(claim) : Unavailable("this shard has not loaded the model");
}

uint64_t Participant::pins() const {
  const absl::MutexLock lock(&mu_);
  return pins_;
}

absl::StatusOr<Reading> Participant::AnswerAhead(const v1::Session& session, Ahead ahead,
                                                 absl::FunctionRef<absl::Status()> check_open) {
  while (ahead.claim.state() == 0) {
    RETURN_IF_ERROR(check_open());
    const absl::MutexLock lock(&mu_);
    const auto member = stepped_.find(session.id());
    if (member != stepped_.end() && member->second == ahead.sequence &&
        applied_ >= stepped_ticket_) {
      ahead.claim.set_state(applied_);
    } else if (pins_ != ahead.pins || generation_ != session.generation()) {
      return Reading();
    } else {
      caught_up_.WaitWithTimeout(&mu_, absl::Seconds(1));
    }
  }
  ahead.claim.set_model(folder_->id());
  absl::StatusOr<PinnedTensors> part = Fetch(ahead.claim);
  if (!part.ok()) return Reading();
  Reading reading{.tensors = *std::move(part)};
  reading.header.set_first_tensor(reading.tensors.list->size());
  reading.header.set_claim(ahead.claim.SerializeAsString());
  return reading;
}

absl::StatusOr<Reading> Participant::LookUp(const v1::LookupRequest& request,
                                            const RowQuery& query) {
  absl::ReleasableMutexLock lock(&mu_);
  const std::shared_ptr<Replica> own = replica_;
  const uint64_t generation = generation_;
  lock.Release();
  if (!own || generation == 0) return Unavailable("this shard has not loaded the model");
  return own->LookUp(request, query, generation);
}

bool Participant::GiveUpCaches() {
  const std::shared_ptr<Replica> own = replica();
  return own && own->GiveUpCaches();
}

absl::Status Participant::LogDecision() {
  const Turnstile::Turn turn(turnstile_);
  if (std::exchange(decision_logged_, true)) return absl::OkStatus();
  return replica()->LogDecision(replica()->decision());
}

absl::Status Participant::Remove() {
  ExpireParked(absl::InfiniteFuture());
  const Turnstile::Turn turn(turnstile_);
  removed_ = true;
  Unload();
  record_tables_.Close();
  return folder_->RemoveAll();
}

}  // namespace stepwell::server
