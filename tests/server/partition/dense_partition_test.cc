#include "server/partition/dense_partition.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <thread>
#include <vector>

#include "base/errors.h"
#include "server/partition/change.h"
#include "server/partition/fold.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace stepwell::server {
namespace {

using testing::FailsWith;

constexpr size_t kChunks = 4;
constexpr size_t kElements = kChunks * kChunkElements;
constexpr size_t kBytes = kElements * sizeof(float);

TensorListRef OneParameter(v1::Device device = {}) {
  v1::Tensor spec;
  spec.set_device(device);
  spec.set_name("w");
  spec.add_shape(kElements);
  return TensorList::Create(std::vector{spec}).value();
}

// A parameter that starts at 0 and that each step lowers by 1, with `spare` bytes of memory
// besides.
struct Fixture {
  explicit Fixture(uint64_t spare, absl::Duration lease = absl::InfiniteDuration())
      : workspace(DensePartition::Footprint(*list, 0) + spare, 2, scratch.path()),
        partition(workspace, lease) {
    EXPECT_OK(partition.PrepareInstall(*list, 0));
    partition.Install(*list, Filled(0), 0, 0);
  }

  std::vector<BufferRef> Filled(float value) {
    std::vector<BufferRef> chunks(kChunks);
    for (BufferRef& chunk : chunks) {
      chunk = workspace.device.Allocate(kBytes / kChunks);
      std::ranges::fill(chunk->as<float>(), value);
    }
    return chunks;
  }

  void Step() { Step(partition); }
  void Step(DensePartition& target) {
    stored::Stepped step;
    step.add_tensors(0);
    step.mutable_outcome()->set_step(++steps);
    step.mutable_hyperparameters()->mutable_optimizer()->set_lr(1);
    step.mutable_hyperparameters()->mutable_optimizer()->mutable_sgd();
    const auto adaptor = OptimizerAdaptor::Create(step.hyperparameters(), *list);
    ASSERT_OK(target.PrepareStep(std::vector<uint32_t>{0}, adaptor.value()));
    EXPECT_TRUE(target.ApplyStep(step, Filled(1), *adaptor));
  }

  uint64_t spare_in_use() const { return workspace.budget.reserved() - partition.memory().total(); }

  const testing::TempDir scratch;
  const TensorListRef list = OneParameter();
  Workspace workspace;
  DensePartition partition;
  uint64_t steps = 0;
};

void ExpectAll(const PinnedTensors& pinned, float value) {
  for (size_t i = 0; i < kChunks; ++i) {
    ASSERT_OK_AND_ASSIGN(const BufferRef chunk, pinned.chunks->Next());
    EXPECT_EQ(std::ranges::count(chunk->as<float>(), value), kChunkElements);
  }
}

TEST(Consistent, APinShowsItsOwnStepAndCostsOneCopyUntilItIsRead) {
  Fixture fixture(/*spare=*/4 * kBytes);
  fixture.Step();
  EXPECT_EQ(fixture.spare_in_use(), 0);

  const PinnedTensors pinned = fixture.partition.PinChanges(0, 0);
  fixture.Step();
  fixture.Step();
  EXPECT_EQ(fixture.spare_in_use(), kBytes);
  ExpectAll(pinned, -1);
  EXPECT_EQ(fixture.spare_in_use(), 0);
  ExpectAll(fixture.partition.PinChanges(0, 0), -3);
}

TEST(Bounded, AStepThatIsShortOfMemoryFailsTheReaderAndNotItself) {
  Fixture fixture(/*spare=*/kBytes / 2);
  const PinnedTensors pinned = fixture.partition.PinChanges(0, 0);
  fixture.Step();
  EXPECT_THAT(pinned.chunks->Next(), FailsWith(Unavailable.code, "read again"));
  EXPECT_EQ(fixture.spare_in_use(), 0);
  ExpectAll(fixture.partition.PinChanges(0, 0), -1);
}

TEST(Bounded, ValuesThatAStepSetsAreCountedAndNeverRefused) {
  for (const uint64_t spare : {uint64_t{0}, uint64_t{kBytes}}) {
    Fixture fixture(spare);
    stored::LogEntry entry;
    stored::Stepped& step = *entry.mutable_stepped();
    step.add_tensors(0);
    step.add_set(0);
    step.mutable_hyperparameters()->mutable_optimizer()->mutable_sgd();
    std::vector<BufferRef> chunks = fixture.Filled(1);
    for (const BufferRef& chunk : fixture.Filled(2)) chunks.push_back(chunk);

    MemoryBudget::Reservation cache(fixture.workspace.budget);
    {
      Change change(entry, std::move(chunks), /*slots=*/0);
      ASSERT_OK(change.Prepare(fixture.partition, fixture.workspace));
      EXPECT_FALSE(cache.TryGrowIntoSpare(1));
    }
    EXPECT_TRUE(cache.TryGrowIntoSpare(spare));
  }
}

TEST(Bounded, AnIdleReaderLosesItsLease) {
  Fixture fixture(/*spare=*/4 * kBytes, /*lease=*/-absl::Hours(1));
  const PinnedTensors pinned = fixture.partition.PinChanges(0, 0);
  fixture.Step();
  EXPECT_THAT(pinned.chunks->Next(), FailsWith(Unavailable.code, "too far behind"));
}

TEST(Bounded, AStepThatIsShortOfMemoryLetsTheSnapshotFinish) {
  Fixture fixture(/*spare=*/0, /*lease=*/-absl::Hours(1));
  const PinnedTensors pinned = fixture.partition.PinWithState(Holder::kServer);
  std::jthread step([&] { fixture.Step(); });
  ExpectAll(pinned, 0);
  step.join();
  ExpectAll(fixture.partition.PinChanges(0, 0), -1);
}

TEST(DensePartition, AClientThatIsUpToDateIsSentNothing) {
  Fixture fixture(/*spare=*/0);
  fixture.Step();
  EXPECT_EQ(fixture.partition.PinChanges(0, 1).included.size(), 1);
  EXPECT_TRUE(fixture.partition.PinChanges(1, 1).included.empty());
}

// Stages `values` in slices that are no multiple of a chunk.
absl::Status Stage(StagedValues& staged, const std::vector<float>& values) {
  constexpr size_t kSlice = 50'001;
  for (size_t offset = 0; offset < values.size(); offset += kSlice) {
    Slices slices;
    v1::Slice& slice = *slices.Add();
    slice.set_offset(offset);
    slice.set_count(std::min(kSlice, values.size() - offset));
    Payload data(std::as_bytes(std::span(values).subspan(offset, slice.count())));
    RETURN_IF_ERROR(staged.Add(slices, data));
  }
  return staged.Finish();
}

class Staging : public ::testing::TestWithParam<uint64_t> {
 protected:
  StagedValues NewPush() {
    return {fixture_.list, StagedValues::Purpose::kPush, fixture_.workspace};
  }

  Fixture fixture_{GetParam()};
};

INSTANTIATE_TEST_SUITE_P(SpareMemory, Staging, ::testing::Values(0, kBytes / 2, 2 * kBytes));

TEST_P(Staging, FoldsToTheWeightedMeanWhereverThePushesWereKept) {
  std::vector<float> ramp(kElements);
  for (size_t i = 0; i < kElements; ++i) ramp[i] = static_cast<float>(4 * i);
  StagedValues first = NewPush();
  StagedValues second = NewPush();
  ASSERT_OK(Stage(first, ramp));
  ASSERT_OK(Stage(second, std::vector<float>(kElements, 4)));
  EXPECT_EQ(fixture_.spare_in_use(), GetParam());
  EXPECT_TRUE(std::filesystem::is_empty(fixture_.scratch.path()));

  const std::vector<Contribution> round = {{&first, 1}, {&second, 3}};
  ASSERT_OK_AND_ASSIGN(const FoldedRound folded, Fold(*fixture_.list, round, fixture_.workspace));
  size_t wrong = 0;
  for (size_t i = 0; i < kElements; ++i) {
    const float mean = folded.chunks[i / kChunkElements]->as<float>()[i % kChunkElements];
    wrong += mean != static_cast<float>(i + 3) ? 1 : 0;
  }
  EXPECT_EQ(wrong, 0);
}

TEST(Once, APushThatCannotBeKeptIsStillReadToItsEnd) {
  Fixture fixture(/*spare=*/0);
  std::filesystem::remove(fixture.scratch.path());
  StagedValues push(fixture.list, StagedValues::Purpose::kPush, fixture.workspace);
  EXPECT_OK(Stage(push, std::vector<float>(kElements, 1)));
  EXPECT_THAT(push.kept(), FailsWith(Unavailable.code, "scratch file"));
}

TEST_P(Staging, RefusesAValueWhoseSquareOverflowsButNotManyThatOnlySumTooHigh) {
  std::vector<float> values(kElements, 1e19F);
  StagedValues large = NewPush();
  EXPECT_OK(Stage(large, values));

  values[200'000] = 1e21F;
  StagedValues too_large = NewPush();
  EXPECT_THAT(Stage(too_large, values), FailsWith(NonFinite.code, "1e+21 at element 200000"));
}

TEST(WorkingCopy, DamageOnTheDiskIsNeverRead) {
  for (const bool stepped_since : {false, true}) {
    Fixture f(kBytes);
    const TensorListRef list = OneParameter(v1::DEVICE_DISK);
    std::vector<BufferRef> chunks = f.Filled(0);
    for (BufferRef& chunk : chunks) chunk = ToDeviceOf((*list)[0], chunk, f.workspace);
    float& stored = chunks.back()->as<float>()[7];
    DensePartition partition(f.workspace, absl::InfiniteDuration());
    partition.Install(*list, std::move(chunks), 0, 0);
    f.Step(partition);
    ExpectAll(partition.PinChanges(0, 0), -1);

    stored = 5;
    if (stepped_since) f.Step(partition);
    const PinnedTensors pinned = partition.PinWithState(Holder::kServer);
    absl::Status status;
    for (size_t i = 0; i < kChunks; ++i) status.Update(pinned.chunks->Next().status());
    EXPECT_TRUE(absl::IsDataLoss(status)) << status;
  }
}

TEST(WorkingCopy, RoomIsRefusedIfTheDiskCannotGiveIt) {
  const testing::TempDir scratch;
  DiskDevice disk(scratch.path());
  EXPECT_OK(disk.Reserve(200).status());
  EXPECT_TRUE(absl::IsUnavailable(DiskDevice(scratch.path() / "absent").Reserve(1).status()));
}

}  // namespace
}  // namespace stepwell::server
