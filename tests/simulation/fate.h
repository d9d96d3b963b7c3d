#pragma once

#include <spdlog/spdlog.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <random>
#include <stdexcept>
#include <string>

namespace stepwell::simulation {

// A rule of the protocol that a schedule can leave out, to show that the checks would notice. The
// simulation's disks, links and clients break the rule; the server has no switch for it.
enum class Removed : uint8_t {
  kNothing,
  kLateRequestsAreRefused,
  kVotesAreDurable,
  kEveryVoteIsNeeded,
  kDecisionsAreDurable,
  kRetriesKeepTheirNumber,
  kReadsPinEveryShard,
  // These are about standbys.
  kEarlierTermsAreRefused,
  kCommitsAwaitStandbys,
  kOnlyCopiesInSyncArePromoted,
  kRemovalsAreRecordedFirst,
  kLogsAreMatchedByTerm,
  kWipedDisksAreNewCopies,
  kTimeoutsAreUnknownOutcomes,
  kReadsConfirmThePrimary,
  kCopiesComputeAlike,
};

// Thrown when a guarantee is broken. The message starts with its name.
struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Thrown through a server's stack when it is killed, so that it does nothing more.
struct Crash {
  size_t machine;
};

// How often each kind of thing has happened.
using Tally = std::map<std::string, uint64_t>;

// The one source of chance in a schedule.
class Fate {
 public:
  Fate(uint64_t seed, Removed removed, Tally& tally)
      : removed(removed),
        disks_fill(seed % 3 == 1),
        random_(seed),
        tally_(tally),
        fault_percent_(1 + Below(8)) {}

  size_t Below(size_t bound) { return random_() % bound; }

  // Whether this fault happens now. `weight` makes it more likely.
  bool Strikes(const char* fault, size_t weight = 1) {
    if (calm_ || Below(200) >= fault_percent_ * weight) return false;
    Note(fault);
    return true;
  }

  void Note(const char* event) {
    spdlog::debug("{}", event);
    ++tally_[event];
  }

  // No more faults.
  void Calm() { calm_ = true; }
  bool calm() const { return calm_; }

  // A number that differs between two runs if their random draws have differed.
  uint64_t Fingerprint() { return random_(); }

  const Removed removed;
  const bool disks_fill;

 private:
  std::mt19937_64 random_;
  Tally& tally_;
  const size_t fault_percent_;
  bool calm_ = false;
};

}  // namespace stepwell::simulation
