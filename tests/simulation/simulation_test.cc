// Seeded schedules of loss, duplication, delay, restart and faults of the disk, through the real
// catalog, followers, standbys and logs. A failure names its seed, and the same seed always gives
// the same schedule.

#include <gtest/gtest.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <string_view>

#include "base/locks.h"
#include "tests/simulation/actors.h"
#include "tests/simulation/seeds.h"

namespace stepwell::simulation {
namespace {

using server::Durability;

constexpr uint64_t kBatches = 10;
constexpr uint64_t kSchedulesPerBatch = 1000;
constexpr int kStormyTurns = 400;
constexpr int kCalmRounds = 400;

bool IsAlone(uint64_t seed) { return seed % 16 == 0; }

// Ends a schedule. With no more faults, the job must finish and leave nothing behind.
void Finish(Scene& scene, std::deque<Worker>& workers) {
  scene.fate.Calm();
  World& world = scene.world;
  for (int round = 0; round < kCalmRounds; ++round) {
    if (!world.Mend()) continue;
    if (!world.lead().Find(kModel).ok()) CreateModel(scene, kModel);
    if (scene.judge.learning()) ShowJudge(scene);
    for (Worker& worker : workers) worker.Act();
    if (round % 4 == 0) world.Stir();
    if (!world.Mend()) continue;

    const v1::GetStatusResponse status = world.lead().Status();
    const auto done = [&](const Worker& worker) {
      return worker.IsAt(status.models(0).generation(), kLastStep);
    };
    if (status.models().empty() || !std::ranges::all_of(workers, done)) continue;
    for (size_t shard = 1; shard < world.shards(); ++shard) {
      const size_t held = world.volume(shard).ListModels()->size();
      if (std::cmp_not_equal(held, status.models_size()))
        throw Violation("Bounded: a part is left");
    }
    return;
  }
  throw Violation("Progress: stuck on " + scene.last_setback.ToString());
}

void Play(Fate& fate, size_t shards, Durability durability, uint32_t worker_count, bool with_table,
          Judge judge, Copying copying = {}) {
  World world(fate, shards, durability, copying);
  Scene scene{.fate = fate,
              .world = world,
              .judge = judge,
              .workers = worker_count,
              .with_table = with_table};
  std::deque<Worker> workers;
  for (uint32_t rank = 0; rank < worker_count; ++rank) workers.emplace_back(scene, rank);
  Reader reader(scene);

  const bool has_standbys = copying.copies > 1;
  for (int round = 0; has_standbys && round < 8; ++round) world.Mend();
  const int turns = has_standbys ? kStormyTurns / 2 : kStormyTurns;
  for (int turn = 0; turn < turns && !fate.calm(); ++turn) {
    const size_t choice = fate.Below(40);
    if (choice < 8) {
      world.Stir();
    } else if (choice < 11) {
      reader.Act();
    } else if (choice < 12) {
      Administer(scene);
    } else if (choice < 14) {
      CreateModel(scene, kModel);
    } else {
      workers[fate.Below(worker_count)].Act();
    }
  }
  Finish(scene, workers);
}

class Simulation : public ::testing::TestWithParam<uint64_t> {
 protected:
  Simulation() {
    spdlog::set_level(spdlog::level::off);
    TurnOffDeadlockDetection();
    for (uint32_t workers = 1; workers <= 3; ++workers) {
      for (const bool table : {false, true}) {
        Tally ignored;
        Fate fate(0, Removed::kNothing, ignored);
        fate.Calm();
        Play(fate, 1, Durability::kJournal, workers, table,
             Judge(histories_[{workers, table}], /*learning=*/true));
      }
    }
  }

  // Returns the schedule's fingerprint.
  virtual uint64_t RunSchedule(uint64_t seed, Removed removed) {
    Fate fate(seed, removed, tally_);
    const size_t shards = IsAlone(seed) ? 1 : 2 + fate.Below(2);
    const Durability durability = fate.Below(3) == 0 ? Durability::kSnapshot : Durability::kJournal;
    const uint32_t workers = 1 + fate.Below(3);
    const bool table = seed % 5 == 0;  // Such a schedule takes several times as long.
    Play(fate, shards, durability, workers, table,
         Judge(histories_[{workers, table}], /*learning=*/false));
    return fate.Fingerprint();
  }

  // Whether, without this rule, some cluster is seen to break that guarantee. One fault can break
  // several, and which shows first depends on the seed.
  bool Breaks(Removed removed, std::string_view guarantee) {
    for (uint64_t seed = 0; seed < kBatches * kSchedulesPerBatch; ++seed) {
      if (IsAlone(seed)) continue;
      try {
        RunSchedule(seed, removed);
      } catch (const Violation& violation) {
        std::cout << "seed " << seed << ": " << violation.what() << '\n';
        if (std::string_view(violation.what()).starts_with(guarantee)) return true;
      }
    }
    return false;
  }

  std::map<std::pair<uint32_t, bool>, History> histories_;  // By workers, and with a table or not.
  Tally tally_;
};

// Every shard has standbys, and an arbiter.
class Standbys : public Simulation {
 protected:
  uint64_t RunSchedule(uint64_t seed, Removed removed) override {
    Fate fate(seed, removed, tally_);
    const size_t shards = seed % 8 == 7 ? 2 : 1;
    const Copying copying{.copies = fate.Below(6) == 0 ? 3U : 2U,
                          .min_copies = fate.Below(4) == 0 ? 2 : 1};
    const uint32_t workers = 1 + fate.Below(2);
    const bool table = seed % 11 == 0;
    Play(fate, shards, Durability::kJournal, workers, table,
         Judge(histories_[{workers, table}], /*learning=*/false), copying);
    return fate.Fingerprint();
  }
};

// STEPWELL_SIMULATION_BATCHES asks for more.
uint64_t BatchesWithStandbys() {
  const char* const given = std::getenv("STEPWELL_SIMULATION_BATCHES");
  return given != nullptr ? std::stoull(given) : kBatches;
}

TEST_P(Simulation, KeepsAtomicDurableOnceAndProgress) {
  const auto play = [&](uint64_t seed) { RunSchedule(seed, Removed::kNothing); };
  if (!PlaySeeds(GetParam() * kSchedulesPerBatch, kSchedulesPerBatch, play)) return;
  for (const auto& [event, count] : tally_) std::cout << event << ": " << count << '\n';
  EXPECT_GT(tally_["model unloaded"], 0);
  for (const char* event :
       {"message lost", "answer lost", "message duplicated", "message delayed", "write in doubt",
        "lead killed in mid-change", "follower killed in mid-change", "worker restarted",
        "worker rolled back", "push answered", "read checked", "snapshot", "power cut",
        "killed in mid-write", "read failed", "disk filled", "write refused", "refused for room"}) {
    EXPECT_GT(tally_[event], kSchedulesPerBatch / 4) << event;
  }
}

INSTANTIATE_TEST_SUITE_P(Schedules, Simulation, ::testing::Range(uint64_t{0}, kBatches));

TEST_F(Simulation, ASeedAlwaysGivesTheSameSchedule) {
  for (uint64_t seed = 0; seed < 50; ++seed)
    EXPECT_EQ(RunSchedule(seed, Removed::kNothing), RunSchedule(seed, Removed::kNothing)) << seed;
}

TEST_F(Simulation, CatchesALatePrepareThatIsNotRefused) {
  EXPECT_TRUE(Breaks(Removed::kLateRequestsAreRefused, "Durable"));
}

TEST_F(Simulation, CatchesACommitThatLacksAVote) {
  EXPECT_TRUE(Breaks(Removed::kEveryVoteIsNeeded, "Durable"));
}

TEST_F(Simulation, CatchesADecisionThatIsNotDurable) {
  EXPECT_TRUE(Breaks(Removed::kDecisionsAreDurable, "Durable"));
}

TEST_F(Simulation, CatchesAVoteThatIsNotDurable) {
  EXPECT_TRUE(Breaks(Removed::kVotesAreDurable, "Durable"));
}

TEST_F(Simulation, CatchesARetryThatIsTakenForANewPush) {
  EXPECT_TRUE(Breaks(Removed::kRetriesKeepTheirNumber, "Once"));
}

TEST_F(Simulation, CatchesAReadThatPinsOnlyTheLead) {
  EXPECT_TRUE(Breaks(Removed::kReadsPinEveryShard, "Atomic"));
}

TEST_P(Standbys, KeepsAtomicDurableOnceAndSame) {
  const auto play = [&](uint64_t seed) { RunSchedule(seed, Removed::kNothing); };
  if (!PlaySeeds(GetParam() * kSchedulesPerBatch, kSchedulesPerBatch, play)) return;
  for (const auto& [event, count] : tally_) std::cout << event << ": " << count << '\n';
  EXPECT_GT(tally_["became the primary"], 2 * kSchedulesPerBatch);
  for (const char* event :
       {"disk lost", "server frozen", "clock jumped", "arbiter cut off", "swap took effect late",
        "swap's answer lost", "shipment delayed", "shipment cut short", "switchover",
        "standby hurried in mid-commit", "hashes compared", "push answered", "read checked"}) {
    EXPECT_GT(tally_[event], kSchedulesPerBatch / 10) << event;
  }
}

INSTANTIATE_TEST_SUITE_P(Schedules, Standbys, ::testing::Range(uint64_t{0}, BatchesWithStandbys()));

TEST_F(Standbys, ASeedAlwaysGivesTheSameSchedule) {
  for (uint64_t seed = 0; seed < 50; ++seed) {
    EXPECT_EQ(RunSchedule(seed, Removed::kNothing), RunSchedule(seed, Removed::kNothing)) << seed;
  }
}

TEST_F(Standbys, CatchesAnEarlierTermThatIsNotRefused) {
  EXPECT_TRUE(Breaks(Removed::kEarlierTermsAreRefused, "Durable"));
}

TEST_F(Standbys, CatchesACommitThatDoesNotAwaitAStandby) {
  EXPECT_TRUE(Breaks(Removed::kCommitsAwaitStandbys, "Durable"));
}

TEST_F(Standbys, CatchesAPromotionOfACopyThatIsNotInSync) {
  EXPECT_TRUE(Breaks(Removed::kOnlyCopiesInSyncArePromoted, "Durable"));
}

TEST_F(Standbys, CatchesARemovalThatIsNotRecorded) {
  EXPECT_TRUE(Breaks(Removed::kRemovalsAreRecordedFirst, "Durable"));
}

TEST_F(Standbys, CatchesALogThatIsMatchedByPositionAlone) {
  EXPECT_TRUE(Breaks(Removed::kLogsAreMatchedByTerm, "Durable"));
}

TEST_F(Standbys, CatchesAWipedDiskThatPassesForTheOldOne) {
  EXPECT_TRUE(Breaks(Removed::kWipedDisksAreNewCopies, "Durable"));
}

TEST_F(Standbys, CatchesATimeoutThatIsTakenForASwap) {
  EXPECT_TRUE(Breaks(Removed::kTimeoutsAreUnknownOutcomes, "Durable"));
}

TEST_F(Standbys, AStandbyNoticesThatItsStateDiffers) {
  EXPECT_TRUE(Breaks(Removed::kCopiesComputeAlike, "Same"));
}

TEST_F(Standbys, CatchesAReadFromADeposedPrimary) {
  EXPECT_TRUE(Breaks(Removed::kReadsConfirmThePrimary, "Durable"));
}

}  // namespace
}  // namespace stepwell::simulation
