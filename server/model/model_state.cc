#include "server/model/model_state.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>
#include <utility>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "server/model/hyperparameters.h"
#include "server/optim/optimizers.h"
#include "server/rounds/attachment_list.h"
#include "server/shard/placement.h"
#include "server/shard/table_spec.h"

namespace stepwell::server {

ModelState::ModelState(Cluster& cluster, stored::ModelHeader header)
    : cluster_(cluster),
      context_(cluster.context()),
      header_(std::move(header)),
      coordinator_(header_.rounds()),
      shard_(context_.workspace, context_.options.pin_lease, header_.name()),
      slots_(SlotsPerParameter(header_.hyperparameters())),
      remote_(cluster, header_, slots_) {}

absl::StatusOr<std::unique_ptr<ModelState>> ModelState::Recover(Cluster& cluster, uint64_t id,
                                                                MemoryBudget::Reservation memory) {
  Device& device = cluster.context().workspace.device;
  ASSIGN_OR_RETURN(const storage::LoadedRecord snapshot, ModelStore(cluster, id).LoadSnapshot());
  auto state = std::make_unique<ModelState>(cluster, snapshot.manifest.model());
  state->recorded_ = true;
  state->shard_.AdoptReservation(std::move(memory));
  absl::Status status = InstallRecord(state->shard_, snapshot.manifest, *snapshot.chunks);

  std::vector<BufferRef> folded;
  const auto replay = [&](uint64_t position, const stored::JournalEntry& entry,
                          storage::Journal::Load load) {
    if (!FollowsFolded(entry)) folded.clear();  // Its round was dropped.
    ASSIGN_OR_RETURN(std::vector<BufferRef> chunks, load());
    state->CountJournaled(entry, chunks);
    if (entry.has_folded() || FollowsFolded(entry)) std::swap(folded, chunks);
    return entry.has_folded() ? absl::OkStatus()
                              : state->Replay(position, entry, std::move(chunks));
  };
  if (status.ok()) {
    status = cluster.context().volume.journal().Replay(id, state->header_.journal_position(),
                                                       device, replay);
  }
  RETURN_IF_ERROR(Annotate(status, "cannot recover model ", Quoted(state->header_.name())));
  state->shard_.ReleaseSurplus();
  state->Measure();
  return state;
}

absl::Status ModelState::JournalFolded(const std::vector<BufferRef>& chunks) {
  if (remote_.empty() || !context_.journaling()) return absl::OkStatus();
  stored::JournalEntry entry;
  entry.mutable_folded();
  return Journal(entry, chunks);
}

absl::Status ModelState::Commit(const stored::JournalEntry& entry, std::vector<BufferRef> chunks,
                                StepReport* report) {
  const absl::Time start = absl::Now();
  ASSIGN_OR_RETURN(Change change, Change::Prepare(shard_, entry, chunks, slots_));
  const absl::Time prepared = absl::Now();
  if (recorded_ && (context_.journaling() || entry.has_rolled_back())) {
    RETURN_IF_ERROR(Journal(entry, FollowsFolded(entry) ? std::span<const BufferRef>() : chunks));
  }
  const absl::Time committed = absl::Now();
  if (entry.has_stepped()) context_.Pass(Point::kCommitted);

  if (entry.ticket() == 0) {
    Apply(entry, std::move(chunks), change);
  } else {
    remote_.Decide(entry);
    // A follower that misses this learns the same from the next order.
    remote_.Settle([&] { Apply(entry, std::move(chunks), change); }).IgnoreError();
    if (remote_.diverged()) MarkDiverged();
  }
  if (!entry.stepped().amendments().empty()) shard_.ReleaseSurplus();
  if (entry.has_stepped()) context_.Pass(Point::kApplied);
  if (report != nullptr) {
    report->prepare += prepared - start;
    report->commit += committed - prepared;
    report->apply += absl::Now() - committed;
  }
  return absl::OkStatus();
}

absl::Status ModelState::CommitRollback() {
  stored::JournalEntry entry;
  ASSIGN_OR_RETURN(const uint64_t generation, context_.NewGeneration());
  entry.mutable_rolled_back()->set_generation(generation);
  return Commit(entry);
}

absl::StatusOr<TensorListRef> ModelState::ReserveUpload(const TensorList& upload,
                                                        std::span<const uint32_t> selected) {
  std::vector<v1::Tensor> specs;
  specs.reserve(selected.size());
  for (const uint32_t index : selected) specs.push_back(upload[index]);
  RETURN_IF_ERROR(LayOutTables(specs, header_.hyperparameters()));
  Place(specs, tensors(), context_.options.shards());
  ASSIGN_OR_RETURN(TensorListRef placed, TensorList::Create(std::move(specs)));
  RETURN_IF_ERROR(shard_.PrepareInstall(*placed, slots_));
  return placed;
}

absl::Status ModelState::CommitUpload(StagedValues& values, std::span<const uint32_t> selected) {
  ASSIGN_OR_RETURN(const TensorListRef placed, ReserveUpload(values.tensors(), selected));
  uint64_t bytes = 0;
  for (const v1::Tensor& tensor : placed->all()) bytes += ByteCount(tensor);
  if (recorded_ && context_.journaling()) {  // Once in the journal, and once in a snapshot.
    RETURN_IF_ERROR(context_.CheckDiskRoom(2 * bytes, "the new tensors"));
  }

  const auto take = [&](size_t position, size_t chunk) {
    return values.Take(selected[position], chunk);
  };
  ASSIGN_OR_RETURN(const uint64_t ticket, remote_.ProposeUpload(placed->all(), take));
  stored::JournalEntry entry;
  entry.set_ticket(ticket);
  entry.mutable_uploaded();  // A model may have only attachments.
  std::vector<BufferRef> chunks;
  for (size_t position = 0; position < placed->size(); ++position) {
    *entry.mutable_uploaded()->add_tensors() = (*placed)[position];
    for (size_t chunk = 0; chunk < ChunkCount(placed->elements(position)); ++chunk) {
      ASSIGN_OR_RETURN(const BufferRef taken, take(position, chunk));
      chunks.push_back(recorded_ ? taken : shard_.ToHome((*placed)[position], taken));
    }
  }
  return Commit(entry, std::move(chunks));
}

absl::Status ModelState::Replay(uint64_t position, const stored::JournalEntry& entry,
                                std::vector<BufferRef> chunks) {
  const uint64_t expected = roster().step() + (entry.stepped().between_steps() ? 0 : 1);
  if (entry.has_stepped() && entry.stepped().outcome().step() != expected) {
    return StateLost("journal entry ", position, " does not follow step ", roster().step());
  }
  ASSIGN_OR_RETURN(Change change, Change::Prepare(shard_, entry, chunks, slots_));
  if (entry.ticket() != 0) remote_.Decide(entry);
  Apply(entry, std::move(chunks), change);
  return absl::OkStatus();
}

void ModelState::Apply(const stored::JournalEntry& entry, std::vector<BufferRef> chunks,
                       Change& change) {
  if (recorded_) ++changes_;
  if (entry.has_stepped()) {
    coordinator_.Apply(entry.stepped());
    ApplyToHeader(entry.stepped());
  } else if (entry.has_opened()) {
    coordinator_.Apply(entry.opened());
    if (!entry.opened().run_id().empty()) header_.set_run_id(entry.opened().run_id());
    if (entry.opened().has_hyperparameters()) {
      *header_.mutable_hyperparameters() = entry.opened().hyperparameters();
      slots_ = SlotsPerParameter(header_.hyperparameters());
      remote_.SetSlots(slots_);
    }
  } else if (entry.has_finished()) {
    coordinator_.Apply(entry.finished());
  } else if (entry.has_rolled_back()) {
    header_.set_generation(entry.rolled_back().generation());
    remote_.SetGeneration(header_.generation());
    coordinator_.EndSessions();
  }
  if (!change.Apply(std::move(chunks), roster().step())) MarkDiverged();
  if (entry.has_uploaded() || !entry.stepped().amendments().empty()) {
    DropDisplacedAttachments();
    Measure();
  }
}

void ModelState::ApplyToHeader(const stored::Stepped& stepped) {
  ApplyChanges(*header_.mutable_attachments(), stepped.attachments());
  const bool changes_values =
      !stepped.tensors().empty() || !stepped.set().empty() || !stepped.attachments().empty();
  if (!stepped.amendments().empty() || (stepped.between_steps() && changes_values)) {
    header_.set_revision(header_.revision() + 1);
  }
  if (stepped.amendments().empty()) return;
  std::map<std::string, std::string> names;
  for (const v1::Amendment& each : stepped.amendments()) {
    names[tensors()[each.index()].name()] = each.remove() ? "" : each.name();
  }
  RenameInGroups(*header_.mutable_hyperparameters(), [&](const std::string& name) {
    return names.contains(name) ? names[name] : name;
  });
}

void ModelState::DropDisplacedAttachments() {
  Attachments& attachments = *header_.mutable_attachments();
  const auto displaced = std::remove_if(
      attachments.begin(), attachments.end(),
      [&](const v1::Attachment& each) { return tensors().Find(each.name()).has_value(); });
  if (displaced == attachments.end()) return;
  attachments.erase(displaced, attachments.end());
  header_.set_revision(header_.revision() + 1);
}

void ModelState::MarkDiverged() {
  if (header_.diverged()) return;
  header_.set_diverged(true);
  spdlog::error("model {} diverged at step {}: a value overflowed; restore a checkpoint",
                Quoted(header_.name()), roster().step());
}

void ModelState::Measure() {
  if (!remote_.empty()) shard_bytes_ = ShardBytes(tensors(), context_.options.shards());
}

absl::Status ModelState::Journal(const stored::JournalEntry& entry,
                                 std::span<const BufferRef> chunks) {
  RETURN_IF_ERROR(context_.volume.journal().Append(header_.id(), header_.journal_position() + 1,
                                                   entry, chunks));
  CountJournaled(entry, chunks);
  return absl::OkStatus();
}

void ModelState::CountJournaled(const stored::JournalEntry& entry,
                                std::span<const BufferRef> chunks) {
  header_.set_journal_position(header_.journal_position() + 1);
  if (entry.has_folded()) ++changes_;  // Even if no step follows, a snapshot should free it.
  journaled_bytes_ += entry.ByteSizeLong();
  for (const BufferRef& chunk : chunks) journaled_bytes_ += chunk->size();
}

size_t ModelState::SlotsPerParameter(const v1::Hyperparameters& hyperparameters) {
  const auto count = [](const v1::Optimizer& config) -> size_t {
    const auto optimizer = optim::MakeOptimizer(config);
    return optimizer.ok() ? (*optimizer)->slots().size() : 0;
  };
  size_t most = count(hyperparameters.optimizer());
  for (const v1::Group& group : hyperparameters.groups()) {
    if (group.optimizer().kind_case() != hyperparameters.optimizer().kind_case())
      continue;  // Tables.
    most = std::max(most, count(group.optimizer()));
  }
  return most;
}

stored::ModelHeader ModelState::CurrentHeader() const {
  stored::ModelHeader header = header_;
  *header.mutable_rounds() = roster().Save();
  header.set_ticket(remote_.ticket());
  header.set_promised_slots(shard_.PromisedSlots());
  return header;
}

absl::StatusOr<Image> ModelState::Capture() {
  RETURN_IF_ERROR(context_.volume.health());  // The journal may have more than this state does.
  Image image;
  if (remote_.unsaved()) {
    peer::Order order;
    order.mutable_capture();
    cluster_.EndEpoch();
    ASSIGN_OR_RETURN(const Cluster::Reports reports, remote_.Give(order));
    image.remote_capture = reports.ticket;
    if (remote_.diverged()) MarkDiverged();
  }
  PinnedTensors pinned = shard_.PinWithState(Holder::kServer, /*with_rows=*/true);
  image.chunks = std::move(pinned.chunks);
  *image.manifest.mutable_tensors() = {pinned.list->all().begin(), pinned.list->all().end()};
  *image.manifest.mutable_model() = CurrentHeader();
  for (const v1::TableStatus& table : TableStatuses()) image.row_bytes += table.bytes();
  return image;
}

void ModelState::NoteSnapshot(const stored::ModelHeader& saved) {
  recorded_ = true;
  remote_.SetSnapshot(saved.ticket());
}

bool ModelState::IsCurrent(const v1::Version& held) const {
  return held.generation() == header_.generation() && held.revision() == header_.revision();
}

void ModelState::ListAttachments(const v1::Version& held, const std::set<std::string>& resend,
                                 v1::Update::Header& header) const {
  header.set_all_attachments(!IsCurrent(held));
  for (const v1::Attachment& each : header_.attachments()) {
    if (header.all_attachments() || each.step() > held.step() || resend.contains(each.name())) {
      *header.add_attachments() = each;
    }
  }
}

absl::StatusOr<Reading> ModelState::Read(const v1::Version& held, Extent extent,
                                         std::span<const uint32_t> resend) {
  const bool with_state = extent == Extent::kWithState || extent == Extent::kWithRows;
  const bool current = IsCurrent(held) && !with_state;
  peer::Claim claim;
  claim.set_model(header_.id());
  claim.set_state(remote_.ticket());
  claim.set_held_step(held.step());
  claim.set_held_tensors(current ? held.tensors() : 0);
  claim.set_optimizer_state(with_state);
  claim.set_rows(extent == Extent::kWithRows);
  claim.mutable_resend()->Add(resend.begin(), resend.end());

  Reading reading;
  if (!remote_.empty()) {
    if (extent != Extent::kWhileStill || !remote_.settled()) RETURN_IF_ERROR(PinRemote(claim));
    reading.header.set_claim(claim.SerializeAsString());
  }
  reading.tensors = shard_.Pin(claim);
  reading.header.set_first_tensor(claim.held_tensors());
  reading.header.set_finished(coordinator_.finished());
  *reading.header.mutable_version() = version();
  return reading;
}

v1::Version ModelState::version() const {
  v1::Version version;
  version.set_generation(header_.generation());
  version.set_step(roster().step());
  version.set_tensors(tensors().size());
  version.set_revision(header_.revision());
  return version;
}

absl::Status ModelState::PinRemote(peer::Claim& claim) {
  peer::Order order;
  *order.mutable_pin()->mutable_claim() = claim;
  const absl::StatusOr<Cluster::Reports> reports = remote_.Give(order);
  if (reports.ok()) claim.set_pin(reports->ticket);
  if (reports.ok() || reports.status().code() == StateLost.code) return reports.status();
  // Any other code would tell a worker that its push was refused, and this may be the answer to
  // one.
  return Restate(reports.status(), Unavailable.code, reports.status().message());
}

v1::ModelStatus ModelState::Status() const {
  v1::ModelStatus status;
  status.set_name(header_.name());
  status.set_run_id(header_.run_id());
  status.set_generation(header_.generation());
  status.set_step(roster().step());
  *status.mutable_mode() = roster().mode();
  status.set_optimizer(OptimizerName(header_.hyperparameters().optimizer()));
  status.set_tensors(tensors().size());
  status.set_parameters(tensors().parameter_elements());
  status.set_memory_bytes(shard_.memory().total() + remote_.memory_bytes());
  for (v1::TableStatus& table : TableStatuses()) *status.add_tables() = std::move(table);
  for (const auto& [name, seat] : roster().seats()) {
    if (seat.stored.standing() == stored::Seat::STANDING_ABSENT) continue;
    v1::WorkerStatus& worker = *status.add_workers();
    worker.set_name(name);
    worker.set_pushed(coordinator_.round().contains(name));
    worker.set_finished(!seat.working());
    worker.set_lapsed(HasLeases(roster().mode()) && seat.working() && !coordinator_.IsLive(seat));
    worker.set_step(seat.stored.step());
    worker.set_turned_away(coordinator_.TurnedAwayInARow(name));
  }
  if (!coordinator_.round().empty()) status.set_waiting_for(coordinator_.DescribeAwaited());
  status.set_finished(coordinator_.finished());
  status.set_diverged(header_.diverged());
  if (roster().last_outcome() != nullptr) *status.mutable_last_outcome() = *roster().last_outcome();
  for (const uint64_t bytes : BytesByShard()) status.add_shard_bytes(bytes);
  status.set_problem(std::string(remote_.loss().message()));
  return status;
}

}  // namespace stepwell::server
