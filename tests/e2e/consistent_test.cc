// A pull or a checkpoint shows exactly one step, or fails. Training does not pause for it.

#include <atomic>

#include "tests/e2e/harness.h"
#include "tests/e2e/raw_call.h"

namespace stepwell::testing {
namespace {

// A job in which every element equals the step, so that a torn copy shows.
class Consistent : public ::testing::Test {
 protected:
  void Advance() { Must(Step(worker_, minus_ones_)); }

  // Calls `observe` on this thread, again and again, while another trains.
  template <typename Function>
  void WhileTraining(int times, const Function& observe) {
    std::atomic<bool> done = false;
    std::future<void> training = InBackground([&] {
      while (!done) Advance();
    });
    for (int i = 0; i < times; ++i) EXPECT_NO_THROW(observe(i));
    done = true;
    training.get();
  }

  // A pull that has got its first frame, and takes no more until asked.
  RawCall StallAPull() {
    RawCall pull(server_.address(), "Pull");
    Must(pull.Send("model: 'm'").BeginUpdate());
    return pull;
  }

  const Tensors zeros_ = {
      {"a", Floats(9 * kFloatsPerMiB + 1)}, {"b", Floats(5)}, {"c", Floats(3 * kFloatsPerMiB)}};
  const Tensors minus_ones_ = Filled(zeros_, -1);
  TestServer server_{std::vector<std::string>{"--durability", "snapshot"}};
  Model worker_ = server_.Create(zeros_);
};

TEST_F(Consistent, EveryPullDuringTrainingShowsOneStep) {
  Reader reader = Must(server_.client().Read("m"));
  WhileTraining(15, [&](int) {
    const uint64_t before = reader.global_step();
    Must(reader.Pull({.after = before}));
    EXPECT_GT(reader.global_step(), before);
    EXPECT_TRUE(IsAll(Copy(reader.params()), static_cast<float>(reader.global_step())));
  });
}

TEST_F(Consistent, EveryCheckpointDuringTrainingShowsOneStep) {
  WhileTraining(4, [&](int i) {
    const CheckpointInfo kept = Must(server_.client().Checkpoint("m", absl::StrCat("c", i)));
    EXPECT_TRUE(IsAll(server_.Read("m", kept.name), static_cast<float>(kept.global_step)));
  });
}

TEST_F(Consistent, StalledReadersKeepTheirStepsWhileTrainingGoesOn) {
  std::vector<RawCall> pulls;
  for (int step = 0; step < 3; ++step) {
    pulls.push_back(StallAPull());
    Advance();
  }

  for (uint64_t step = 0; step < pulls.size(); ++step) {
    const RawUpdate update = Must(pulls[step].ReadUpdate());
    EXPECT_EQ(update.step, step);
    EXPECT_TRUE(IsAll(update.tensors, static_cast<float>(step)));
  }
  EXPECT_TRUE(IsAll(server_.Read(), 3));
}

TEST_F(Consistent, APullAcrossARestoreShowsTheOldGenerationOrFails) {
  Must(server_.client().Checkpoint("m", "start"));
  Advance();
  RawCall pull = StallAPull();

  Must(server_.client().Restore("m", "start"));

  if (const absl::StatusOr<RawUpdate> update = pull.ReadUpdate(); update.ok()) {
    EXPECT_TRUE(IsAll(update->tensors, 1));
  } else {
    EXPECT_EQ(update.status().code(), Unavailable.code);
  }
}

TEST_F(Consistent, AReaderAtTheSameStepOfAnotherGenerationIsSentEverything) {
  Must(server_.client().Checkpoint("m", "start"));
  Advance();
  Reader reader = Must(server_.client().Read("m"));
  Must(server_.client().Restore("m", "start"));
  worker_ = server_.Resume();
  Must(worker_.Skip());

  Must(reader.Pull());

  EXPECT_EQ(reader.global_step(), 1);
  EXPECT_TRUE(IsAll(Copy(reader.params()), 0));
}

TEST_F(Consistent, AReaderCatchesUpOnTensorsThatChangedInStepsItMissed) {
  Reader reader = Must(server_.client().Read("m"));
  Must(Step(worker_, {{"a", minus_ones_.at("a")}}));
  Must(Step(worker_, {{"b", minus_ones_.at("b")}}));
  ASSERT_EQ(server_.Terminate(), 0);
  server_.Restart();
  Must(Step(worker_, {{"c", minus_ones_.at("c")}}));

  Must(reader.Pull());

  EXPECT_TRUE(IsAll(Copy(reader.params()), 1));
}

}  // namespace
}  // namespace stepwell::testing
