#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/job/waiter.h"
#include "server/replica/overview.h"
#include "server/rounds/worker_order.h"

namespace stepwell::server {

// Where workers wait for a model that does not exist yet. In Sync its initial values must not
// depend on who was quickest, so they are those of the first worker in order, chosen once all have
// come. In the other modes the first worker to arrive creates the model at once. Thread-safe.
class Lobby {
 private:
  struct Room;

 public:
  // Asks a worker's client for a sign of life, and blocks until that comes or the call fails.
  using Ask = absl::FunctionRef<absl::Status()>;

  // One worker's place in the lobby, which it leaves on destruction.
  class Place {
   public:
    Place(Lobby& lobby, std::shared_ptr<Room> room, std::string worker, uint64_t number);
    Place(const Place&) = delete;
    Place& operator=(const Place&) = delete;
    ~Place();

    // The mode that the model will be created with, with its defaults filled in.
    const v1::Mode& mode() const;

    // Blocks. Returns true when this worker is to send its values, and false when another has
    // created the model. NotFound if no worker has values; Fenced if this one has come in again.
    // It calls `ask` when another process wants its place.
    absl::StatusOr<bool> AwaitTurn(Waiter& waiter, Ask ask);

    // Call this once the values have arrived. If it succeeds, no later Open takes this worker's
    // turn.
    absl::Status Confirm();

    // Lets the others go, because the model now exists.
    void Created();

   private:
    absl::Status CheckCurrent() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(lobby_.mu_);

    Lobby& lobby_;
    const std::shared_ptr<Room> room_;
    const std::string worker_;
    const uint64_t number_;
  };

  // Adds a worker to its model's room. A request with no mode takes that of the others.
  // InvalidArgument if they expect another mode, or if there are enough of them already.
  // AlreadyExists if the worker is here, and alive, in another process, which may take a few
  // seconds to find out.
  absl::StatusOr<std::unique_ptr<Place>> Enter(const v1::OpenRequest& request, bool has_values);

  // Ends the waits for a model that has been imported or published. They fail with Unavailable, so
  // the workers' clients open it again, and find it.
  void SendAway(const std::string& model);

  // Wakes the waiting calls, so that they check whether they are still open.
  void WakeWaiters();

  // The models that workers are waiting to create.
  std::vector<ModelOverview> Survey() const;

 private:
  absl::Status CheckPlaceIsFree(const v1::OpenRequest& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Ends the waits in `room` with `outcome`, unless they have been ended already.
  void Dismiss(Room& room, absl::Status outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  mutable absl::Mutex mu_;  // Guards the rooms' contents too.
  absl::CondVar changed_;
  std::map<std::string, std::shared_ptr<Room>> rooms_ ABSL_GUARDED_BY(mu_);
  uint64_t last_number_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace stepwell::server
