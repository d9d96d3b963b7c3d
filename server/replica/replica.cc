#include "server/replica/replica.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "base/check.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "server/optim/optimizers.h"
#include "server/partition/adoption.h"
#include "server/replica/header_change.h"
#include "server/tables/shortages.h"

namespace stepwell::server {
namespace {

absl::Status Closed() { return Unavailable("the model is leaving memory"); }

}  // namespace

Replica::Replica(Context& context, std::shared_ptr<storage::ModelFolder> folder,
                 stored::ModelHeader header)
    : context_(context),
      folder_(std::move(folder)),
      header_(std::move(header)),
      recorded_position_(header_.log_position()),
      log_position_(header_.log_position()),
      slots_(SlotsPerParameter(header_.hyperparameters())),
      history_(context.workspace.delta_bases),
      tables_(context.workspace.rows, folder_->records()) {
  decision_.set_ticket(header_.ticket());
  const absl::MutexLock dense_lock(&dense_mu_);
  const absl::MutexLock rows_lock(&rows_mu_);
  dense_.emplace(context.workspace, context.options.pin_lease,
                 header_.name().empty() ? absl::StrCat("model #", header_.id()) : header_.name());
  UpdateSummary();
  ShowRows();
}

Replica::~Replica() { Close(); }

size_t Replica::SlotsPerParameter(const v1::Hyperparameters& hyperparameters) {
  const auto count = [](const v1::Optimizer& config) -> size_t {
    const auto optimizer = optim::MakeOptimizer(config);
    return optimizer.ok() ? (*optimizer)->slots(/*rank=*/1).size() : 0;
  };
  size_t most = count(hyperparameters.optimizer());
  for (const v1::Group& group : hyperparameters.groups()) {
    // A group of another kind may have only tables. If not, its first step reserves the rest.
    if (group.optimizer().kind_case() != hyperparameters.optimizer().kind_case()) continue;
    most = std::max(most, count(group.optimizer()));
  }
  return most;
}

absl::StatusOr<std::unique_ptr<Replica>> Replica::Load(Context& context,
                                                       std::shared_ptr<storage::ModelFolder> folder,
                                                       uint64_t record,
                                                       MemoryBudget::Reservation memory) {
  const std::string key = storage::ModelFolder::StateKey(record);
  const auto loaded = folder->records().Load(key, [&](const v1::Tensor& tensor) -> Device& {
    return DeviceOf(tensor, context.workspace);
  });
  RETURN_IF_ERROR(AsLoss(loaded.status(), context));
  auto replica = std::make_unique<Replica>(context, std::move(folder), loaded->manifest.model());
  {
    const absl::MutexLock lock(&replica->dense_mu_);
    replica->dense_->AdoptReservation(std::move(memory));
  }
  RETURN_IF_ERROR(replica->Install(key, *loaded));
  return replica;
}

absl::Status Replica::Install(const std::string& key, const storage::LoadedRecord& record) {
  const absl::MutexLock dense_lock(&dense_mu_);
  const absl::MutexLock rows_lock(&rows_mu_);
  ASSIGN_OR_RETURN(const TensorListRef list, TensorList::Create(record.manifest.tensors()));
  RETURN_IF_ERROR(dense_->PrepareInstall(*list, header_.promised_slots()));
  std::vector<BufferRef> chunks(list->first_chunk(list->size()));
  ASSIGN_OR_RETURN(const auto room, context_.workspace.disk.Reserve(ChunksOnDisk(*list)));
  for (BufferRef& chunk : chunks) {
    ASSIGN_OR_RETURN(chunk, record.chunks->Next());
  }
  dense_->Install(*list, std::move(chunks), header_.promised_slots(), header_.rounds().step());
  dense_->KeepVersions(record.manifest);
  const uint64_t limit = context_.workspace.budget.limit();
  RETURN_IF_ERROR(
      tables_.Open(key, record.manifest, limit - std::min(limit, dense_->memory().total())));
  UpdateSummary();
  ShowRows();
  return absl::OkStatus();
}

bool Replica::Enter(uint64_t timeline) {
  if (header_.timeline() == timeline) return false;
  header_.set_timeline(timeline);
  recorded_position_ = log_position_ = 0;
  return true;
}

absl::Status Replica::Replay(uint64_t timeline, OnApplied on_applied) {
  const bool branches = Enter(timeline);
  auto opened = folder_->OpenLog(timeline, recorded_position_);
  if (absl::IsNotFound(opened.status()) && branches && context_.options.shard > 0) {
    opened = folder_->CreateLog(timeline);
  }
  RETURN_IF_ERROR(AsLoss(opened.status(), context_));
  RETURN_IF_ERROR(Follow(**opened, timeline, on_applied,
                         [](const stored::Captured& /*captured*/) { return absl::OkStatus(); }));
  if (!pending_) Abort();
  {
    const absl::MutexLock rows_lock(&rows_mu_);
    tables_.EndRecovery();
  }
  return OpenWriter(*std::move(opened));
}

absl::Status Replica::OpenWriter(std::shared_ptr<storage::Log> log) {
  auto writer = std::make_shared<LogWriter>(context_, folder_, header_.timeline(), std::move(log));
  // The model may have left memory with frames that no standby had yet.
  RETURN_IF_ERROR(writer->AwaitDurable(log_position_));
  const absl::MutexLock lock(&summary_mu_);
  log_writer_ = std::move(writer);
  return absl::OkStatus();
}

void Replica::Rebase(const stored::ModelHeader& snapshot) {
  recorded_position_ = snapshot.timeline() == header_.timeline() ? snapshot.log_position() : 0;
  // The changes since that record were not counted, so assume that there are some. An extra
  // snapshot does no harm.
  changes_ = 1;
  logged_bytes_ = 0;
  Survey();
}

absl::Status Replica::Follow(storage::Log& log, uint64_t timeline, OnApplied on_applied,
                             OnCaptured on_captured) {
  Enter(timeline);
  const auto apply = [&](const stored::Decision& decision) {
    ASSIGN_OR_RETURN(const stored::LogEntry applied, Apply(decision));
    on_applied(applied);
    return absl::OkStatus();
  };
  const auto replay = [&](storage::Log::Frame frame, storage::Log::LoadChunks load) {
    const stored::LogEntry& entry = frame.entry;
    if (IsPrepared(entry.decision().ticket())) RETURN_IF_ERROR(apply(entry.decision()));
    if (pending_) Abort();  // Before the next chunks are read, so that one gradient has room.
    ASSIGN_OR_RETURN(std::vector<BufferRef> chunks, load(context_.workspace.device));
    log_position_ = frame.position;
    CountFrame(entry, chunks);
    if (entry.has_captured()) return on_captured(entry.captured());
    // A change is good only on the state that it was prepared on.
    if (entry.kind_case() == stored::LogEntry::KIND_NOT_SET ||
        (entry.prepared() && entry.decision().ticket() != header_.ticket())) {
      return absl::OkStatus();
    }
    const stored::Stepped& stepped = entry.stepped();
    // A follower that has had no step yet does not know where an imported model started.
    if (entry.has_stepped() && context_.options.shard == 0 &&
        stepped.outcome().step() != header_.rounds().step() + (stepped.between_steps() ? 0 : 1)) {
      return StateLost("log frame ", frame.position, " does not follow step ",
                       header_.rounds().step());
    }
    const bool prepared = entry.prepared();
    RETURN_IF_ERROR(PrepareInMemory(std::move(frame.entry), std::move(chunks)));
    return prepared ? absl::OkStatus() : apply({});
  };
  return log.Read(log_position_, replay);
}

stored::Rounds Replica::TakeRounds() {
  const absl::MutexLock lock(&dense_mu_);
  stored::Rounds rounds = std::exchange(*header_.mutable_rounds(), {});
  header_.mutable_rounds()->set_step(rounds.step());
  return rounds;
}

absl::Status Replica::MakingRoom(absl::FunctionRef<absl::Status(DensePartition&)> reserve) {
  const auto attempt = [&] {
    const absl::MutexLock lock(&dense_mu_);
    pinned_since_prepare_ = false;
    return reserve(*dense_);
  };
  absl::Status status = attempt();
  return IsShortOfMemory(status) && GiveUpCaches() ? attempt() : status;
}

absl::Status Replica::Reserve(const TensorList& upload) {
  return MakingRoom([&](DensePartition& dense) { return dense.PrepareInstall(upload, slots_); });
}

absl::Status Replica::ReserveAtLeast(uint64_t bytes) {
  return MakingRoom([&](DensePartition& dense) { return dense.ReserveAtLeast(bytes); });
}

absl::Status Replica::ReserveForVersion(uint64_t bytes) {
  return MakingRoom([&](DensePartition& dense) { return dense.ReserveForVersion(bytes, 0); });
}

absl::StatusOr<std::vector<uint64_t>> Replica::SurveyAdoption(const stored::Uploaded& adoption) {
  const absl::MutexLock lock(&dense_mu_);
  return server::SurveyAdoption(*dense_, adoption);
}

absl::Status Replica::PrepareInMemory(stored::LogEntry entry, std::vector<BufferRef> chunks,
                                      std::vector<RowBatch> rows) {
  if (pending_) Abort();
  Change& change =
      pending_.emplace(std::move(entry), std::move(chunks), slots_, std::move(rows)).change;
  absl::Status status =
      MakingRoom([&](DensePartition& dense) { return change.Prepare(dense, context_.workspace); });
  if (status.ok()) {
    const absl::MutexLock lock(&rows_mu_);
    tables_.RevokePinsIdleSince(absl::Now() - context_.options.pin_lease);
    SettleRows();
    status = change.Prepare(tables_, context_.workspace);
    rows_free_ = false;
  }
  if (!status.ok()) Abort();
  return status;
}

absl::Status Replica::Prepare(stored::LogEntry entry, std::vector<BufferRef> chunks,
                              Syncing syncing, std::vector<RowBatch> rows) {
  const bool logged = log() && (context_.journaling() || entry.has_rolled_back()) &&
                      !entry.rows_written().unlogged();
  DiskBudget::Reservation room;
  if (logged && !chunks.empty()) {
    // New tensors take room again in the next snapshot.
    ASSIGN_OR_RETURN(room, entry.has_uploaded() || !entry.published().tensors().empty()
                               ? context_.disk.Reserve(2 * SizeOfChunks(chunks), "the new tensors")
                               : context_.disk.Reserve(SizeOfChunks(chunks), "this step"));
  }
  if (entry.ticket() != 0) {
    entry.set_prepared(true);
    *entry.mutable_decision() = decision_;
  }
  RETURN_IF_ERROR(PrepareInMemory(std::move(entry), std::move(chunks), std::move(rows)));
  absl::Status status =
      logged ? Append(pending_->entry, pending_->change.chunks(), syncing) : absl::OkStatus();
  if (!status.ok()) Abort();
  return status;
}

absl::Status Replica::LogDecision(const stored::Decision& decision) {
  const bool unlogged = IsPrepared(decision.ticket()) ? pending_->entry.rows_written().unlogged()
                                                      : has_unlogged_rows();
  if (!log() || !context_.journaling() || unlogged) return absl::OkStatus();
  stored::LogEntry entry;
  *entry.mutable_decision() = decision;
  return Append(entry, {});
}

absl::Status Replica::LogCapture() {
  stored::LogEntry entry;
  *entry.mutable_decision() = decision_;
  entry.mutable_captured()->set_unlogged(has_unlogged_rows_);
  const absl::Status logged = Append(entry, {});
  // The snapshot may be what frees the disk, and a standby then only misses one comparison.
  return absl::IsResourceExhausted(logged) && !has_unlogged_rows_ ? absl::OkStatus() : logged;
}

absl::Status Replica::Append(const stored::LogEntry& entry, std::span<const BufferRef> chunks,
                             Syncing syncing) {
  const std::shared_ptr<LogWriter> writer = log_writer();
  const bool large = SizeOfChunks(chunks) >= LogWriter::kLargeFrameBytes;
  // A value that is set becomes the model's own memory, which a step would change under the log.
  const auto is_parameter = [this](uint32_t index) {
    return (*summary()->tensors)[index].role() == v1::ROLE_PARAMETER;
  };
  const bool later = (syncing == Syncing::kLater || (syncing == Syncing::kLaterIfLarge && large)) &&
                     std::ranges::none_of(entry.stepped().set(), is_parameter);
  ASSIGN_OR_RETURN(log_position_,
                   later ? writer->Add(entry, chunks) : writer->Append(entry, chunks));
  if (later) pending_->receipt = {writer, log_position_};
  CountFrame(entry, chunks);
  return absl::OkStatus();
}

absl::Status Replica::AwaitBacklog() {
  // Only one gradient has memory reserved for it.
  const uint64_t most = std::min(uint64_t{32} << 20, context_.workspace.budget.limit() / 32);
  const Receipt receipt = summary()->receipt;
  return receipt.durable() || log()->unsynced_bytes() <= most ? absl::OkStatus() : receipt.Await();
}

void Replica::CountFrame(const stored::LogEntry& entry, std::span<const BufferRef> chunks) {
  logged_bytes_ += entry.ByteSizeLong() + SizeOfChunks(chunks);
}

void Replica::CountBlob(uint64_t bytes) {
  logged_bytes_ += bytes;
  Survey();
}

absl::StatusOr<stored::LogEntry> Replica::Apply(const stored::Decision& decision) {
  STEPWELL_CHECK(pending_.has_value());
  stored::LogEntry& entry = pending_->entry;
  if (entry.prepared() && entry.has_stepped()) {
    stored::Stepped& step = *entry.mutable_stepped();
    if (!decision.clip_scales().empty() &&
        decision.clip_scales_size() != step.tensors_size() + step.tables_size()) {
      return StateLost("a decision does not fit the step that it names");
    }
    *step.mutable_clip_scales() = decision.clip_scales();
    step.mutable_outcome()->set_grad_norm(decision.grad_norm());
  }
  Cutoffs cutoffs = decision.cutoffs();
  if (!entry.prepared()) cutoffs = tables_.ChooseCutoffs(tables_.Excess({}), {}).value();
  if (entry.ticket() != 0) {
    *decision_.mutable_cutoffs() = cutoffs;
    decision_.set_ticket(entry.ticket());
    *decision_.mutable_clip_scales() = entry.stepped().clip_scales();
    decision_.set_grad_norm(entry.stepped().outcome().grad_norm());
  }

  const absl::MutexLock dense_lock(&dense_mu_);
  if (pinned_since_prepare_ && entry.has_stepped()) {
    STEPWELL_CHECK(pending_->change.Prepare(*dense_, context_.workspace).ok());
  }
  const absl::MutexLock rows_lock(&rows_mu_);
  const TensorListRef before = dense_->tensors();
  readers_.BeginChange();
  if (!pending_->change.Apply(*dense_, tables_, cutoffs,
                              StepAfter(entry, header_.rounds().step()))) {
    header_.set_diverged(true);
  }
  history_.NoteChange(header_.rounds().step());
  const uint64_t revision = header_.revision();
  ApplyToHeader(entry, *before, *dense_->tensors(), header_);
  if (header_.revision() != revision) history_.Clear();
  if (entry.opened().has_hyperparameters()) slots_ = SlotsPerParameter(header_.hyperparameters());
  has_unlogged_rows_ = entry.rows_written().unlogged();
  if (pending_->receipt.writer) receipt_ = std::move(pending_->receipt);
  narrowed_.reset();
  ++changes_;
  rows_free_ = true;
  UpdateSummary();
  ShowRows();
  if (entry.has_rows_written()) {  // The write is durable, and may have freed much memory.
    SettleRows();
    UpdateSummary();
  }
  stored::LogEntry applied = std::move(entry);
  pending_.reset();
  return applied;
}

void Replica::Abort() {
  pending_.reset();
  const absl::MutexLock dense_lock(&dense_mu_);
  const absl::MutexLock rows_lock(&rows_mu_);
  rows_free_ = true;
  SettleRows();
  dense_->ReleaseSurplus();
  UpdateSummary();
}

void Replica::SettleRows() {
  readers_.Settle();
  tables_.Settle();
}

void Replica::ShowRows() {
  const std::shared_ptr<const Summary> now = summary();
  // A follower never learns when a write of unlogged rows has been committed, so it leaves that
  // check to the lead.
  readers_.Show({now->version, header_.ticket(), now->receipt,
                 /*committed=*/!has_unlogged_rows_ || context_.options.shard > 0});
}

void Replica::NoteSnapshot() {
  if (has_unlogged_rows_.exchange(false)) ShowRows();
}

absl::StatusOr<Image> Replica::Capture(bool purge) {
  RETURN_IF_ERROR(context_.volume.health());  // The log may have more than this state does.
  RETURN_IF_ERROR(summary()->receipt.Await());
  if (!log()) {
    ASSIGN_OR_RETURN(std::shared_ptr<storage::Log> created, folder_->CreateLog(header_.timeline()));
    stored::LogEntry entry;
    entry.mutable_created();
    ASSIGN_OR_RETURN(log_position_, created->Append(context_.volume.term(), entry, {}));
    RETURN_IF_ERROR(OpenWriter(std::move(created)));
  } else if (context_.volume.mirrored()) {
    RETURN_IF_ERROR(LogCapture());
  }
  log()->Cut();

  const absl::MutexLock dense_lock(&dense_mu_);
  const absl::MutexLock rows_lock(&rows_mu_);
  SettleRows();
  PinnedTensors pinned = dense_->PinWithState(Holder::kServer, &tables_);
  Image image{.chunks = std::move(pinned.chunks), .rows = tables_.Capture(purge)};
  image.changes = changes_;
  image.logged_bytes = logged_bytes_;
  image.bytes = dense_->state_bytes() + image.rows->bytes();
  *image.manifest.mutable_tensors() = {pinned.list->all().begin(), pinned.list->all().end()};
  for (const uint64_t version : dense_->Versions()) image.manifest.add_versions(version);
  stored::ModelHeader& header = *image.manifest.mutable_model() = header_;
  header.set_log_position(log_position_);
  header.set_promised_slots(dense_->PromisedSlots());
  return image;
}

MemoryBudget::Reservation Replica::Close() {
  pending_.reset();
  if (const std::shared_ptr<storage::Log> own = log()) own->Close();
  const absl::MutexLock dense_lock(&dense_mu_);
  const absl::MutexLock rows_lock(&rows_mu_);
  if (!dense_) return MemoryBudget::Reservation(context_.workspace.budget);
  MemoryBudget::Reservation memory = dense_->TakeReservation();
  readers_.Close();
  tables_.Clear();
  history_.Clear();
  dense_.reset();
  rows_free_ = true;
  context_.disk.SetNextSnapshot(folder_->id(), 0);
  const absl::MutexLock lock(&summary_mu_);
  log_writer_.reset();
  return memory;
}

void Replica::UpdateSummary() {
  auto summary = std::make_shared<Summary>(Summary{.tensors = dense_->tensors(),
                                                   .diverged = header_.diverged(),
                                                   .published = header_.published(),
                                                   .memory = dense_->memory(),
                                                   .value_bytes = dense_->value_bytes(),
                                                   .state_bytes = dense_->state_bytes(),
                                                   .tables = tables_.Status(),
                                                   .changes = changes_,
                                                   .logged_bytes = logged_bytes_,
                                                   .receipt = receipt_});
  summary->memory.tables = tables_.memory_bytes();
  summary->version = VersionOf(header_, *summary->tensors);
  const absl::MutexLock lock(&summary_mu_);
  if (log_writer_) {
    context_.disk.SetNextSnapshot(folder_->id(), summary->state_bytes + tables_.unsaved_bytes());
  }
  summary_ = std::move(summary);
}

std::shared_ptr<const Replica::Summary> Replica::summary() const {
  const absl::MutexLock lock(&summary_mu_);
  return summary_;
}

std::shared_ptr<const Replica::Summary> Replica::Survey() {
  if (dense_mu_.TryLock()) {
    if (rows_mu_.TryLock()) {
      if (dense_) UpdateSummary();
      rows_mu_.Unlock();
    }
    dense_mu_.Unlock();
  }
  return summary();
}

std::shared_ptr<LogWriter> Replica::log_writer() const {
  const absl::MutexLock lock(&summary_mu_);
  return log_writer_;
}

std::shared_ptr<storage::Log> Replica::log() const {
  const std::shared_ptr<LogWriter> writer = log_writer();
  return writer ? writer->log() : nullptr;
}

absl::StatusOr<Reading> Replica::Read(const Query& query, peer::Claim& claim) {
  const absl::MutexLock lock(&dense_mu_);
  const v1::Version& held = query.held;
  // Whether the client's list of tensors is the start of the model's.
  const bool current =
      held.generation() == header_.generation() && held.revision() == header_.revision();
  claim.set_model(header_.id());
  claim.set_state(header_.ticket());
  claim.set_held_step(held.step());
  claim.set_optimizer_state(query.optimizer_state || query.rows);
  claim.set_held_tensors(current && !claim.optimizer_state() ? held.tensors() : 0);
  claim.set_rows(query.rows);
  AskForDeltas(query.encoding, claim);
  claim.mutable_resend()->Add(query.tensors_again.begin(), query.tensors_again.end());

  Reading reading;
  if (query.scan) {
    ASSIGN_OR_RETURN(reading.header, BeginScan(*query.scan, header_, *summary()->tensors));
    *claim.mutable_scan() = *query.scan;
  }
  ASSIGN_OR_RETURN(reading.tensors, PinLocked(claim));
  if (query.scan) return reading;
  reading.header.set_first_tensor(claim.held_tensors());
  *reading.header.mutable_version() = summary()->version;
  if (!query.encoding.attachments()) return reading;
  reading.header.set_all_attachments(!current);
  for (const v1::Attachment& each : header_.attachments()) {
    if (!current || each.step() > held.step() || query.attachments_again.contains(each.name())) {
      *reading.header.add_attachments() = each;
    }
  }
  return reading;
}

void Replica::KeepBase(const v1::Version& held, const v1::Encoding& encoding) {
  const absl::MutexLock lock(&dense_mu_);
  if (held.step() != header_.rounds().step()) return;
  peer::Claim claim;
  claim.set_held_step(held.step());
  claim.set_held_tensors(held.tensors());
  AskForDeltas(encoding, claim);
  PinLocked(claim).IgnoreError();
}

absl::StatusOr<PinnedTensors> Replica::Pin(const peer::Claim& claim) {
  const absl::MutexLock lock(&dense_mu_);
  if (header_.ticket() == claim.state()) return PinLocked(claim);
  return Unavailable("this shard is not at the step that the lead sent");
}

absl::StatusOr<PinnedTensors> Replica::PinLocked(const peer::Claim& claim) {
  if (!dense_) return Closed();
  if (claim.has_scan()) {
    const absl::MutexLock lock(&rows_mu_);
    if (!rows_free_) return Unavailable("a step is under way");
    PinnedTensors rows{.source = folder_, .list = dense_->tensors(), .with_rows = true};
    ASSIGN_OR_RETURN(const uint32_t table, FindTable(*rows.list, claim.scan().table()));
    ASSIGN_OR_RETURN(rows.chunks, tables_.PinScan(table, claim.scan()));
    return rows;
  }
  pinned_since_prepare_ = true;
  if (!claim.optimizer_state()) {
    PinnedTensors changes =
        dense_->PinChanges(claim.held_step(), claim.held_tensors(), AsSpan(claim.resend()));
    if (claim.changes_per_byte() > 0) {
      changes.deltas = history_.Offer(claim, header_.rounds().step(), *changes.list,
                                      changes.included, dense_->Values());
    }
    changes.narrowed = narrowed_.lock();
    if (!changes.narrowed) {
      narrowed_ = changes.narrowed = std::make_shared<NarrowedChunks>(context_.workspace);
    }
    return changes;
  }
  if (!claim.rows()) return dense_->PinWithState(Holder::kClient);
  const absl::MutexLock lock(&rows_mu_);
  if (!rows_free_) return Unavailable("a step is under way");
  PinnedTensors pinned = dense_->PinWithState(Holder::kClient, &tables_);
  pinned.source = folder_;
  pinned.chunks = tables_.PinAfter(std::move(pinned.chunks));
  pinned.with_rows = true;
  return pinned;
}

// Warming a cache could evict the rows that a prepared change holds, so a lookup skips it while a
// change is under way.
bool Replica::Warm(std::span<const RowRequest> requests) {
  if (!readers_.HasCacheFor(requests) || !rows_mu_.TryLock()) return false;
  const bool idle = rows_free_ && summary()->receipt.durable();
  if (idle) SettleRows();
  const bool warmed = idle && tables_.Warm(requests);
  rows_mu_.Unlock();
  return warmed;
}

absl::StatusOr<RowReaders::Found> Replica::LookUp(std::span<const RowRequest> requests,
                                                  RowReaders::Options options) {
  const absl::Time start = absl::Now();
  options.counted = !Warm(requests);
  absl::StatusOr<RowReaders::Found> found = readers_.LookUp(requests, options);
  if (found.ok()) tables_.CountLookUp(requests, absl::Now() - start);
  return found;
}

absl::StatusOr<Reading> Replica::LookUp(const v1::LookupRequest& request, const RowQuery& query,
                                        uint64_t generation) {
  ASSIGN_OR_RETURN(ResolvedQuery resolved,
                   query.Resolve(summary()->tensors, request, context_.workspace));
  RowReaders::Options options{.form = resolved.form, .ticket = request.state()};
  if (request.held().generation() == generation) options.since = request.held().step();
  ASSIGN_OR_RETURN(const RowReaders::Found found, LookUp(resolved.requests, options));
  Reading reading = RowReading(std::move(resolved).Answer(found.batches), found.version);
  reading.header.set_state(found.ticket);
  if (context_.options.shard > 0) reading.header.clear_version();
  return reading;
}

bool Replica::GiveUpCaches() {
  const absl::MutexLock lock(&rows_mu_);
  if (!rows_free_) return false;
  SettleRows();
  return tables_.GiveWay();
}

void AskForDeltas(const v1::Encoding& encoding, peer::Claim& claim) {
  if (!(encoding.changes_per_byte() > 0) || encoding.readable()) return;
  claim.set_wire(encoding.wire());
  claim.set_changes_per_byte(encoding.changes_per_byte());
}

}  // namespace stepwell::server
