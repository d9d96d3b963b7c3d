#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <thread>
#include <utility>
#include <vector>

#include "tensor/chunks.h"
#include "tensor/cpu_device.h"
#include "tensor/memory_budget.h"

namespace stepwell {
namespace {

constexpr size_t kChunkBytes = kChunkElements * sizeof(float);
constexpr size_t kSlabBytes = size_t{2} << 20;

TEST(CpuDevice, BuffersAreAlignedAndDoNotOverlap) {
  CpuDevice device;
  std::vector<BufferRef> buffers;
  for (int i = 0; i < 30; ++i) {
    buffers.push_back(device.Allocate(i % 3 == 0 ? 4 * i : kChunkBytes));
    const auto values = buffers.back()->as<int>();
    EXPECT_EQ(reinterpret_cast<uintptr_t>(values.data()) % 64, 0);
    std::fill(values.begin(), values.end(), i);
  }
  for (int i = 0; i < 30; ++i) {
    const auto values = buffers[i]->as<int>();
    EXPECT_EQ(std::count(values.begin(), values.end(), i), std::ssize(values));
  }
}

TEST(CpuDevice, ReusesAReleasedChunk) {
  CpuDevice device;
  const std::byte* first = device.Allocate(kChunkBytes)->bytes().data();
  EXPECT_EQ(device.Allocate(kChunkBytes)->bytes().data(), first);
  EXPECT_EQ(device.held_bytes(), kSlabBytes);
}

TEST(CpuDevice, TrimReturnsOnlyWhatWasIdleSinceTheLastTrim) {
  CpuDevice device;
  device.Allocate(kChunkBytes);
  device.Trim();
  device.Allocate(kChunkBytes);
  device.Trim();
  EXPECT_EQ(device.held_bytes(), kSlabBytes);
  device.Trim();
  EXPECT_EQ(device.held_bytes(), 0);
}

TEST(CpuDevice, TrimKeepsWhatIsInUse) {
  CpuDevice device;
  const BufferRef chunk = device.Allocate(kChunkBytes);
  chunk->as<float>().back() = 7;
  device.Trim();
  device.Trim();
  EXPECT_EQ(chunk->as<float>().back(), 7);
}

TEST(CpuDevice, GivesUpItsPoolToStayWithinTheLimit) {
  CpuDevice device(kSlabBytes + 100);
  device.Allocate(kChunkBytes);
  const BufferRef fits = device.Allocate(100);
  EXPECT_EQ(device.held_bytes(), kSlabBytes + 100);
  const BufferRef one_more = device.Allocate(1);
  EXPECT_EQ(device.held_bytes(), 101);
}

TEST(MemoryBudget, RefusesWhatExceedsTheLimitAndChangesNothing) {
  MemoryBudget budget(100);
  MemoryBudget::Reservation held(budget);
  ASSERT_TRUE(held.TryGrow(60));
  EXPECT_FALSE(budget.TryReserve(41));
  EXPECT_FALSE(held.TryGrow(std::numeric_limits<uint64_t>::max()));
  EXPECT_EQ(held.bytes(), 60);
  EXPECT_TRUE(held.TryGrow(40));
  EXPECT_EQ(budget.reserved(), 100);
}

TEST(MemoryBudget, OverheadIsInTheWayOnlyOfWhatCanDoWithout) {
  MemoryBudget budget(100);
  MemoryBudget::Reservation held(budget);
  {
    const MemoryBudget::Overhead overhead(budget, 70);
    EXPECT_FALSE(held.TryGrowIntoSpare(21, /*margin=*/10));
    EXPECT_TRUE(held.TryGrowIntoSpare(30));
    EXPECT_TRUE(held.TryGrow(30));
    EXPECT_FALSE(held.TryGrowIntoSpare(1));
  }
  EXPECT_TRUE(held.TryGrowIntoSpare(40));
}

TEST(MemoryBudget, AMovedReservationIsGivenBackOnce) {
  MemoryBudget budget(100);
  {
    auto first = budget.TryReserve(30);
    auto second = budget.TryReserve(50);
    first = std::move(second);
  }
  EXPECT_EQ(budget.reserved(), 0);
}

TEST(MemoryBudget, ARetiredBufferCountsUntilItsLastReaderLetsGo) {
  MemoryBudget budget(100);
  CpuDevice device;
  BufferRef owner = device.Allocate(64);
  BufferRef reader = owner;
  MemoryBudget::Reservation cost(budget);
  ASSERT_TRUE(cost.TryGrow(64));
  owner->Retire(std::move(cost));
  owner.reset();
  EXPECT_EQ(budget.reserved(), 64);
  reader.reset();
  EXPECT_EQ(budget.reserved(), 0);
}

TEST(MemoryBudget, RacingThreadsShareOutExactlyTheLimit) {
  MemoryBudget budget(200'000);
  MemoryBudget::Reservation first(budget);
  MemoryBudget::Reservation second(budget);
  const auto take_all = [](MemoryBudget::Reservation* share) {
    while (share->TryGrow(1)) {
    }
  };
  std::thread rival(take_all, &first);
  take_all(&second);
  rival.join();
  EXPECT_EQ(first.bytes() + second.bytes(), budget.limit());
}

}  // namespace
}  // namespace stepwell
