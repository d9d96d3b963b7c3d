// In Sync mode the same pushes give the same bits, whatever else happens.

#include <algorithm>
#include <array>
#include <random>

#include "tests/e2e/harness.h"
#include "tests/e2e/raw_call.h"

namespace stepwell::testing {
namespace {

constexpr uint32_t kWorkers = 3;

const Tensors& Zeros() {
  static const Tensors zeros = {{"bias", Floats(13)}, {"weight", Floats(kFloatsPerMiB + 77)}};
  return zeros;
}

// Three workers with unequal weights, whose gradients depend on the parameters and on a position
// that only the cursor remembers. Any difference along the way therefore lasts to the end.
class Job {
 public:
  explicit Job(const TestServer& server)
      : server_(server),
        workers_(
            server.CreateSync(kWorkers, Noise(Zeros(), 0),
                              {.optimizer = AdamW{.lr = 0.01}, .clip = ClipNorm{.max_norm = 1}})) {}

  // Trains all workers at once. Each is replaced by a new one whenever its position is a multiple
  // of `lifetime` plus its rank.
  size_t Run(uint32_t steps, uint32_t lifetime = 1000) {
    std::array<std::future<void>, kWorkers> running;
    for (uint32_t rank = 0; rank < kWorkers; ++rank) {
      running[rank] = InBackground([this, rank, steps, lifetime] {
        while (Position(rank) < steps) {
          Push(rank);
          if (Position(rank) % (lifetime + rank) == 0)
            workers_[rank] = server_.Resume(std::to_string(rank));
        }
      });
    }
    for (std::future<void>& worker : running) worker.get();
    return Fingerprint(server_.Read());
  }

  // Makes one step, whose pushes arrive in this order.
  size_t StepInOrder(const std::array<uint32_t, kWorkers>& order) {
    std::array<std::future<void>, kWorkers> pushes;
    for (const uint32_t rank : order) {
      pushes[rank] = InBackground([this, rank] { Push(rank); });
      if (rank != order.back()) server_.AwaitPush(std::to_string(rank));
    }
    for (std::future<void>& push : pushes) push.get();
    return Fingerprint(server_.Read());
  }

 private:
  uint32_t Position(uint32_t rank) const {
    return static_cast<uint32_t>(std::stoul(workers_[rank].cursor().value_or("0")));
  }

  void Push(uint32_t rank) {
    Model& worker = workers_[rank];
    const uint32_t position = Position(rank);
    Tensors gradients = batches_[(position + rank) % batches_.size()];
    const std::span<const float> bias = worker.params().at("bias");
    for (size_t i = 0; i < bias.size(); ++i) gradients["bias"][i] += bias[i];
    Must(Step(worker, gradients,
              {.lr = 0.01 / (1 + position),
               .weight = 3.0 + rank,
               .cursor = std::to_string(position + 1)}));
  }

  const TestServer& server_;
  const std::array<Tensors, 4> batches_ = {Noise(Zeros(), 1), Noise(Zeros(), 2), Noise(Zeros(), 3),
                                           Noise(Zeros(), 4)};
  std::vector<Model> workers_;
};

size_t Train(uint32_t steps, std::vector<std::string> flags = {}) {
  const TestServer server(std::move(flags));
  return Job(server).Run(steps);
}

TEST(Reproducible, TheOrderOfArrivalDoesNotMatter) {
  const size_t expected = Train(2);
  const TestServer server;
  std::array<uint32_t, kWorkers> order = {0, 1, 2};
  do {
    Job job(server);
    job.StepInOrder(order);
    EXPECT_EQ(job.StepInOrder(order), expected) << ::testing::PrintToString(order);
    Must(server.client().Delete("m"));
  } while (std::next_permutation(order.begin(), order.end()));
}

TEST(Reproducible, ThreadsInstructionSetAndDurabilityDoNotMatter) {
  const size_t expected = Train(5, {"--threads", "1", "--simd", "scalar"});

  EXPECT_EQ(Train(5, {"--threads", "7", "--simd", "auto"}), expected);
  EXPECT_EQ(Train(5, {"--threads", "2", "--durability", "snapshot"}), expected);
  EXPECT_NE(Train(4), expected);
}

TEST(Reproducible, SpillingPushesToDiskDoesNotMatter) {
  const TestServer server({"--memory-limit", "64MiB"});
  // Leaves room for the job, and for about half of one push.
  server.Create({{"w", Floats(55 * kFloatsPerMiB / 4)}}, {}, "neighbour");
  Job job(server);
  const ServerStatus status = Must(server.client().Status());
  ASSERT_LT(status.memory_limit_bytes - status.memory_reserved_bytes, kMiB);

  EXPECT_EQ(job.Run(5), Train(5));
}

TEST(Reproducible, KillingTheServerAndReplacingWorkersDoesNotMatter) {
  constexpr uint32_t kCrashes = 8;
  constexpr uint32_t kStepsPerCrash = 8;
  TestServer server({"--snapshot-every", "100ms"});
  Job job(server);
  std::mt19937 random(2);
  size_t fingerprint = 0;

  for (uint32_t crash = 0; crash < kCrashes; ++crash) {
    const uint32_t start = crash * kStepsPerCrash;
    std::future<size_t> training = InBackground([&] { return job.Run(start + kStepsPerCrash, 5); });
    const uint64_t victim = start + random() % (kStepsPerCrash / 2);
    EXPECT_TRUE(Eventually([&] { return server.Status().global_step > victim; }));
    absl::SleepFor(absl::Microseconds(random() % 10'000));  // Picks the moment, and awaits nothing.
    server.Restart();
    fingerprint = training.get();
  }

  EXPECT_EQ(server.Status().global_step, kCrashes * kStepsPerCrash);
  EXPECT_EQ(fingerprint, Train(kCrashes * kStepsPerCrash));
}

TEST(Reproducible, ReplayOnAnotherInstructionSetGivesTheSameBits) {
  TestServer server({"--simd", "auto"});
  const size_t expected = Job(server).Run(5);

  server.Restart({"--simd", "scalar"});

  EXPECT_EQ(Fingerprint(server.Read()), expected);
}

TEST(Reproducible, TheFirstWorkerInOrderSetsTheInitialValues) {
  const TestServer server;
  const auto open = [&](const std::string& worker, float value) {
    return InBackground([&server, worker, value] {
      return Must(server.client().Open("m", AsParams({{"w", {value}}}),
                                       {.optimizer = SGD{}, .mode = Sync{3}, .worker = worker}));
    });
  };
  // "9" is neither the first to come nor the first by its bytes.
  RawCall early(server.address(), "Open");
  early.Send(R"(model: 'm' worker: '10' mode { sync { workers: 3 } } tensors { name: 'w' shape: 1 }
                hyperparameters { optimizer { sgd {} } })");
  ASSERT_THAT(Must(early.Read()), ::testing::HasSubstr("waiting"));
  std::future<Model> first = open("9", 9);
  std::future<Model> last = open("a", 100);

  EXPECT_EQ(Copy(first.get().params()), (Tensors{{"w", {9}}}));
  EXPECT_EQ(Copy(last.get().params()), (Tensors{{"w", {9}}}));
}

}  // namespace
}  // namespace stepwell::testing
