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

absl::StatusOr<PinnedTensors> PinRecord(Context& context,
                                        const std::shared_ptr<ModelFolder>& folder,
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
  PinnedTensors pinned{.included = std::vector<uint32_t>(wanted.has_scan() ? 0 : specs.size()),
                       .chunks = std::move(record->chunks),
                       .with_rows = wanted.rows() || wanted.has_scan()};
  std::iota(pinned.included.begin(), pinned.included.end(), 0);
  ASSIGN_OR_RETURN(pinned.list, TensorList::Create(std::move(specs)));
  // The tables come first in being destroyed, since they use the folder.
  auto source =
      std::make_shared<std::pair<std::shared_ptr<ModelFolder>, std::unique_ptr<TableSet>>>();
  pinned.source = source;
  source->first = folder;
  if (pinned.with_rows) {
    ASSIGN_OR_RETURN(source->second, TableSet::OpenRecord(context.workspace.rows, folder->records(),
                                                          key, record->manifest));
  }
  if (wanted.has_scan()) {
    ASSIGN_OR_RETURN(const uint32_t table, FindTable(*pinned.list, wanted.scan().table()));
    ASSIGN_OR_RETURN(pinned.chunks, source->second->PinScan(table, wanted.scan()));
  } else if (wanted.rows()) {
    pinned.chunks = source->second->PinAfter(std::move(pinned.chunks));
  }
  if (manifest != nullptr) *manifest = std::move(record->manifest);
  return pinned;
}

v1::Version VersionOf(const stored::ModelHeader& header, const TensorList& tensors) {
  v1::Version version;
  version.set_generation(header.generation());
  version.set_step(header.rounds().step());
  version.set_tensors(tensors.values().size());
  version.set_revision(header.revision());
  return version;
}

absl::StatusOr<v1::Update::Header> BeginScan(const v1::PullRequest::Scan& scan,
                                             const stored::ModelHeader& header,
                                             const TensorList& tensors) {
  ASSIGN_OR_RETURN(const uint32_t table, FindTable(tensors, scan.table()));
  v1::Update::Header answer;
  *answer.mutable_version() = VersionOf(header, tensors);
  answer.set_first_tensor(tensors.size());
  *answer.mutable_table() = tensors[table];
  if (!scan.has_since()) return answer;
  if (scan.generation() != 0 && scan.generation() != header.generation()) {
    return FeedBroken(
        absl::StrCat("the model has been restored or replaced since step ", scan.since()));
  }
  if (scan.generation() == 0 && scan.since() < header.reused_steps()) {
    return FeedBroken(absl::StrCat("the model has been restored, so step ", scan.since(),
                                   " means nothing without the generation that it is of"));
  }
  if (scan.since() <= header.rounds().step()) return answer;
  return FeedBroken(absl::StrCat("the model is at step ", header.rounds().step(),
                                 ", and has not reached step ", scan.since()));
}

}  // namespace stepwell::server
