#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/catalog/lobby.h"
#include "server/catalog/model.h"
#include "server/replica/context.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// The models of a server that is alone, or of the cluster that it leads, by name. Thread-safe. A
// Model that it returns must not outlive it.
class Catalog {
 public:
  // Reads the catalog entries on the context's volume. Models are loaded later, as they are needed.
  // `link` is null for a lone server, and must otherwise outlive the catalog. Blocks.
  static absl::StatusOr<std::unique_ptr<Catalog>> Start(std::shared_ptr<Context> context,
                                                        PeerLink* link);

  // Without Stop first, this is as a crash: nothing more is written.
  ~Catalog();

  // Wakes every waiting call, so that it notices that the server is stopping.
  void WakeWaiters();
  // Snapshots every model that has changed. No other call may be under way, and only Status may
  // follow. Blocks.
  absl::Status Stop();

  // Seats a worker. If there is no such model it waits for the other workers, and one of them
  // creates it, with the values that its `receive` brings. `ask` is as for Lobby::Place::AwaitTurn.
  absl::StatusOr<v1::OpenResponse::Opened> Open(const v1::OpenRequest& request, Waiter& waiter,
                                                ReceiveValues receive,
                                                Lobby::Ask ask = absl::OkStatus);

  // Creates a model from a job and the values that `receive` brings, unless this is a retry.
  absl::Status Import(const v1::ImportRequest& request, ReceiveValues receive);

  // As Model::Publish. If there is no such model, it is first created with no version.
  absl::StatusOr<uint64_t> Publish(const v1::PublishRequest& request, ReceiveValues receive,
                                   Waiter& waiter);

  // Soon after a start, these block until the model has been inspected.
  absl::StatusOr<std::shared_ptr<Model>> Find(const std::string& name) const;
  // The same, but tells a model that was deleted from one that the volume has lost.
  absl::StatusOr<std::shared_ptr<Model>> Find(const v1::Session& session) const;
  // Waits for the model to be created.
  absl::StatusOr<std::shared_ptr<Model>> Await(const std::string& name, Waiter& waiter);

  absl::Status Delete(const v1::DeleteRequest& request);

  // For a call about `model` that has failed for want of memory or disk. If other models can give
  // up enough, they do, and the call is to be repeated: the result is then Unavailable. Blocks.
  absl::Status MakeRoom(const absl::Status& failure, const std::string& model);

  // Describes one model, if there is such, or all for an empty name. Never waits for a step.
  v1::GetStatusResponse Status(const std::string& model = "") const;
  // All that an operator is shown. Does not block.
  Overview Survey() const;

  // The models that are not deleted, in order of name. Does not block.
  std::vector<std::shared_ptr<Model>> Models() const;

  Context& context() { return context_; }

  // With ModelOptions::manual no alarm rings, and the owner calls these in their place. Watch
  // greets the followers, and Tend does the models' background work.
  void Watch();
  void Tend();

 private:
  Catalog(std::shared_ptr<Context> context, PeerLink* link);

  absl::Status ReadEntries();
  std::shared_ptr<Model> NewModel(std::shared_ptr<storage::ModelFolder> folder,
                                  stored::CatalogEntry entry, absl::Status damage = {});
  void Insert(std::shared_ptr<Model> model);
  void SweepFollowers();

  // Creates a model, which commits once `receive` has succeeded. AlreadyExists if the name is
  // taken.
  absl::Status Create(stored::ModelHeader header, uint64_t import_request_id,
                      const TensorList& declared, const Attachments& attachments,
                      ReceiveValues receive);
  absl::StatusOr<uint64_t> ReserveName(const std::string& name);

  // Each returns whether it has freed anything, and frees nothing if it could not meet the
  // `shortfall`. FreeMemory unloads the model that has been idle longest, other than `needy`, or
  // else empties the tables' caches. FreeDisk takes snapshots, which empty the logs.
  bool FreeMemory(const absl::Status& shortfall, const std::string& needy);
  bool FreeDisk(const absl::Status& shortfall);

  const std::shared_ptr<Context> shared_context_;
  Context& context_ = *shared_context_;
  Cluster cluster_;
  Lobby lobby_;

  // Keeps a sweep from seeing a new model's id without the model.
  Turnstile ids_;
  mutable absl::Mutex mu_;
  absl::CondVar created_;
  std::map<std::string, std::shared_ptr<Model>> models_ ABSL_GUARDED_BY(mu_);
  // The id of each model being created.
  std::map<std::string, uint64_t> creating_ ABSL_GUARDED_BY(mu_);

  Turnstile making_room_;
  absl::Time made_room_at_ = absl::InfinitePast();  // Guarded by `making_room_`.

  std::atomic<bool> sweep_due_ = false;
  // Only Watch uses these: what it last saw of the followers.
  uint64_t known_starts_ = 0;
  bool were_well_ = false;

  Alarm watch_;
  Alarm sweep_;
};

}  // namespace stepwell::server
