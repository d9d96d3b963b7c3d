#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <map>

#include "base/errors.h"
#include "tests/simulation/job.h"

namespace stepwell::simulation {

// Checks what clients see against the guarantees, and throws Violation.
class Judge {
 public:
  // With `learning`, it fills in `history` from what it is shown.
  Judge(History& history, bool learning) : history_(history), learning_(learning) {}

  bool learning() const { return learning_; }

  // Every tensor of an update, on every shard, is at the step that the update says.
  void CheckValues(const Incoming& update) {
    const uint64_t step = update.header.version().step();
    for (const auto& [name, values] : update.values) {
      if (learning_) history_[step].emplace(name, values);
      if (history_[step][name] == values) continue;
      throw Violation(absl::StrCat("Atomic: tensor ", name, " is not at step ", step));
    }
  }

  // The lead has shown this version. Within a generation, it never goes back.
  void CheckVersion(uint64_t generation, uint64_t step) {
    if (step < reached_[generation]) throw Violation(absl::StrCat("Durable: back at step ", step));
    reached_[generation] = step;
  }

  // A push that was made at step `held` is answered with the next, however often it was sent.
  static void CheckOutcome(const v1::Outcome& outcome, uint64_t held) {
    if (outcome.applied() && outcome.step() == held + 1) return;
    throw Violation(absl::StrCat("Once: a push at step ", held, " made step ", outcome.step()));
  }

  // Accepts Unavailable and the `expected` codes. Any other error means lost state or a server bug.
  static void CheckError(Fate& fate, const absl::Status& status,
                         std::initializer_list<absl::StatusCode> expected = {}) {
    if (!status.ok()) spdlog::debug("a client hears {}", status.ToString());
    if (status.ok() || absl::IsUnavailable(status)) return;
    if (fate.disks_fill && absl::IsResourceExhausted(status)) return fate.Note("refused for room");
    if (std::ranges::count(expected, status.code()) > 0) return;
    throw Violation((status.code() == StateLost.code ? "Durable: " : "Once: ") + status.ToString());
  }

 private:
  History& history_;
  const bool learning_;
  std::map<uint64_t, uint64_t> reached_;  // By generation.
};

}  // namespace stepwell::simulation
