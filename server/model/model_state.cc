#include "server/model/model_state.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "server/model/model_store.h"
#include "server/optim/optimizers.h"

namespace stepwell::server {
namespace {

// A journal entry has passed its checksum, so this fails only on a fault in what wrote it. Even
// then, the server must not write out of bounds.
template <typename Indices>
absl::Status CheckChunks(const TensorList& list, const Indices& indices,
                         const std::vector<BufferRef>& chunks) {
  const auto mismatch = [] {
    return StateLost("a journal entry does not fit the model's tensors");
  };
  auto next = chunks.begin();
  for (const uint32_t index : indices) {
    if (index >= list.size()) return mismatch();
    const size_t width = ElementBytes(FromProto(list[index].dtype()));
    for (size_t chunk = 0; chunk < ChunkCount(list.elements(index)); ++chunk, ++next) {
      if (next == chunks.end()) return mismatch();
      if ((*next)->size() != ChunkElements(list.elements(index), chunk) * width) return mismatch();
    }
  }
  return next == chunks.end() ? absl::OkStatus() : mismatch();
}

}  // namespace

ModelState::ModelState(Context& context, stored::ModelHeader header)
    : context_(context),
      header_(std::move(header)),
      coordinator_(header_.rounds()),
      shard_(context.workspace, context.options.pin_lease) {}

absl::StatusOr<std::unique_ptr<ModelState>> ModelState::Recover(Context& context, uint64_t id,
                                                                MemoryBudget::Reservation memory) {
  Device& device = context.workspace.device;
  ASSIGN_OR_RETURN(const storage::LoadedRecord snapshot,
                   ModelStore(context.volume, id).LoadSnapshot(device));
  auto state = std::make_unique<ModelState>(context, snapshot.manifest.model());
  state->shard_.AdoptReservation(std::move(memory));
  absl::Status status = state->Install(snapshot.manifest.tensors(), *snapshot.chunks);
  if (status.ok()) {
    status = context.volume.journal().Replay(
        id, state->header_.journal_position(), device,
        [&](uint64_t position, const stored::JournalEntry& entry, std::vector<BufferRef> chunks) {
          return state->Replay(position, entry, std::move(chunks));
        });
  }
  RETURN_IF_ERROR(Annotate(status, "cannot recover model ", Quoted(state->header_.name())));
  state->shard_.ReleaseSurplus();
  return state;
}

absl::Status ModelState::Install(const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors,
                                 ChunkSource& chunks) {
  ASSIGN_OR_RETURN(const TensorListRef list, TensorList::Create(tensors));
  RETURN_IF_ERROR(shard_.PrepareInstall(*list, slots_per_parameter()));
  std::vector<BufferRef> values(list->first_chunk(list->size()));
  for (BufferRef& chunk : values) {
    ASSIGN_OR_RETURN(chunk, chunks.Next());
  }
  shard_.Install(*list, std::move(values), slots_per_parameter(), roster().step());
  return absl::OkStatus();
}

absl::Status ModelState::Commit(const stored::JournalEntry& entry, std::vector<BufferRef> chunks,
                                StepReport* report) {
  const absl::Time start = absl::Now();
  ASSIGN_OR_RETURN(const Plan plan, Prepare(entry, chunks));
  const absl::Time prepared = absl::Now();
  if (context_.journaling() || entry.has_rolled_back()) {
    RETURN_IF_ERROR(context_.volume.journal().Append(header_.id(), header_.journal_position() + 1,
                                                     entry, chunks));
    CountJournaled(entry, chunks);
  }
  const absl::Time committed = absl::Now();
  Apply(entry, std::move(chunks), plan);
  if (report != nullptr) {
    report->prepare += prepared - start;
    report->commit += committed - prepared;
    report->apply += absl::Now() - committed;
  }
  return absl::OkStatus();
}

absl::Status ModelState::Replay(uint64_t position, const stored::JournalEntry& entry,
                                std::vector<BufferRef> chunks) {
  if (entry.has_stepped() && entry.stepped().outcome().step() != roster().step() + 1) {
    return StateLost("journal entry ", position, " does not follow step ", roster().step());
  }
  ASSIGN_OR_RETURN(const Plan plan, Prepare(entry, chunks));
  CountJournaled(entry, chunks);
  Apply(entry, std::move(chunks), plan);
  return absl::OkStatus();
}

absl::StatusOr<ModelState::Plan> ModelState::Prepare(const stored::JournalEntry& entry,
                                                     const std::vector<BufferRef>& chunks) {
  Plan plan;
  if (const stored::Stepped& step = entry.stepped(); !step.tensors().empty()) {
    RETURN_IF_ERROR(CheckChunks(tensors(), step.tensors(), chunks));
    ASSIGN_OR_RETURN(plan.adaptor, OptimizerAdaptor::Create(step.hyperparameters(), tensors()));
    RETURN_IF_ERROR(shard_.PrepareStep(
        {step.tensors().data(), static_cast<size_t>(step.tensors().size())}, *plan.adaptor));
  } else if (entry.has_uploaded()) {
    ASSIGN_OR_RETURN(plan.upload, TensorList::Create(entry.uploaded().tensors()));
    std::vector<uint32_t> all(plan.upload->size());
    std::iota(all.begin(), all.end(), 0);
    RETURN_IF_ERROR(CheckChunks(*plan.upload, all, chunks));
    RETURN_IF_ERROR(shard_.PrepareInstall(*plan.upload, slots_per_parameter()));
  } else if (entry.kind_case() == stored::JournalEntry::KIND_NOT_SET) {
    return StateLost("a journal entry is of a kind that this release does not know");
  }
  return plan;
}

void ModelState::Apply(const stored::JournalEntry& entry, std::vector<BufferRef> chunks,
                       const Plan& plan) {
  ++changes_;
  if (entry.has_stepped()) {
    coordinator_.Apply(entry.stepped());
    const bool finite =
        !plan.adaptor || shard_.ApplyStep(entry.stepped(), std::move(chunks), *plan.adaptor);
    if (!finite && !header_.diverged()) {
      header_.set_diverged(true);
      spdlog::error("model {} diverged at step {}: a value overflowed; restore a checkpoint",
                    Quoted(header_.name()), roster().step());
    }
  } else if (entry.has_opened()) {
    coordinator_.Apply(entry.opened());
    if (entry.opened().has_hyperparameters()) {
      *header_.mutable_hyperparameters() = entry.opened().hyperparameters();
    }
  } else if (entry.has_finished()) {
    coordinator_.Apply(entry.finished());
  } else if (entry.has_uploaded()) {
    shard_.Install(*plan.upload, std::move(chunks), slots_per_parameter(), roster().step());
  } else {
    header_.set_generation(entry.rolled_back().generation());
    coordinator_.EndSessions();
  }
}

void ModelState::CountJournaled(const stored::JournalEntry& entry,
                                const std::vector<BufferRef>& chunks) {
  header_.set_journal_position(header_.journal_position() + 1);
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
    most = std::max(most, count(group.optimizer()));
  }
  return most;
}

Image ModelState::Capture() {
  PinnedTensors pinned = shard_.PinWithState(Pins::Holder::kServer);
  Image image{.chunks = std::move(pinned.chunks)};
  *image.manifest.mutable_tensors() = {pinned.list->all().begin(), pinned.list->all().end()};
  *image.manifest.mutable_model() = header_;
  *image.manifest.mutable_model()->mutable_rounds() = roster().Save();
  return image;
}

Reading ModelState::Read(const v1::Version& held, bool with_state) {
  Reading reading;
  const bool current = held.generation() == header_.generation() && !with_state;
  const size_t known = current ? held.tensors() : 0;
  reading.tensors = with_state ? shard_.PinWithState(Pins::Holder::kClient)
                               : shard_.PinChanges(held.step(), known);
  reading.header.set_first_tensor(known);
  reading.header.set_finished(roster().finished());
  v1::Version& version = *reading.header.mutable_version();
  version.set_generation(header_.generation());
  version.set_step(roster().step());
  version.set_tensors(tensors().size());
  return reading;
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
  status.set_memory_bytes(shard_.reserved_bytes());
  for (const auto& [name, seat] : roster().seats()) {
    if (seat.stored.standing() == stored::Seat::STANDING_ABSENT) continue;
    v1::WorkerStatus& worker = *status.add_workers();
    worker.set_name(name);
    worker.set_pushed(coordinator_.round().contains(name));
    worker.set_finished(!seat.working());
    worker.set_step(seat.stored.step());
  }
  if (!coordinator_.round().empty()) status.set_waiting_for(coordinator_.DescribeAwaited());
  status.set_finished(roster().finished());
  status.set_diverged(header_.diverged());
  if (roster().last_outcome() != nullptr) *status.mutable_last_outcome() = *roster().last_outcome();
  return status;
}

}  // namespace stepwell::server
