#include <gtest/gtest.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

#include "base/errors.h"
#include "server/app/machine_limits.h"
#include "server/rpc/traffic.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace stepwell::server {
namespace {

constexpr uint64_t kMiB = 1 << 20;
constexpr MachineLimits kHardware = {.memory_bytes = 1'000'000, .cpus = 16};

class CgroupTest : public ::testing::Test {
 protected:
  void SetMemberships(const std::string& text) const { Write("proc/self/cgroup", text); }
  void Set(const std::string& file, const std::string& text) const {
    Write("sys/fs/cgroup/" + file, text);
  }

  void ExpectLimits(uint64_t memory_bytes, int cpus) const {
    const MachineLimits limits = WithinCgroups(kHardware, root_.path());
    EXPECT_EQ(limits.memory_bytes, memory_bytes);
    EXPECT_EQ(limits.cpus, cpus);
  }

 private:
  void Write(const std::string& file, const std::string& text) const {
    const std::filesystem::path path = root_.path() / file;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << '\n';
  }

  const testing::TempDir root_;
};

TEST_F(CgroupTest, WithoutCgroupsTheHardwareIsTheLimit) {
  ExpectLimits(kHardware.memory_bytes, kHardware.cpus);
}

TEST_F(CgroupTest, Version2RoundsPartOfACpuUp) {
  SetMemberships("0::/");
  Set("memory.max", "5000");
  Set("cpu.max", "250000 100000");
  ExpectLimits(5000, 3);
}

TEST_F(CgroupTest, TheLevelAtWhichTheKernelThrottlesIsALimit) {
  SetMemberships("0::/");
  Set("memory.max", "5000");
  Set("memory.high", "3000");
  ExpectLimits(3000, kHardware.cpus);
}

TEST_F(CgroupTest, TheTightestAncestorCounts) {
  SetMemberships("0::/pod/container");
  Set("pod/memory.max", "4000");
  Set("pod/cpu.max", "800000 100000");
  Set("pod/container/memory.max", "9000");
  Set("pod/container/cpu.max", "10000 100000");
  Set("other/memory.max", "1");
  ExpectLimits(4000, 1);
}

TEST_F(CgroupTest, Version1HasAGroupForEachController) {
  SetMemberships("5:memory:/a\n4:cpu,cpuacct:/b\n1:name=systemd:/c\n0::/");
  Set("memory/a/memory.limit_in_bytes", "7000");
  Set("cpu/b/cpu.cfs_quota_us", "200000");
  Set("cpu/b/cpu.cfs_period_us", "50000");
  ExpectLimits(7000, 4);
}

TEST_F(CgroupTest, AContainerMaySeeItsGroupAtTheMount) {
  SetMemberships("5:memory:/docker/0123abcd");
  Set("memory/memory.limit_in_bytes", "6000");
  ExpectLimits(6000, kHardware.cpus);
}

TEST_F(CgroupTest, UnlimitedAndOverlargeGroupsChangeNothing) {
  SetMemberships("5:memory:/\n4:cpu:/\n0::/roomy");
  Set("memory.max", "max");
  Set("cpu.max", "max 100000");
  Set("roomy/cpu.max", "6400000 100000");
  Set("memory/memory.limit_in_bytes", "9223372036854771712");
  Set("cpu/cpu.cfs_quota_us", "-1");
  Set("cpu/cpu.cfs_period_us", "100000");
  ExpectLimits(kHardware.memory_bytes, kHardware.cpus);
}

TEST(MemoryPlanTest, TensorsGetAllButAFixedAllowance) {
  ASSERT_OK_AND_ASSIGN(const MemoryPlan plan, PlanMemory(8192 * kMiB));
  EXPECT_EQ(plan.tensors, 8064 * kMiB);
  EXPECT_EQ(plan.rocksdb(), 32 * kMiB);
}

TEST(MemoryPlanTest, StreamsTakeTurnsOnlyUnderTheDocumentedGibibyte) {
  MemoryBudget ample(PlanMemory(1024 * kMiB)->tensors);
  MemoryBudget less(PlanMemory(1023 * kMiB)->tensors);
  EXPECT_FALSE(Traffic(ample).tight());
  EXPECT_TRUE(Traffic(less).tight());
}

TEST(MemoryPlanTest, TheSmallestLimitIsSharedEvenly) {
  ASSERT_OK_AND_ASSIGN(const MemoryPlan plan, PlanMemory(64 * kMiB));
  EXPECT_EQ(plan.tensors, 32 * kMiB);
  EXPECT_THAT(PlanMemory(64 * kMiB - 1), testing::FailsWith(InvalidArgument.code, "at least"));
}

}  // namespace
}  // namespace stepwell::server
