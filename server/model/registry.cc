#include "server/model/registry.h"

#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <utility>

#include "absl/memory/memory.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "server/model/requests.h"
#include "server/shard/limits.h"
#include "tensor/simd.h"

namespace stepwell::server {
namespace {

constexpr absl::Duration kMaintenanceTick = absl::Milliseconds(50);

// Yields the chunks of a finished upload.
class StagedSource final : public ChunkSource {
 public:
  explicit StagedSource(StagedValues& values) : values_(values) {}

  absl::StatusOr<BufferRef> Next() override {
    const TensorList& tensors = values_.tensors();
    while (tensors.first_chunk(tensor_ + 1) <= next_) ++tensor_;
    return values_.Take(tensor_, next_++ - tensors.first_chunk(tensor_));
  }

 private:
  StagedValues& values_;
  uint32_t tensor_ = 0;
  size_t next_ = 0;
};

}  // namespace

Registry::Registry(storage::Volume& volume, const ModelOptions& options, Observer& observer)
    : context_(volume, options, observer) {}

absl::StatusOr<std::unique_ptr<Registry>> Registry::Recover(storage::Volume& volume,
                                                            const ModelOptions& options,
                                                            Observer& observer) {
  auto registry = absl::WrapUnique(new Registry(volume, options, observer));
  RETURN_IF_ERROR(registry->RecoverModels());
  registry->maintenance_ = std::thread(&Registry::MaintainUntilStopped, registry.get());
  return registry;
}

absl::Status Registry::RecoverModels() {
  const bool steps_were_lost = context_.volume.label().unjournaled();
  ASSIGN_OR_RETURN(const std::vector<uint64_t> ids, ModelStore::ListAndSweep(context_.volume));
  for (const uint64_t id : ids) {
    ASSIGN_OR_RETURN(
        std::unique_ptr<ModelState> state,
        ModelState::Recover(context_, id, MemoryBudget::Reservation(context_.workspace.budget)));
    if (steps_were_lost) {
      stored::JournalEntry entry;
      ASSIGN_OR_RETURN(const uint64_t generation, context_.NewGeneration());
      entry.mutable_rolled_back()->set_generation(generation);
      RETURN_IF_ERROR(state->Commit(entry));
    }
    spdlog::info("{} model {} at step {}", steps_were_lost ? "rolled back" : "recovered",
                 Quoted(state->header().name()), state->roster().step());
    Insert(std::move(state));
  }
  return context_.SetUnjournaled(!context_.journaling());
}

Registry::~Registry() { StopMaintenance(); }

absl::Status Registry::Stop() {
  StopMaintenance();
  absl::Status status;
  for (const auto& model : Models()) {
    status.Update(Annotate(model->Snapshot(), "cannot snapshot model ", Quoted(model->name())));
  }
  RETURN_IF_ERROR(status);
  return context_.SetUnjournaled(false);
}

absl::StatusOr<v1::OpenResponse::Opened> Registry::Open(const v1::OpenRequest& request,
                                                        Waiter& waiter, ReceiveValues receive) {
  ASSIGN_OR_RETURN(const TensorListRef tensors, CheckOpen(request));
  for (bool resumed = true;; resumed = false) {
    if (const auto model = Find(request.model()); model.ok()) {
      absl::StatusOr<v1::OpenResponse::Opened> opened = (*model)->Open(request, *tensors);
      if (opened.ok()) opened->set_resumed(resumed);
      if (opened.ok() || !(*model)->deleted()) return opened;
    }
    const bool has_values = tensors->size() > 0;
    if (has_values) RETURN_IF_ERROR(CheckCreation(request, *tensors));
    ASSIGN_OR_RETURN(const std::unique_ptr<Lobby::Ticket> ticket,
                     lobby_.Enter(request.model(), request.worker(),
                                  request.mode().sync().workers(), has_values));
    // The model may have appeared between the look and the entry, its room having been dismissed.
    if (Find(request.model()).ok()) continue;
    ASSIGN_OR_RETURN(const bool my_turn, ticket->AwaitTurn(waiter));
    if (my_turn) RETURN_IF_ERROR(Create(request, tensors, *ticket, receive));
  }
}

// Every worker hears at once of what would make the creation fail, and not only the first in order.
absl::Status Registry::CheckCreation(const v1::OpenRequest& request,
                                     const TensorList& tensors) const {
  if (!request.hyperparameters().has_optimizer()) {
    return InvalidArgument("there is no such model yet; give an optimizer to create it");
  }
  ASSIGN_OR_RETURN(const auto adaptor,
                   OptimizerAdaptor::Create(request.hyperparameters(), tensors));
  RETURN_IF_ERROR(adaptor.CheckState(tensors));
  const uint64_t needed =
      Shard::Footprint(tensors, ModelState::SlotsPerParameter(request.hyperparameters()));
  if (needed > context_.options.tensor_memory) {
    return NoMemoryForModel(needed, context_.options.tensor_memory, context_.options.tensor_memory);
  }
  uint64_t bytes = 0;
  for (const v1::Tensor& tensor : tensors.all()) bytes += ByteCount(tensor);
  return context_.CheckDiskRoom(bytes, "the new model");
}

absl::Status Registry::Create(const v1::OpenRequest& request, const TensorListRef& tensors,
                              Lobby::Ticket& ticket, ReceiveValues receive) {
  stored::ModelHeader header;
  ASSIGN_OR_RETURN(const uint64_t id, context_.NewGeneration());
  header.set_name(request.model());
  header.set_id(id);
  header.set_generation(id);
  header.set_run_id(request.run_id());
  *header.mutable_hyperparameters() = request.hyperparameters();
  header.mutable_rounds()->mutable_mode()->mutable_sync()->set_workers(ticket.workers());
  header.DiscardUnknownFields();
  auto state = std::make_unique<ModelState>(context_, std::move(header));

  RETURN_IF_ERROR(state->shard().PrepareInstall(*tensors, state->slots_per_parameter()));
  {
    StagedValues values(tensors, StagedValues::Purpose::kUpload, context_.workspace);
    RETURN_IF_ERROR(receive(values));
    StagedSource source(values);
    RETURN_IF_ERROR(state->Install(request.tensors(), source));
  }
  RETURN_IF_ERROR(ticket.Confirm());
  Image image = state->Capture();
  RETURN_IF_ERROR(
      ModelStore(context_.volume, id).SaveSnapshot(std::move(image.manifest), *image.chunks));
  spdlog::info("created model {} with {} parameters, from worker {}", Quoted(request.model()),
               tensors->parameter_elements(), Quoted(request.worker()));
  Insert(std::move(state));
  ticket.Created();
  return absl::OkStatus();
}

void Registry::Insert(std::unique_ptr<ModelState> state) {
  auto model = std::make_shared<Model>(context_, std::move(state));
  const absl::MutexLock lock(&mu_);
  models_[model->name()] = model;
  created_.SignalAll();
}

absl::StatusOr<std::shared_ptr<Model>> Registry::Find(const std::string& name) const {
  const absl::MutexLock lock(&mu_);
  const auto found = models_.find(name);
  if (found == models_.end() || found->second->deleted()) return NotFound("there is no such model");
  return found->second;
}

absl::StatusOr<std::shared_ptr<Model>> Registry::Find(const v1::Session& session) const {
  if (session.volume() == 0) {
    return InvalidArgument("the call has no session; send back the one that Open returned");
  }
  const stored::VolumeLabel label = context_.volume.label();
  if (session.volume() != label.id() || session.generation() > label.last_generation()) {
    return StateLost("the server's data directory is not the one that this job wrote: it is new, ",
                     "older or another's; put back the right one, or open the model again");
  }
  auto model = Find(session.model());
  return model.ok() ? model : NotFound("the model was deleted");
}

absl::StatusOr<std::shared_ptr<Model>> Registry::Await(const std::string& name, Waiter& waiter) {
  RETURN_IF_ERROR(CheckName("model", name));
  const absl::MutexLock lock(&mu_);
  while (!models_.contains(name) || models_[name]->deleted()) {
    RETURN_IF_ERROR(
        waiter.Wait(mu_, created_, [&] { return "a worker to create " + Quoted(name); }));
  }
  return models_[name];
}

absl::Status Registry::Delete(const std::string& name) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, Find(name));
  RETURN_IF_ERROR(model->Delete());
  const absl::MutexLock lock(&mu_);
  std::erase_if(models_, [&](const auto& entry) { return entry.second == model; });
  return absl::OkStatus();
}

v1::GetStatusResponse Registry::Status(const std::string& model) const {
  v1::GetStatusResponse status;
  status.set_version(STEPWELL_VERSION);
  status.set_durability(context_.journaling() ? "journal" : "snapshot");
  status.set_simd(SimdTargetName());
  status.set_memory_limit_bytes(context_.workspace.budget.limit());
  status.set_memory_reserved_bytes(context_.workspace.budget.reserved());
  status.set_disk_free_bytes(context_.volume.FreeBytes());
  status.set_storage_error(std::string(context_.volume.health().message()));
  for (const auto& each : Models()) {
    if (model.empty() || each->name() == model) *status.add_models() = each->Status();
  }
  return status;
}

std::vector<std::shared_ptr<Model>> Registry::Models() const {
  const absl::MutexLock lock(&mu_);
  std::vector<std::shared_ptr<Model>> models;
  for (const auto& [name, model] : models_) {
    if (!model->deleted()) models.push_back(model);
  }
  return models;
}

void Registry::MaintainUntilStopped() {
  // A snapshot can wait for a core and a step cannot. On Linux this is for the calling thread
  // alone.
  setpriority(PRIO_PROCESS, 0, std::min(getpriority(PRIO_PROCESS, 0) + 10, 19));
  // Longer than the time between snapshots, so that the memory for their copies stays in the pool.
  const absl::Duration trim_every = 2 * std::min(context_.options.snapshot_every, absl::Minutes(5));
  absl::Time next_trim = absl::Now() + trim_every;
  while (!stopping_.WaitForNotificationWithTimeout(kMaintenanceTick)) {
    for (const auto& model : Models()) {
      if (!stopping_.HasBeenNotified()) model->Maintain();
    }
    if (absl::Now() >= next_trim) {
      context_.workspace.device.Trim();
      next_trim = absl::Now() + trim_every;
    }
  }
}

void Registry::StopMaintenance() {
  if (!maintenance_.joinable()) return;
  stopping_.Notify();
  maintenance_.join();
}

}  // namespace stepwell::server
