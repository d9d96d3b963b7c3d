#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/model/context.h"
#include "server/model/lobby.h"
#include "server/model/model.h"
#include "server/model/ticker.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// The models of a server that is alone, or of the cluster that it leads.
// Thread-safe. A Model that it gives out must be dropped before it is.
class Registry {
 public:
  // Recovers every model on `volume` and starts taking snapshots and checkpoints in the background.
  // `volume`, `observer` and `link`, which only the lead of a cluster needs, must outlive the
  // registry. Blocks.
  static absl::StatusOr<std::unique_ptr<Registry>> Recover(storage::Volume& volume,
                                                           const ModelOptions& options,
                                                           Observer& observer,
                                                           ShardLink* link = nullptr);

  // Without Stop first, this is as a crash: nothing more is written.
  ~Registry() = default;

  // Snapshots every model that has changed, and marks the volume as cleanly stopped. No other call
  // may be under way, and only Status may follow. Blocks.
  absl::Status Stop();

  // Seats a worker. If there is no such model it waits for the other workers, and one of them
  // creates it, with the values that its `receive` brings.
  absl::StatusOr<v1::OpenResponse::Opened> Open(const v1::OpenRequest& request, Waiter& waiter,
                                                ReceiveValues receive);

  // Creates a model from a job and the values that `receive` brings, unless this is a retry.
  absl::Status Import(const v1::ImportRequest& request, ReceiveValues receive);

  absl::StatusOr<std::shared_ptr<Model>> Find(const std::string& name) const;
  // As above, but tells a model that was deleted from one that the volume has lost.
  absl::StatusOr<std::shared_ptr<Model>> Find(const v1::Session& session) const;
  // Waits for the model to be created.
  absl::StatusOr<std::shared_ptr<Model>> Await(const std::string& name, Waiter& waiter);

  absl::Status Delete(const v1::DeleteRequest& request);

  // Answers the heartbeats that are being held, for a server that is stopping.
  void AnswerHeartbeats();

  // For a call about `model` that has failed. If that was for want of memory, an idle model or else
  // the tables' caches leave it, and the call is to be repeated: the result is then Unavailable.
  // Blocks.
  absl::Status MakeRoom(const absl::Status& failure, const std::string& model);

  // Describes one model, if there is such, or all for an empty name. Never waits for a step.
  v1::GetStatusResponse Status(const std::string& model = "") const;
  // All that an operator is shown. Never waits for a step or for another server.
  Overview Survey() const;

  Context& context() { return context_; }

  // One turn of each background thread, for an owner that has set `manual`.
  void Watch() { cluster_.Watch(); }
  void Tend();

 private:
  Registry(storage::Volume& volume, const ModelOptions& options, Observer& observer,
           ShardLink* link);

  absl::Status RecoverModels();
  void Insert(std::unique_ptr<ModelState> state);
  std::vector<std::shared_ptr<Model>> Models() const;
  void SweepFollowers();

  // Creation, in registry_create.cc.
  absl::Status CheckCreation(const v1::Hyperparameters& hyperparameters,
                             const TensorList& tensors) const;
  // `receive` is the last thing that can call it off. AlreadyExists if the name is taken.
  absl::Status Create(stored::ModelHeader header, const TensorList& declared,
                      const Attachments& attachments, ReceiveValues receive);
  absl::StatusOr<uint64_t> ClaimName(const std::string& name);

  Context context_;
  Cluster cluster_;
  Lobby lobby_;

  // Held from drawing a model's id to listing it, so that no sweep sees the one without the other.
  absl::Mutex ids_mu_ ABSL_ACQUIRED_BEFORE(mu_);
  mutable absl::Mutex mu_;
  absl::CondVar created_;
  std::map<std::string, std::shared_ptr<Model>> models_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, uint64_t> creating_ ABSL_GUARDED_BY(mu_);  // Their ids.

  absl::Mutex room_mu_ ABSL_ACQUIRED_BEFORE(mu_);
  absl::Time made_room_at_ ABSL_GUARDED_BY(room_mu_) = absl::InfinitePast();

  std::atomic<bool> sweep_due_ = false;
  uint64_t swept_starts_ = 0;  // For Tend alone.

  std::optional<Ticker> watching_;
  std::optional<Ticker> tending_;
};

}  // namespace stepwell::server
