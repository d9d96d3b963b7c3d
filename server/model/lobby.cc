#include "server/model/lobby.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "server/rounds/awaited.h"
#include "server/rounds/mode.h"

namespace stepwell::server {

struct Lobby::Room {
  struct Guest {
    uint64_t ticket;
    bool has_values;
  };

  std::vector<std::string> Names() const {
    std::vector<std::string> names;
    names.reserve(guests.size());
    for (const auto& [name, guest] : guests) names.push_back(name);
    return names;
  }

  bool complete() const { return guests.size() >= mode.sync().workers(); }

  std::string DescribeAwaited() const {
    if (!complete()) return server::DescribeAwaited(Names(), {}, mode.sync().workers());
    return "the first worker to send the initial values";
  }

  std::string model;
  v1::Mode mode;
  std::map<std::string, Guest, WorkerOrder> guests;
  uint64_t founder = 0;  // The ticket whose turn it is.
  bool confirmed = false;
  std::optional<absl::Status> outcome;  // Set when the room is dismissed.
  absl::Time since = absl::Now();
};

absl::StatusOr<std::unique_ptr<Lobby::Ticket>> Lobby::Enter(const std::string& model,
                                                            const std::string& worker,
                                                            const v1::Mode& mode, bool has_values) {
  const absl::MutexLock lock(&mu_);
  std::shared_ptr<Room>& room = rooms_[model];
  if (!room) room = std::make_shared<Room>(Room{.model = model, .mode = WithDefaults(mode)});
  const auto earlier = room->guests.find(worker);
  const bool no_seat = earlier == room->guests.end() && room->mode.has_sync() && room->complete();
  if (no_seat || (IsSet(mode) && DescribeMode(mode) != DescribeMode(room->mode))) {
    return InvalidArgument("the model is being created for ", DescribeMode(room->mode), " by ",
                           DescribeWorkers(room->Names()),
                           "; give every worker the same mode, and start only that many");
  }
  if (earlier != room->guests.end() && earlier->second.ticket == room->founder &&
      !room->confirmed) {
    room->founder = 0;
  }
  room->guests[worker] = {++last_ticket_, has_values};
  changed_.SignalAll();
  return std::make_unique<Ticket>(*this, room, worker, last_ticket_);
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

Lobby::Ticket::Ticket(Lobby& lobby, std::shared_ptr<Room> room, std::string worker, uint64_t number)
    : lobby_(lobby), room_(std::move(room)), worker_(std::move(worker)), number_(number) {}

Lobby::Ticket::~Ticket() {
  const absl::MutexLock lock(&lobby_.mu_);
  if (room_->outcome) return;
  if (CheckCurrent().ok()) room_->guests.erase(worker_);
  if (room_->founder == number_) {
    room_->founder = 0;
    room_->confirmed = false;
  }
  if (room_->guests.empty() && room_->founder == 0) Dismiss(absl::OkStatus());
  lobby_.changed_.SignalAll();
}

const v1::Mode& Lobby::Ticket::mode() const { return room_->mode; }

absl::StatusOr<bool> Lobby::Ticket::AwaitTurn(Waiter& waiter) {
  const absl::MutexLock lock(&lobby_.mu_);
  while (true) {
    RETURN_IF_ERROR(CheckCurrent());
    if (const std::optional<absl::Status>& outcome = room_->outcome) {
      RETURN_IF_ERROR(*outcome);
      return false;
    }
    if (room_->complete() && room_->founder == 0) {
      const auto first = std::ranges::find_if(
          room_->guests, [](const auto& guest) { return guest.second.has_values; });
      if (first == room_->guests.end()) {
        Dismiss(NotFound("there is no such model; give its parameters and optimizer to create it"));
        continue;
      }
      if (first->second.ticket == number_) {
        room_->founder = number_;
        return true;
      }
    }
    RETURN_IF_ERROR(
        waiter.Wait(lobby_.mu_, lobby_.changed_, [&] { return room_->DescribeAwaited(); }));
  }
}

absl::Status Lobby::Ticket::Confirm() {
  const absl::MutexLock lock(&lobby_.mu_);
  RETURN_IF_ERROR(CheckCurrent());
  room_->confirmed = true;
  return absl::OkStatus();
}

void Lobby::Ticket::Created() {
  const absl::MutexLock lock(&lobby_.mu_);
  Dismiss(absl::OkStatus());
}

absl::Status Lobby::Ticket::CheckCurrent() const {
  const auto guest = room_->guests.find(worker_);
  if (guest != room_->guests.end() && guest->second.ticket == number_) return absl::OkStatus();
  return Fenced("this worker is opening the model again elsewhere; give each process a worker ",
                "name of its own");
}

void Lobby::Ticket::Dismiss(absl::Status outcome) {
  room_->outcome = std::move(outcome);
  lobby_.rooms_.erase(room_->model);
  lobby_.changed_.SignalAll();
}

}  // namespace stepwell::server
