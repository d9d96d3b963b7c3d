#include "server/job/uploads.h"

#include <optional>
#include <vector>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/known_fields.h"

namespace stepwell::server {
namespace {

// The positions in `upload` of what the model does not have yet.
absl::StatusOr<std::vector<uint32_t>> SelectNew(const TensorList& upload,
                                                const Replica::Summary& model) {
  std::vector<uint32_t> selected;
  for (uint32_t index = 0; index < upload.size(); ++index) {
    const v1::Tensor& tensor = upload[index];
    if (const std::optional<uint32_t> existing = model.tensors->Find(tensor.name())) {
      RETURN_IF_ERROR(model.tensors->CheckMatches(*existing, tensor));
      if (upload.Find(tensor.name())) continue;  // Another worker added it first.
      if (const uint64_t step = model.version.step(); step > 0) {
        return InvalidArgument("optimizer state can be set only at step 0, and the model is at ",
                               "step ", step, "; to go back, restore a checkpoint");
      }
    }
    selected.push_back(index);
  }
  return selected;
}

// A group for each table that `groups` name, and that the model does not have yet.
absl::StatusOr<Groups> SelectNew(const Groups& groups, const TensorList& upload,
                                 const Replica::Summary& model) {
  Groups selected;
  for (const v1::Group& group : groups) {
    RETURN_IF_ERROR(CheckKnown("the optimizer", group));
    for (const std::string& name : group.params()) {
      RETURN_IF_ERROR(FindTable(upload, name).status());
      if (model.tensors->Find(name)) continue;
      v1::Group& own = *selected.Add();
      own.add_params(name);
      *own.mutable_optimizer() = group.optimizer();
    }
  }
  return selected;
}

}  // namespace

absl::Status BeginUpload(const TensorList& upload, const Groups& groups, Committer& committer) {
  const auto model = committer.replica().summary();
  const v1::Hyperparameters& hyperparameters = committer.replica().header().hyperparameters();
  ASSIGN_OR_RETURN(const std::vector<uint32_t> selected, SelectNew(upload, *model));
  ASSIGN_OR_RETURN(const auto adaptor, OptimizerAdaptor::Create(hyperparameters, *model->tensors));
  v1::Hyperparameters for_tables;
  *for_tables.mutable_optimizer() = hyperparameters.optimizer();
  ASSIGN_OR_RETURN(*for_tables.mutable_groups(), SelectNew(groups, upload, *model));
  ASSIGN_OR_RETURN(const TensorListRef fresh,
                   committer.ReserveUpload(upload, selected, for_tables.groups()));
  absl::Status status = adaptor.CheckState(*fresh);
  // A table may have come with a layout of its own.
  status.Update(OptimizerAdaptor::Create(for_tables, *fresh).status());
  if (!status.ok()) committer.replica().Abort();
  return status;
}

absl::Status FinishUpload(StagedValues& values, const Groups& groups, Committer& committer) {
  if (values.rows().size() > 0) {
    return InvalidArgument("a table is added empty; write its rows afterwards");
  }
  RETURN_IF_ERROR(BeginUpload(values.tensors(), groups, committer));
  const auto model = committer.replica().summary();
  ASSIGN_OR_RETURN(const std::vector<uint32_t> selected, SelectNew(values.tensors(), *model));
  stored::Uploaded counts;
  for (const uint32_t index : values.tensors().tables()) {
    const v1::Tensor& table = values.tensors()[index];
    if (table.steps() > 0 && model->version.step() == 0 && model->tensors->Find(table.name())) {
      *counts.add_amended() = table;
    }
  }
  RETURN_IF_ERROR(committer.CommitAmendments(counts));
  if (selected.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Groups new_groups, SelectNew(groups, values.tensors(), *model));
  return committer.CommitUpload(values, selected, new_groups);
}

}  // namespace stepwell::server
