#include "server/job/uploads.h"

#include <optional>
#include <vector>

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/partition/table_spec.h"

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

}  // namespace

absl::Status BeginUpload(const TensorList& upload, Committer& committer) {
  const auto model = committer.replica().summary();
  const v1::Hyperparameters& hyperparameters = committer.replica().header().hyperparameters();
  ASSIGN_OR_RETURN(const std::vector<uint32_t> selected, SelectNew(upload, *model));
  ASSIGN_OR_RETURN(const auto adaptor, OptimizerAdaptor::Create(hyperparameters, *model->tensors));
  ASSIGN_OR_RETURN(const TensorListRef fresh, committer.ReserveUpload(upload, selected));
  absl::Status status = adaptor.CheckState(*fresh);
  for (const uint32_t table : fresh->tables()) {  // It may have come with a layout of its own.
    status.Update(CheckLayout((*fresh)[table], hyperparameters.optimizer(),
                              adaptor.slots(model->tensors->size())));
  }
  if (!status.ok()) committer.replica().Abort();
  return status;
}

absl::Status FinishUpload(StagedValues& values, Committer& committer) {
  if (values.rows().size() > 0) {
    return InvalidArgument("a table is added empty; write its rows afterwards");
  }
  RETURN_IF_ERROR(BeginUpload(values.tensors(), committer));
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
  return selected.empty() ? absl::OkStatus() : committer.CommitUpload(values, selected);
}

}  // namespace stepwell::server
