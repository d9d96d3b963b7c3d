#include "server/job/presence.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/rounds/mode.h"

namespace stepwell::server {
namespace {

// The call of a worker that has died keeps its thread for this long.
constexpr absl::Duration kLongestHold = absl::Seconds(10);
constexpr int kBeatsPerLease = 4;

}  // namespace

void Presence::Follow(uint64_t generation, const Roster& roster) {
  const absl::MutexLock lock(&mu_);
  const bool same_generation = std::exchange(generation_, generation) == generation;
  const absl::Duration period = std::min(kLongestHold, LeaseOf(roster.mode()) / kBeatsPerLease);
  const bool hastened = period < std::exchange(period_, period);
  last_session_ = roster.last_session();
  auto ended = std::exchange(workers_, {});
  for (const auto& [name, seat] : roster.seats()) {
    const uint64_t session = seat.stored.session();
    if (session == 0 || !seat.working()) continue;
    if (same_generation && workers_.insert(ended.extract(session)).inserted) {
      if (hastened) workers_[session]->Ask();
      continue;
    }
    Worker& worker = *(workers_[session] = std::make_shared<Worker>());
    worker.name = name;
    worker.process = seat.stored.process();
    worker.due = absl::Now() + kPatience;
  }
  for (const auto& [session, worker] : ended) worker->Ask();
  changed_.SignalAll();
}

std::shared_ptr<Presence::Worker> Presence::Find(const v1::Session& session) {
  const auto found = workers_.find(session.id());
  return session.generation() == generation_ && found != workers_.end() ? found->second : nullptr;
}

bool Presence::Hear(const v1::Session& session) {
  const absl::MutexLock lock(&mu_);
  const std::shared_ptr<Worker> worker = Find(session);
  if (worker) worker->heard = clock_();
  return worker && worker->name == session.worker();
}

Heard Presence::TakeHeard() {
  Heard heard;
  const absl::MutexLock lock(&mu_);
  for (const auto& [session, worker] : workers_) {
    if (const auto when = std::exchange(worker->heard, std::nullopt)) heard[session] = *when;
  }
  return heard;
}

absl::StatusOr<bool> Presence::Hold(const v1::Session& session,
                                    absl::FunctionRef<absl::Status()> check_open) {
  const absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(check_open());
  const std::shared_ptr<Worker> worker = Find(session);
  if (std::pair(session.generation(), session.id()) > std::pair(generation_, last_session_)) {
    return Unavailable("the model has not been recovered");
  }
  if (!worker) return false;
  worker->heard = clock_();
  ++worker->beats;
  ++worker->held;
  worker->due = absl::InfinitePast();
  changed_.SignalAll();

  const uint64_t asked = worker->asked;
  const absl::Time until = absl::Now() + period_;
  while (worker->asked == asked && absl::Now() < until) worker->wake.WaitWithDeadline(&mu_, until);
  const absl::Status open = check_open();
  --worker->held;
  if (open.ok()) worker->due = absl::Now() + kPatience;
  changed_.SignalAll();
  RETURN_IF_ERROR(open);
  return Find(session) != nullptr;
}

void Presence::AnswerAll() {
  const absl::MutexLock lock(&mu_);
  for (const auto& [session, worker] : workers_) worker->Ask();
}

Presence::Sessions Presence::OfOtherProcesses(uint64_t process, const std::string& worker) const {
  Sessions sessions;
  const absl::MutexLock lock(&mu_);
  for (const auto& [session, each] : workers_) {
    if (each->process == 0 || each->process == process) continue;
    if (worker.empty() || each->name == worker) sessions.insert(session);
  }
  return sessions;
}

std::optional<std::string> Presence::FindAlive(const Sessions& sessions) {
  const absl::MutexLock lock(&mu_);
  std::map<uint64_t, uint64_t> beats;
  for (const auto& [session, worker] : workers_) {
    if (!sessions.contains(session)) continue;
    beats[session] = worker->beats;
    worker->Ask();
  }
  while (true) {
    absl::Time until = absl::InfinitePast();
    for (const auto& [session, worker] : workers_) {
      if (!beats.contains(session)) continue;
      if (worker->beats > beats[session]) return worker->name;
      until = std::max(until, worker->held > 0 ? absl::InfiniteFuture() : worker->due);
    }
    if (until <= absl::Now()) return std::nullopt;
    changed_.WaitWithDeadline(&mu_, until);
  }
}

}  // namespace stepwell::server
