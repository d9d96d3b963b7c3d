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

  // The other followers get an empty request, which renews their holds.
  absl::StatusOr<peer::Response> Ask(size_t follower, const peer::Request::ReadFile& part) {
    std::vector requests(cluster_.followers(), about_);
    for (peer::Request& request : requests) request.mutable_read_file();
    *requests[follower].mutable_read_file() = part;
    ASSIGN_OR_RETURN(Cluster::Responses responses, cluster_.Send(std::move(requests)));
    return std::move(responses.by_follower[follower]);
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
    peer::Request::ReadFile part = About(file);
    for (size_t done = 0; done < out.size(); done += part.bytes()) {
      part.set_offset(offset + done);
      part.set_bytes(std::min<size_t>(out.size() - done, kMostFilePartBytes));
      ASSIGN_OR_RETURN(const peer::Response read, hold_->Ask(follower_, part));
      const std::string& bytes = read.file_part();
      if (bytes.size() != part.bytes()) return Unavailable("a follower sent too little of a file");
      std::memcpy(&out[done], bytes.data(), bytes.size());
    }
    return absl::OkStatus();
  }

  absl::Status Verify(int file) override {
    peer::Request::ReadFile whole = About(file);
    whole.set_verify(true);
    return hold_->Ask(follower_, whole).status();
  }

 private:
  peer::Request::ReadFile About(int file) const {
    peer::Request::ReadFile part;
    part.set_record(record_);
    part.set_file(file);
    return part;
  }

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

// Whether every shard's part of that state is held, and every blob that it refers to.
bool IsWhole(const HeldModel& held, const stored::RecordNumbers& numbers) {
  const auto is_held = [&](size_t shard, const std::string& key) {
    return std::ranges::any_of(held.records[shard],
                               [&](const auto& record) { return record->files().key() == key; });
  };
  for (size_t shard = 0; shard < held.records.size(); ++shard) {
    const uint64_t number = shard == 0 ? numbers.lead() : numbers.followers();
    if (!is_held(shard, ModelFolder::StateKey(number))) return false;
  }
  const auto blobs = held.blobs.find(numbers.lead());
  return blobs == held.blobs.end() ||
         std::ranges::all_of(blobs->second, [&](const auto& key) { return is_held(0, key); });
}

}  // namespace

absl::StatusOr<HeldModel> HoldModel(Cluster& cluster, const std::shared_ptr<ModelFolder>& folder,
                                    const stored::CatalogEntry& entry,
                                    std::vector<stored::CheckpointEntry> checkpoints) {
  Context& context = cluster.context();
  ASSIGN_OR_RETURN(const stored::Manifest snapshot,
                   DescribeRecord(context, *folder, entry.snapshot().lead()));
  HeldModel held{.entry = entry,
                 .step = snapshot.model().rounds().step(),
                 .checkpoints = std::move(checkpoints)};
  held.records.resize(context.options.shards());

  std::set<std::string> local;
  std::set<uint64_t> remote;
  const auto want = [&](const stored::RecordNumbers& numbers, const stored::Manifest& manifest) {
    std::set<std::string>& blobs = held.blobs[numbers.lead()];
    ListBlobs(manifest.model(), blobs);
    local.insert(blobs.begin(), blobs.end());
    local.insert(ModelFolder::StateKey(numbers.lead()));
    remote.insert(numbers.followers());
  };
  want(entry.snapshot(), snapshot);
  for (const stored::CheckpointEntry& each : held.checkpoints) {
    const auto manifest = DescribeRecord(context, *folder, each.record().lead());
    if (absl::IsDataLoss(manifest.status())) continue;
    RETURN_IF_ERROR(manifest.status());
    want(each.record(), *manifest);
  }

  RETURN_IF_ERROR(HoldHere(*folder, local, held));
  if (cluster.followers() > 0) {
    RETURN_IF_ERROR(HoldOnFollowers(
        std::make_shared<RemoteHold>(cluster, folder->id(), entry.name()), remote, held));
  }
  RETURN_IF_ERROR(LeaveOutIncomplete(held));
  return held;
}

absl::Status LeaveOutIncomplete(HeldModel& held) {
  if (!IsWhole(held, held.entry.snapshot())) {
    return StateLost("a file of its snapshot is missing or damaged");
  }
  for (stored::CheckpointEntry& each : std::exchange(held.checkpoints, {})) {
    if (IsWhole(held, each.record())) {
      held.checkpoints.push_back(std::move(each));
    } else {
      held.damaged_checkpoints.push_back(each.checkpoint().name());
    }
  }
  return absl::OkStatus();
}

}  // namespace stepwell::server
