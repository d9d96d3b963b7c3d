#include "server/catalog/lobby.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "server/job/opening.h"
#include "server/job/presence.h"
#include "server/rounds/awaited.h"
#include "server/rounds/mode.h"

namespace stepwell::server {

struct Lobby::Room {
  struct Guest {
    uint64_t number;
    bool has_values;
    // As in its OpenRequest.
    uint64_t process;
    uint64_t count;
    bool asked = false;  // Whether it owes a sign of life.
  };

  std::vector<std::string> Names() const {
    std::vector<std::string> names;
    names.reserve(guests.size());
    for (const auto& [name, guest] : guests) names.push_back(name);
    return names;
  }

  bool complete() const { return guests.size() >= mode.sync().workers(); }

  std::string DescribeAwaited() const {
    if (!complete()) return DescribeAbsent(Names(), mode.sync().workers()) + " to join";
    return "the first worker to send the initial values";
  }

  std::string model;
  v1::Mode mode;
  std::map<std::string, Guest, WorkerOrder> guests;
  uint64_t founder = 0;  // The number of the place whose turn it is.
  bool confirmed = false;
  std::optional<absl::Status> outcome;  // Set when the room is dismissed.
  absl::Time since = absl::Now();
};

absl::Status Lobby::CheckPlaceIsFree(const v1::OpenRequest& request) {
  const auto find = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) -> Room::Guest* {
    const auto room = rooms_.find(request.model());
    if (room == rooms_.end()) return nullptr;
    const auto guest = room->second->guests.find(request.worker());
    return guest == room->second->guests.end() ? nullptr : &guest->second;
  };
  Room::Guest* guest = find();
  if (guest == nullptr || guest->process == 0) return absl::OkStatus();
  if (guest->process == request.process()) {
    return guest->count > request.count() ? OpenIsLate() : absl::OkStatus();
  }
  if (request.takeover()) return absl::OkStatus();
  guest->asked = true;
  changed_.SignalAll();
  for (const absl::Time end = absl::Now() + Presence::kPatience; guest->asked;) {
    if (changed_.WaitWithDeadline(&mu_, end)) return absl::OkStatus();
    guest = find();
    if (guest == nullptr) return absl::OkStatus();
  }
  return SeatIsTaken();
}

void Lobby::Dismiss(Room& room, absl::Status outcome) {
  if (room.outcome) return;
  room.outcome = std::move(outcome);
  rooms_.erase(room.model);
  changed_.SignalAll();
}

void Lobby::SendAway(const std::string& model) {
  const absl::MutexLock lock(&mu_);
  const auto found = rooms_.find(model);
  if (found == rooms_.end()) return;
  const std::shared_ptr<Room> room = found->second;
  Dismiss(*room, Unavailable("the model was imported or published while this worker waited"));
}

void Lobby::WakeWaiters() {
  const absl::MutexLock lock(&mu_);
  changed_.SignalAll();
}

absl::StatusOr<std::unique_ptr<Lobby::Place>> Lobby::Enter(const v1::OpenRequest& request,
                                                           bool has_values) {
  const std::string& model = request.model();
  const std::string& worker = request.worker();
  const v1::Mode& mode = request.mode();
  const absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(CheckPlaceIsFree(request));
  std::shared_ptr<Room>& room = rooms_[model];
  if (!room) room = std::make_shared<Room>(Room{.model = model, .mode = WithDefaults(mode)});
  const auto earlier = room->guests.find(worker);
  const bool no_seat = earlier == room->guests.end() && room->mode.has_sync() && room->complete();
  if (no_seat || (IsSet(mode) && DescribeMode(mode) != DescribeMode(room->mode))) {
    return InvalidArgument("the model is being created for ", DescribeMode(room->mode), " by ",
                           DescribeWorkers(room->Names()),
                           "; give every worker the same mode, and start only that many");
  }
  if (earlier != room->guests.end() && earlier->second.number == room->founder &&
      !room->confirmed) {
    room->founder = 0;
  }
  room->guests[worker] = {++last_number_, has_values, request.process(), request.count()};
  if (room->complete() || earlier != room->guests.end()) changed_.SignalAll();
  return std::make_unique<Place>(*this, room, worker, last_number_);
}

std::vector<ModelOverview> Lobby::Survey() const {
  std::vector<ModelOverview> models;
  const absl::MutexLock lock(&mu_);
  for (const auto& [name, room] : rooms_) {
    ModelOverview& model = models.emplace_back();
    model.forming = true;
    model.waiting = absl::Now() - room->since;
    model.status.set_name(name);
    *model.status.mutable_mode() = room->mode;
    model.status.set_waiting_for(room->DescribeAwaited());
    for (const auto& [worker, guest] : room->guests) model.status.add_workers()->set_name(worker);
  }
  return models;
}

Lobby::Place::Place(Lobby& lobby, std::shared_ptr<Room> room, std::string worker, uint64_t number)
    : lobby_(lobby), room_(std::move(room)), worker_(std::move(worker)), number_(number) {}

Lobby::Place::~Place() {
  const absl::MutexLock lock(&lobby_.mu_);
  if (room_->outcome) return;
  if (CheckCurrent().ok()) room_->guests.erase(worker_);
  if (room_->founder == number_) {
    room_->founder = 0;
    room_->confirmed = false;
  }
  if (room_->guests.empty() && room_->founder == 0) lobby_.Dismiss(*room_, absl::OkStatus());
  lobby_.changed_.SignalAll();
}

const v1::Mode& Lobby::Place::mode() const { return room_->mode; }

absl::StatusOr<bool> Lobby::Place::AwaitTurn(Waiter& waiter, Ask ask) {
  const absl::MutexLock lock(&lobby_.mu_);
  while (true) {
    RETURN_IF_ERROR(CheckCurrent());
    if (const std::optional<absl::Status>& outcome = room_->outcome) {
      RETURN_IF_ERROR(*outcome);
      return false;
    }
    if (room_->guests.at(worker_).asked) {
      lobby_.mu_.Unlock();
      const absl::Status answered = ask();
      lobby_.mu_.Lock();
      RETURN_IF_ERROR(answered);
      if (CheckCurrent().ok()) room_->guests.at(worker_).asked = false;
      lobby_.changed_.SignalAll();
      continue;
    }
    if (room_->complete() && room_->founder == 0) {
      const auto first = std::ranges::find_if(
          room_->guests, [](const auto& guest) { return guest.second.has_values; });
      if (first == room_->guests.end()) {
        lobby_.Dismiss(
            *room_,
            NotFound("there is no such model; give its parameters and optimizer to create it"));
        continue;
      }
      if (first->second.number == number_) {
        room_->founder = number_;
        return true;
      }
    }
    RETURN_IF_ERROR(
        waiter.Wait(lobby_.mu_, lobby_.changed_, [&] { return room_->DescribeAwaited(); }));
  }
}

absl::Status Lobby::Place::Confirm() {
  const absl::MutexLock lock(&lobby_.mu_);
  RETURN_IF_ERROR(CheckCurrent());
  room_->confirmed = true;
  return absl::OkStatus();
}

void Lobby::Place::Created() {
  const absl::MutexLock lock(&lobby_.mu_);
  lobby_.Dismiss(*room_, absl::OkStatus());
}

absl::Status Lobby::Place::CheckCurrent() const {
  const auto guest = room_->guests.find(worker_);
  if (guest != room_->guests.end() && guest->second.number == number_) return absl::OkStatus();
  return Fenced("this worker is opening the model again elsewhere; give each process a worker ",
                "name of its own");
}

}  // namespace stepwell::server
