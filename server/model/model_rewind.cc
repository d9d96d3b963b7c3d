// The calls of Model that take it back in time, to a checkpoint or to its snapshot.

#include <spdlog/spdlog.h>

#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/model/model.h"
#include "server/model/retention.h"
#include "server/tables/short_of_memory.h"

namespace stepwell::server {
namespace {

constexpr std::string_view kReplacedPrefix = "before-restore-";

// The checkpoint of the state that the restore to `generation` replaces.
std::string NameOfReplaced(uint64_t generation) {
  return absl::StrCat(std::string(kReplacedPrefix), generation);
}

absl::Status RemoveSurplusReplaced(const ModelStore& store) {
  ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> all, store.ListCheckpoints());
  std::vector<v1::Checkpoint> replaced;
  for (const v1::Checkpoint& checkpoint : all) {
    const std::string& name = checkpoint.name();
    uint64_t generation = 0;
    if (!name.starts_with(kReplacedPrefix) ||
        !absl::SimpleAtoi(name.substr(kReplacedPrefix.size()), &generation)) {
      continue;
    }
    // A user may choose such a name too, but then there was a request for it.
    ASSIGN_OR_RETURN(const stored::Manifest manifest, store.DescribeCheckpoint(name));
    if (manifest.request_id() == 0) replaced.push_back(checkpoint);
  }
  for (const std::string& surplus : SurplusReplaced(replaced)) {
    RETURN_IF_ERROR(store.RemoveCheckpoint(surplus));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::RestoreResponse> Model::Restore(const std::string& name, uint64_t request_id) {
  const absl::MutexLock records_lock(&records_mu_);
  absl::StatusOr<v1::RestoreResponse> response = RestoreHere(name, request_id);
  if (!response.ok()) return response;
  WarnOnFailure(RemoveSurplusReplaced(store_), "remove the old checkpoints of");
  Prune();
  return response;
}

absl::StatusOr<v1::RestoreResponse> Model::RestoreHere(const std::string& name,
                                                       uint64_t request_id) {
  const absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(Wake());
  if (const stored::ModelHeader& header = driver_->state().header();
      request_id != 0 && header.restore_request_id() == request_id) {
    return header.restore_response();
  }
  // The checkpoint goes from disk to disk, so the model is never in memory twice.
  ASSIGN_OR_RETURN(storage::LoadedRecord checkpoint, store_.LoadCheckpoint(name));
  RETURN_IF_ERROR(cluster_.Verdict());
  ASSIGN_OR_RETURN(const uint64_t generation, context_.NewGeneration());
  const auto manifest = PlanRestore(checkpoint.manifest, generation, request_id);
  const absl::Status committed =
      manifest.ok() ? store_.SaveSnapshot({*manifest, std::move(checkpoint.chunks)})
                    : manifest.status();
  if (!committed.ok()) {
    // Each try saves its own. After a commit in doubt the volume refuses this too, and so keeps it.
    store_.RemoveCheckpoint(NameOfReplaced(generation)).IgnoreError();
    driver_->state().shard().ReleaseSurplus();
    return committed;
  }

  context_.volume.journal().Cut(id_);
  WarnOnFailure(context_.volume.journal().Truncate(id_, manifest->model().journal_position()),
                "empty the journal of");
  RETURN_IF_ERROR(Reload(/*roll_back=*/false));
  if (!driver_) PublishUnloaded(manifest->model());
  spdlog::info("restored model {} to checkpoint {}", Quoted(name_), Quoted(name));
  return manifest->model().restore_response();
}

// Saves the state that is to be replaced, has the followers copy their parts of the checkpoint, and
// returns the manifest of the snapshot that commits those.
absl::StatusOr<stored::Manifest> Model::PlanRestore(const stored::Manifest& checkpoint,
                                                    uint64_t generation, uint64_t request_id) {
  ModelState& state = driver_->state();
  ASSIGN_OR_RETURN(const TensorListRef tensors, TensorList::Create(checkpoint.tensors()));
  RETURN_IF_ERROR(state.shard().ReserveAtLeast(
      Shard::Footprint(*tensors, checkpoint.model().promised_slots())));

  const std::string saved_as = NameOfReplaced(generation);
  ASSIGN_OR_RETURN(Image replaced, CaptureCheckpoint(saved_as));
  RETURN_IF_ERROR(store_.SaveCheckpoint(std::move(replaced)).status());

  peer::Order order;
  order.mutable_restore()->set_record(checkpoint.model().ticket());
  cluster_.EndEpoch();
  ASSIGN_OR_RETURN(const Cluster::Reports copied, state.remote().Give(order));

  stored::Manifest manifest;
  *manifest.mutable_tensors() = checkpoint.tensors();
  stored::ModelHeader& header = *manifest.mutable_model() = checkpoint.model();
  Roster roster(header.rounds());
  roster.EndSessions();
  *header.mutable_rounds() = roster.Save();
  header.set_generation(generation);
  header.set_ticket(copied.ticket);
  header.set_journal_position(state.header().journal_position());
  header.set_restore_request_id(request_id);
  header.mutable_restore_response()->set_generation(generation);
  header.mutable_restore_response()->set_step(roster.step());
  header.mutable_restore_response()->set_saved_as(saved_as);
  return manifest;
}

// A follower that has restarted loads nothing until it is told where the model is. Steps would tell
// it too, but this finds a loss at once, and has it ready for them.
void Model::SettleFollowers() {
  {
    const absl::MutexLock lock(&mu_);
    if (gone_.ok()) UnloadFollowers();
    if (!driver_) return;
    RemoteParts& remote = driver_->state().remote();
    if (!remote.settled() && !remote.lost_steps()) {
      const absl::Status known = remote.loss();
      remote.Settle().IgnoreError();
      if (remote.loss() != known) WarnOnFailure(remote.loss(), "recover");
    }
    if (!remote.lost_steps()) return;
  }
  const absl::MutexLock records_lock(&records_mu_);
  const absl::MutexLock lock(&mu_);
  if (!driver_ || !driver_->state().remote().lost_steps()) return;
  const absl::Status status = Reload(/*roll_back=*/true);
  WarnOnFailure(status, "roll back");
  if (!status.ok()) return;
  spdlog::warn("rolled back model {} to step {}, as a follower lost the later ones", Quoted(name_),
               driver_->state().roster().step());
}

absl::Status Model::Reload(bool roll_back) {
  MemoryBudget::Reservation memory = driver_->state().shard().TakeReservation();
  driver_.reset();
  changed_.SignalAll();
  auto state = ModelState::Recover(cluster_, id_, std::move(memory));
  const absl::Status status = state.ok() && roll_back ? (*state)->CommitRollback() : state.status();
  if (!roll_back && IsShortOfMemory(status)) {  // Its tables are larger than they were.
    Unload();
    return absl::OkStatus();
  }
  if (!status.ok()) {
    gone_ = Annotate(status, "the model went back to a record, and needs a restart of the server");
    return gone_;
  }
  driver_ = std::make_unique<Driver>(context_, *std::move(state));
  ResetSaved();
  return absl::OkStatus();
}

}  // namespace stepwell::server
