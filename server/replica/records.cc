#include "server/replica/records.h"

#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/tables/shortages.h"

namespace stepwell::server {

using storage::ModelFolder;

absl::Status SaveRecord(ModelFolder& folder, uint64_t record, Image image) {
  const std::string key = ModelFolder::StateKey(record);
  // The rows come first, since a step that has to evict some waits for them.
  absl::Status status = std::exchange(image.rows, nullptr)->Save(key, image.manifest);
  if (status.ok()) status = folder.records().Record(key, std::move(image.manifest), *image.chunks);
  return absl::IsResourceExhausted(status) ? ShortOfDisk(status) : status;
}

absl::Status AsLoss(const absl::Status& status, const Context& context) {
  if (!absl::IsNotFound(status)) return status;
  if (context.options.shard == 0) return StateLost("a file is missing: ", status.message());
  return StateLost("it lacks its part of a snapshot or checkpoint, so its data directory is older ",
                   "than the cluster; put back the right one");
}

absl::StatusOr<stored::Manifest> DescribeRecord(Context& context, ModelFolder& folder,
                                                uint64_t record) {
  auto manifest = folder.records().Describe(ModelFolder::StateKey(record));
  RETURN_IF_ERROR(AsLoss(manifest.status(), context));
  return manifest;
}

absl::StatusOr<PinnedTensors> PinRecord(Context& context, std::shared_ptr<ModelFolder> folder,
                                        const peer::Request::Open& wanted,
                                        stored::Manifest* manifest) {
  const std::string key = ModelFolder::StateKey(wanted.record());
  auto record = folder->records().Load(key, context.workspace.device);
  RETURN_IF_ERROR(AsLoss(record.status(), context));
  std::vector<v1::Tensor> specs;
  for (const v1::Tensor& spec : record->manifest.tensors()) {
    if (wanted.optimizer_state() || wanted.rows() || spec.role() != v1::ROLE_STATE) {
      specs.push_back(spec);
    }
  }
  PinnedTensors pinned{.included = std::vector<uint32_t>(specs.size()),
                       .chunks = std::move(record->chunks),
                       .with_rows = wanted.rows()};
  std::iota(pinned.included.begin(), pinned.included.end(), 0);
  ASSIGN_OR_RETURN(pinned.list, TensorList::Create(std::move(specs)));
  if (wanted.rows()) {
    ASSIGN_OR_RETURN(pinned.chunks, ReadRecordRows(context.workspace.rows, folder->records(), key,
                                                   record->manifest, std::move(pinned.chunks)));
  }
  pinned.source = std::move(folder);
  if (manifest != nullptr) *manifest = std::move(record->manifest);
  return pinned;
}

RowsOr LookUpInRecord(Context& context, ModelFolder& folder, uint64_t record,
                      std::span<const RowBatch> ids, v1::Rows::Form form) {
  ASSIGN_OR_RETURN(const stored::Manifest manifest, DescribeRecord(context, folder, record));
  ASSIGN_OR_RETURN(const auto tables,
                   TableSet::OpenRecord(context.workspace.rows, folder.records(),
                                        ModelFolder::StateKey(record), manifest));
  return tables->LookUp(ids, form);
}

}  // namespace stepwell::server
