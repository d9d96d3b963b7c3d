#pragma once

#include <gtest/gtest.h>

#include <map>
#include <optional>
#include <string>

#include "server/rounds/coordinator.h"
#include "server/rounds/mode.h"
#include "tests/support/status_matchers.h"

namespace stepwell::server {

// Plays the driver's part: whatever the coordinator proposes is committed at once.
class Rounds : public ::testing::Test {
 protected:
  static constexpr size_t kSeats = 5;

  absl::Status Open(const std::string& worker, const v1::Mode& mode) {
    coordinator_.AdvanceTo(now_, {});
    ASSIGN_OR_RETURN(const stored::Opened opened,
                     coordinator_.PlanOpen(worker, WithDefaults(mode), kSeats));
    coordinator_.Apply(opened);
    sessions_[worker].set_worker(worker);
    sessions_[worker].set_id(opened.session());
    Pass(0, {worker});
    return absl::OkStatus();
  }

  absl::Status Open(const std::string& worker, uint32_t workers = 2) {
    v1::Mode mode;
    mode.mutable_sync()->set_workers(workers);
    return Open(worker, mode);
  }

  void OpenBoth() {
    ASSERT_OK(Open("0"));
    ASSERT_OK(Open("1"));
  }

  absl::Status Push(const std::string& worker, v1::Push push = {}) {
    Pass(0, {worker});
    push.set_sequence(++sequence_);
    RETURN_IF_ERROR(coordinator_.Lookup(sessions_[worker], sequence_).status());
    turned_away_ = coordinator_.TurnAway(sessions_[worker], push);
    if (!turned_away_) RETURN_IF_ERROR(coordinator_.Admit(worker, push));
    StepIfReady();
    return absl::OkStatus();
  }

  void Close(const std::string& worker) {
    stored::Finished finished;
    finished.set_worker(worker);
    coordinator_.Apply(finished);
    StepIfReady();
  }

  // Lets time go by, at the end of which these workers are heard from.
  void Pass(double seconds, std::initializer_list<std::string> heard = {}) {
    now_ += absl::Seconds(seconds);
    Heard sessions;
    for (const std::string& worker : heard) sessions[sessions_[worker].id()] = now_;
    coordinator_.AdvanceTo(now_, sessions);
    StepIfReady();
  }

  void StepIfReady() {
    if (const auto stepped = coordinator_.PlanStep()) coordinator_.Apply(*stepped);
  }

  void Restart() { coordinator_ = Coordinator(coordinator_.roster().Save()); }
  uint64_t step() const { return coordinator_.roster().step(); }

  Coordinator coordinator_{stored::Rounds()};
  std::map<std::string, v1::Session> sessions_;
  uint64_t sequence_ = 0;
  absl::Time now_;
  std::optional<v1::Outcome> turned_away_;  // If the last push was.
};

}  // namespace stepwell::server
