#include "server/catalog/held_model.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/commit/held_records.h"
#include "server/job/attachments.h"
#include "server/replica/records.h"

namespace stepwell::server {
namespace {

using storage::ModelFolder;

// Has the followers hold one model's records, until it is destroyed.
class RemoteHold {
 public:
  RemoteHold(Cluster& cluster, uint64_t model, const std::string& name)
      : cluster_(cluster), about_(RequestAbout(model, name)) {}
  RemoteHold(const RemoteHold&) = delete;
  RemoteHold& operator=(const RemoteHold&) = delete;
  ~RemoteHold() { Hold({}).IgnoreError(); }

  absl::StatusOr<Cluster::Responses> Hold(const std::set<uint64_t>& records) {
    peer::Request request = about_;
    request.mutable_hold()->mutable_records()->Add(records.begin(), records.end());
    return cluster_.SendToAll(request);
  }

  absl::Status Read(size_t follower, peer::Request::ReadFile part, std::span<std::byte> out) {
    std::vector requests(cluster_.followers(), about_);
    for (peer::Request& request : requests) request.mutable_read_file();
    while (!out.empty()) {
      part.set_bytes(std::min<size_t>(out.size(), kMostFilePartBytes));
      *requests[follower].mutable_read_file() = part;
      ASSIGN_OR_RETURN(const Cluster::Responses read, cluster_.Send(requests));
      const std::string& bytes = read.by_follower[follower].file_part();
      if (bytes.size() != part.bytes()) return Unavailable("a follower sent too little of a file");
      std::memcpy(out.data(), bytes.data(), bytes.size());
      out = out.subspan(bytes.size());
      part.set_offset(part.offset() + bytes.size());
    }
    return absl::OkStatus();
  }

 private:
  Cluster& cluster_;
  const peer::Request about_;
};

class RemoteRecord final : public storage::HeldRecord {
 public:
  RemoteRecord(std::shared_ptr<RemoteHold> hold, size_t follower, uint64_t record,
               stored::RecordFiles files)
      : hold_(std::move(hold)), follower_(follower), record_(record), files_(std::move(files)) {}

  const stored::RecordFiles& files() const override { return files_; }

  absl::Status Read(int file, uint64_t offset, std::span<std::byte> out) override {
    peer::Request::ReadFile part;
    part.set_record(record_);
    part.set_file(file);
    part.set_offset(offset);
    return hold_->Read(follower_, part, out);
  }

 private:
  const std::shared_ptr<RemoteHold> hold_;
  const size_t follower_;
  const uint64_t record_;
  const stored::RecordFiles files_;
};

// These two add the records to `held`, except any that is missing or damaged.
absl::Status HoldHere(ModelFolder& folder, const std::set<std::string>& keys, HeldModel& held) {
  for (const std::string& key : keys) {
    ASSIGN_OR_RETURN(auto record, HoldIfIntact(folder, key));
    if (record) held.records.front().push_back(std::move(record));
  }
  return absl::OkStatus();
}

absl::Status HoldOnFollowers(const std::shared_ptr<RemoteHold>& hold,
                             const std::set<uint64_t>& records, HeldModel& held) {
  ASSIGN_OR_RETURN(const Cluster::Responses listed, hold->Hold(records));
  for (size_t follower = 0; follower < listed.by_follower.size(); ++follower) {
    for (const uint64_t record : records) {
      const auto& all = listed.by_follower[follower].held();
      const auto files =
          std::ranges::find(all, ModelFolder::StateKey(record), &stored::RecordFiles::key);
      if (files == all.end()) continue;
      held.records[follower + 1].push_back(
          std::make_unique<RemoteRecord>(hold, follower, record, *files));
    }
  }
  return absl::OkStatus();
}

bool IsHeldEverywhere(const HeldModel& held, const stored::RecordNumbers& numbers) {
  for (size_t shard = 0; shard < held.records.size(); ++shard) {
    const std::string key =
        ModelFolder::StateKey(shard == 0 ? numbers.lead() : numbers.followers());
    const auto has_key = [&](const auto& record) { return record->files().key() == key; };
    if (std::ranges::none_of(held.records[shard], has_key)) return false;
  }
  return true;
}

}  // namespace

absl::StatusOr<HeldModel> HoldModel(Cluster& cluster, const std::shared_ptr<ModelFolder>& folder,
                                    const stored::CatalogEntry& entry,
                                    std::vector<stored::CheckpointEntry> checkpoints) {
  Context& context = cluster.context();
  ASSIGN_OR_RETURN(const stored::Manifest snapshot,
                   DescribeRecord(context, *folder, entry.snapshot().lead()));
  HeldModel held{.entry = entry, .step = snapshot.model().rounds().step()};
  held.records.resize(context.options.shards());

  std::set<std::string> blobs;
  ListBlobs(snapshot.model(), blobs);
  std::set<std::string> states = {ModelFolder::StateKey(entry.snapshot().lead())};
  std::set<uint64_t> remote = {entry.snapshot().followers()};
  std::set<std::string> older_blobs;
  for (const stored::CheckpointEntry& each : checkpoints) {
    const auto manifest = DescribeRecord(context, *folder, each.record().lead());
    if (absl::IsDataLoss(manifest.status())) continue;
    RETURN_IF_ERROR(manifest.status());
    ListBlobs(manifest->model(), older_blobs);
    states.insert(ModelFolder::StateKey(each.record().lead()));
    remote.insert(each.record().followers());
  }
  std::erase_if(older_blobs, [&](const std::string& key) { return blobs.contains(key); });

  RETURN_IF_ERROR(HoldHere(*folder, blobs, held));
  const bool has_blobs = held.records.front().size() == blobs.size();
  RETURN_IF_ERROR(HoldHere(*folder, older_blobs, held));
  RETURN_IF_ERROR(HoldHere(*folder, states, held));
  if (cluster.followers() > 0) {
    RETURN_IF_ERROR(HoldOnFollowers(
        std::make_shared<RemoteHold>(cluster, folder->id(), entry.name()), remote, held));
  }
  if (!has_blobs || !IsHeldEverywhere(held, entry.snapshot())) {
    return StateLost("a file of its snapshot is missing or damaged");
  }
  for (stored::CheckpointEntry& each : checkpoints) {
    if (IsHeldEverywhere(held, each.record())) {
      held.checkpoints.push_back(std::move(each));
    } else {
      held.damaged_checkpoints.push_back(each.checkpoint().name());
    }
  }
  return held;
}

}  // namespace stepwell::server
