#pragma once

#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "server/model/context.h"
#include "server/model/lobby.h"
#include "server/model/model.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// The models of one server. Thread-safe. A Model that it gives out must be dropped before it is.
class Registry {
 public:
  // Recovers every model on `volume` and starts taking snapshots and checkpoints in the background.
  // `volume` and `observer` must outlive the registry. Blocks.
  static absl::StatusOr<std::unique_ptr<Registry>> Recover(storage::Volume& volume,
                                                           const ModelOptions& options,
                                                           Observer& observer);

  // Without Stop first, this is as a crash: nothing more is written.
  ~Registry();

  // Snapshots every model that has changed, and marks the volume as cleanly stopped. No other call
  // may be under way, and only Status may follow. Blocks.
  absl::Status Stop();

  // Seats a worker. If there is no such model it waits for the other workers, and one of them
  // creates it, with the values that its `receive` brings.
  absl::StatusOr<v1::OpenResponse::Opened> Open(const v1::OpenRequest& request, Waiter& waiter,
                                                ReceiveValues receive);

  absl::StatusOr<std::shared_ptr<Model>> Find(const std::string& name) const;
  // As above, but tells a model that was deleted from one that the volume has lost.
  absl::StatusOr<std::shared_ptr<Model>> Find(const v1::Session& session) const;
  // Waits for the model to be created.
  absl::StatusOr<std::shared_ptr<Model>> Await(const std::string& name, Waiter& waiter);

  absl::Status Delete(const std::string& name);

  // Describes one model, if there is such, or all for an empty name. Never waits for a step.
  v1::GetStatusResponse Status(const std::string& model = "") const;

  Workspace& workspace() { return context_.workspace; }

 private:
  Registry(storage::Volume& volume, const ModelOptions& options, Observer& observer);

  absl::Status RecoverModels();
  absl::Status CheckCreation(const v1::OpenRequest& request, const TensorList& tensors) const;
  absl::Status Create(const v1::OpenRequest& request, const TensorListRef& tensors,
                      Lobby::Ticket& ticket, ReceiveValues receive);
  void Insert(std::unique_ptr<ModelState> state);
  std::vector<std::shared_ptr<Model>> Models() const;
  void MaintainUntilStopped();
  void StopMaintenance();

  Context context_;
  Lobby lobby_;

  mutable absl::Mutex mu_;
  absl::CondVar created_;
  std::map<std::string, std::shared_ptr<Model>> models_ ABSL_GUARDED_BY(mu_);

  absl::Notification stopping_;
  std::thread maintenance_;
};

}  // namespace stepwell::server
