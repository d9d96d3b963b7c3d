// The calls of Registry that may create a model.

#include <spdlog/spdlog.h>

#include <numeric>
#include <set>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "server/model/attachments.h"
#include "server/model/hyperparameters.h"
#include "server/model/job.h"
#include "server/model/registry.h"
#include "server/model/requests.h"
#include "server/shard/limits.h"
#include "server/shard/placement.h"
#include "server/shard/table_spec.h"

namespace stepwell::server {

absl::StatusOr<v1::OpenResponse::Opened> Registry::Open(const v1::OpenRequest& request,
                                                        Waiter& waiter, ReceiveValues receive) {
  ASSIGN_OR_RETURN(const TensorListRef tensors, CheckOpen(request));
  for (bool resumed = true;; resumed = false) {
    if (const auto model = Find(request.model()); model.ok()) {
      absl::StatusOr<v1::OpenResponse::Opened> opened = (*model)->Open(request, *tensors);
      if (opened.ok()) opened->set_resumed(resumed);
      if (opened.ok() || !(*model)->deleted()) return opened;
    }
    // The model may be missing only because this server has the wrong volume.
    RETURN_IF_ERROR(cluster_.Verdict());
    const bool has_values = tensors->size() > 0 || !request.attachments().empty();
    v1::Hyperparameters hyperparameters = request.hyperparameters();
    if (has_values) {
      if (!hyperparameters.has_optimizer() && hyperparameters.groups().empty()) {
        const bool partial = hyperparameters.has_clip() || hyperparameters.has_schedule();
        return InvalidArgument("there is no such model yet",
                               partial ? ", and clip and schedule need an optimizer; give that too"
                                       : "; give an optimizer to create it");
      }
      ASSIGN_OR_RETURN(hyperparameters, FirstHyperparameters(std::move(hyperparameters), *tensors));
      RETURN_IF_ERROR(CheckCreation(hyperparameters, *tensors));
      RETURN_IF_ERROR(CheckNamesAreFree(request.attachments(), *tensors));
    }
    ASSIGN_OR_RETURN(const std::unique_ptr<Lobby::Ticket> ticket,
                     lobby_.Enter(request.model(), request.worker(), request.mode(), has_values));
    // The model may have appeared between the look and the entry, its room having been dismissed.
    if (Find(request.model()).ok()) continue;
    ASSIGN_OR_RETURN(const bool my_turn, ticket->AwaitTurn(waiter));
    if (!my_turn) continue;

    stored::ModelHeader header;
    header.set_name(request.model());
    header.set_run_id(request.run_id());
    *header.mutable_hyperparameters() = std::move(hyperparameters);
    *header.mutable_rounds()->mutable_mode() = ticket->mode();
    const absl::Status status =
        Create(std::move(header), *tensors, request.attachments(), [&](StagedValues& values) {
          RETURN_IF_ERROR(receive(values));
          return ticket->Confirm();
        });
    if (!absl::IsAlreadyExists(status)) RETURN_IF_ERROR(status);  // It was imported meanwhile.
    ticket->Created();
  }
}

absl::Status Registry::Import(const v1::ImportRequest& request, ReceiveValues receive) {
  RETURN_IF_ERROR(CheckName("model", request.model()));
  if (const auto model = Find(request.model());
      model.ok() && request.request_id() != 0 &&
      (*model)->import_request_id() == request.request_id()) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const TensorListRef tensors, TensorList::FromClient(request.tensors()));
  if (tensors->values().empty() && request.attachments().empty()) {
    return InvalidArgument("there are no tensors to import");
  }
  std::set<std::string> workers;
  for (const v1::Job::Worker& worker : request.job().workers()) workers.insert(worker.name());
  RETURN_IF_ERROR(CheckAttachments(request.attachments(), workers));
  RETURN_IF_ERROR(CheckNamesAreFree(request.attachments(), *tensors));
  ASSIGN_OR_RETURN(stored::ModelHeader header, HeaderOf(request.job()));
  header.set_name(request.model());
  header.set_import_request_id(request.request_id());
  RETURN_IF_ERROR(cluster_.Verdict());
  RETURN_IF_ERROR(CheckCreation(header.hyperparameters(), *tensors));
  return Create(std::move(header), *tensors, request.attachments(), receive);
}

// Every worker hears at once of what would make the creation fail, and not only the first in order.
absl::Status Registry::CheckCreation(const v1::Hyperparameters& hyperparameters,
                                     const TensorList& tensors) const {
  if (hyperparameters.has_optimizer()) {
    ASSIGN_OR_RETURN(const auto adaptor, OptimizerAdaptor::Create(hyperparameters, tensors));
    RETURN_IF_ERROR(adaptor.CheckState(tensors));
  }

  std::vector specs(tensors.all().begin(), tensors.all().end());
  Place(specs, TensorList(), context_.options.shards());
  ASSIGN_OR_RETURN(const TensorListRef own, TensorList::Create(std::move(specs)));
  const size_t slots = ModelState::SlotsPerParameter(hyperparameters);
  const uint64_t needed = Shard::Footprint(*own, slots);
  if (needed > context_.options.tensor_memory) {
    return NoMemoryForModel(needed, context_.options.tensor_memory, context_.options.tensor_memory);
  }
  uint64_t bytes = 0;
  for (const v1::Tensor& tensor : own->all()) {
    const bool working_copy = IsOnDisk(tensor) && tensor.role() != v1::ROLE_STATE;
    bytes += ByteCount(tensor) * (working_copy ? 2 + slots : 1);
  }
  return context_.CheckDiskRoom(bytes, "the new model");
}

absl::StatusOr<uint64_t> Registry::ClaimName(const std::string& name) {
  const absl::MutexLock ids_lock(&ids_mu_);
  ASSIGN_OR_RETURN(const uint64_t id, context_.NewGeneration());
  const absl::MutexLock lock(&mu_);
  if (const auto model = models_.find(name); model != models_.end() && !model->second->deleted()) {
    return AlreadyExists("there is already such a model; delete it, or choose another name");
  }
  if (!creating_.emplace(name, id).second) return Unavailable("the model is being created");
  return id;
}

absl::Status Registry::Create(stored::ModelHeader header, const TensorList& declared,
                              const Attachments& attachments, ReceiveValues receive) {
  std::vector specs(declared.all().begin(), declared.all().end());
  RETURN_IF_ERROR(LayOutTables(specs, header.hyperparameters()));
  ASSIGN_OR_RETURN(const TensorListRef tensors, TensorList::Create(std::move(specs)));
  const std::string name = header.name();
  ASSIGN_OR_RETURN(const uint64_t id, ClaimName(name));
  const absl::Cleanup give_up_name = [&] {
    const absl::MutexLock lock(&mu_);
    creating_.erase(name);
    sweep_due_ = true;
  };
  header.set_id(id);
  header.set_generation(id);
  const ModelStore store(cluster_, id);
  ASSIGN_OR_RETURN(BlobWriter contents, store.blobs().NewWriter({}, 0, attachments));
  Distribute(contents.attachments(), header);
  // After a commit in doubt the volume refuses this too, and so keeps the blob.
  absl::Cleanup remove_blob = [&] { store.blobs().RemoveAll().IgnoreError(); };
  auto state = std::make_unique<ModelState>(cluster_, std::move(header));

  std::vector<uint32_t> all(tensors->size());
  std::iota(all.begin(), all.end(), 0);
  RETURN_IF_ERROR(state->ReserveUpload(*tensors, all).status());
  {
    StagedValues values(tensors, StagedValues::Purpose::kUpload, context_.workspace, &contents);
    RETURN_IF_ERROR(receive(values));
    RETURN_IF_ERROR(contents.Commit());
    RETURN_IF_ERROR(state->CommitUpload(values, all));
    RETURN_IF_ERROR(state->CommitRows(values.rows(), kMaxRowSliceBytes));
  }
  ASSIGN_OR_RETURN(const Image image, state->Capture());
  RETURN_IF_ERROR(store.SaveSnapshot(image));
  std::move(remove_blob).Cancel();
  state->NoteSnapshot(image.manifest.model());
  spdlog::info("created model {} with {} parameters", Quoted(name), tensors->parameter_elements());
  Insert(std::move(state));
  return absl::OkStatus();
}

}  // namespace stepwell::server
