#include "server/catalog/creation.h"

#include <numeric>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "proto/tensors.h"
#include "server/job/attachments.h"
#include "server/partition/placement.h"

namespace stepwell::server {

absl::Status CheckCreation(const v1::Hyperparameters& hyperparameters, const TensorList& tensors,
                           Context& context) {
  if (hyperparameters.has_optimizer()) {
    ASSIGN_OR_RETURN(const auto adaptor, OptimizerAdaptor::Create(hyperparameters, tensors));
    RETURN_IF_ERROR(adaptor.CheckState(tensors));
  }

  std::vector specs(tensors.all().begin(), tensors.all().end());
  Place(specs, TensorList(), context.options.shards());
  ASSIGN_OR_RETURN(const TensorListRef own, TensorList::Create(std::move(specs)));
  const size_t slots = Replica::SlotsPerParameter(hyperparameters);
  const uint64_t needed = DensePartition::Footprint(*own, slots);
  if (const MemoryBudget& budget = context.workspace.budget; needed > budget.limit()) {
    return NoMemoryForModel(needed, budget.limit() - budget.reserved(), budget.limit());
  }
  uint64_t bytes = 0;
  for (const v1::Tensor& tensor : own->all()) {
    const bool working_copy = IsOnDisk(tensor) && tensor.role() != v1::ROLE_STATE;
    bytes += ByteCount(tensor) * (working_copy ? 2 + slots : 1);
  }
  return context.disk.CheckRoom(bytes, "the new model");
}

absl::StatusOr<Recovered> Populate(Cluster& cluster,
                                   const std::shared_ptr<storage::ModelFolder>& folder,
                                   stored::ModelHeader header, const TensorListRef& tensors,
                                   const Attachments& attachments, ReceiveValues receive) {
  Context& context = cluster.context();
  ASSIGN_OR_RETURN(BlobWriter contents, BlobStore(context, folder).NewWriter({}, 0, attachments));
  Distribute(contents.attachments(), header);
  auto replica = std::make_unique<Replica>(context, folder, std::move(header));
  Coordinator coordinator(replica->TakeRounds());
  auto committer = std::make_unique<Committer>(cluster, std::move(replica));

  std::vector<uint32_t> all(tensors->size());
  std::iota(all.begin(), all.end(), 0);
  RETURN_IF_ERROR(committer->ReserveUpload(*tensors, all).status());
  StagedValues values(tensors, StagedValues::Purpose::kUpload, context.workspace, &contents);
  RETURN_IF_ERROR(receive(values));
  RETURN_IF_ERROR(contents.Commit());
  RETURN_IF_ERROR(committer->CommitUpload(values, all));
  RETURN_IF_ERROR(committer->CommitRows(values.rows(), /*logged=*/false));
  return Recovered{std::move(committer), std::move(coordinator)};
}

}  // namespace stepwell::server
