#include "server/memlog/memory_log.h"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <thread>
#include <vector>

#include "base/errors.h"
#include "formats/memory_ledger.h"
#include "formats/memory_reader.h"
#include "server/partition/dense_partition.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace stepwell::server {
namespace {

using testing::FailsWith;

std::vector<MemoryEventRef> Drain(const MemoryLog::Watch& watch) {
  return watch->Take(absl::ZeroDuration());
}

formats::MemorySummary Summarize(const std::filesystem::path& path) {
  std::ifstream in(path, std::ios::binary);
  formats::MemoryLedger ledger;
  const auto damage = formats::ReadMemoryLog(in, [&](const auto& event) { ledger.Add(event); });
  EXPECT_TRUE(damage.ok() && !damage->cut_off && damage->places == 0);
  return ledger.Summarize();
}

// Logs 8,000 events, from four threads.
void Churn(const std::filesystem::path& path, uint64_t limit, size_t queue_bytes) {
  MemoryLog log(queue_bytes);
  log.WriteTo(MemoryLogFile::Create(path, limit).value());
  CpuDevice device;
  device.SetObserver(&log);
  std::vector<std::thread> threads(4);
  for (std::thread& thread : threads) {
    thread = std::thread([&] {
      for (int i = 0; i < 1000; ++i) device.Allocate(64);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

TEST(MemoryLog, ListensOnlyWhileItIsWatched) {
  MemoryLog log;
  CpuDevice device;
  device.SetObserver(&log);
  EXPECT_EQ(device.Allocate(4)->allocation_id(), 0);
  std::vector<MemoryLog::Watch> watches(MemoryLog::kMostWatchers);
  for (MemoryLog::Watch& watch : watches) watch = log.StartWatch().value();
  EXPECT_THAT(log.StartWatch(), FailsWith(ResourceExhausted.code, "watchers"));
  EXPECT_EQ(device.Allocate(4)->allocation_id(), 1);
  for (const MemoryLog::Watch& watch : watches) EXPECT_EQ(Drain(watch).size(), 2);
  watches.clear();
  EXPECT_EQ(device.observer(), nullptr);
}

TEST(MemoryLog, CountsWhatAStalledWatcherMisses) {
  MemoryLog log(/*queue_bytes=*/4096);
  const MemoryLog::Watch watch = log.StartWatch().value();
  for (int i = 0; i < 100; ++i) log.BeginStep("step");
  const std::vector<MemoryEventRef> events = Drain(watch);
  EXPECT_EQ(events.size() - 1 + events.back()->dropped(), 100);
  log.BeginStep("step");
  EXPECT_EQ(Drain(watch).at(0)->step().step_id(), 101);
}

TEST(MemoryLog, DefersABufferThatAReaderPins) {
  MemoryLog log;
  const MemoryLog::Watch watch = log.StartWatch().value();
  Workspace workspace(1 << 20, 1, "", &log);
  v1::Tensor spec;
  spec.set_name("w");
  spec.add_shape(4);
  const TensorListRef list = TensorList::Create(std::vector{spec}).value();
  const auto zeros = [&] {
    BufferRef chunk = workspace.device.Allocate(16);
    std::ranges::fill(chunk->as<float>(), 0.F);
    return std::vector{chunk};
  };
  auto partition = std::make_unique<DensePartition>(workspace, absl::Hours(1));
  ASSERT_OK(partition->PrepareInstall(*list, 0));
  partition->Install(*list, zeros(), 0, 0);
  PinnedTensors snapshot = partition->PinWithState(Holder::kServer);
  const BufferRef gradient = zeros().front();
  Drain(watch);

  v1::Hyperparameters sgd;
  sgd.mutable_optimizer()->mutable_sgd();
  partition->BeginStep(1, 1);
  partition->BeginStep(1, 1);
  const OptimizerAdaptor adaptor = OptimizerAdaptor::Create(sgd, *list).value();
  ASSERT_OK(partition->PrepareStep(std::vector<uint32_t>{0}, adaptor));
  stored::Stepped step;
  step.add_tensors(0);
  ASSERT_TRUE(partition->ApplyStep(step, {gradient}, adaptor));
  const std::vector<MemoryEventRef> events = Drain(watch);
  ASSERT_EQ(events.size(), 4);
  EXPECT_TRUE(events[3]->has_tensor_output());
  EXPECT_EQ(events[1]->raw_allocation().step_id(), events[0]->step().step_id());
  tensorflow::MemoryLogRawDeallocation freed = events[2]->raw_deallocation();
  EXPECT_EQ(freed.step_id(), 1);
  EXPECT_EQ(freed.operation(), "copy-on-write/w");
  EXPECT_EQ(freed.allocation_id(), 1);
  EXPECT_EQ(freed.allocator_name(), "cpu");
  EXPECT_TRUE(freed.deferred());

  snapshot.chunks.reset();
  freed.set_deferred(false);
  EXPECT_EQ(Drain(watch).at(0)->raw_deallocation().SerializeAsString(), freed.SerializeAsString());

  const BufferRef being_sent = partition->PinChanges(0, 0).chunks->Next().value();
  partition.reset();
  EXPECT_TRUE(Drain(watch).at(0)->raw_deallocation().deferred());
}

TEST(MemoryLogFile, AccountsForEveryEventWhateverIsDropped) {
  const testing::TempDir folder;
  for (const char* name : {"memory.log", "memory.tfrecord"}) {
    for (const auto& [limit, queue] :
         {std::pair{1 << 30, 1 << 30}, {4096, 1 << 30}, {1 << 30, 2048}, {4096, 2048}}) {
      Churn(folder.path() / name, limit, queue);
      const formats::MemorySummary summary = Summarize(folder.path() / name);
      EXPECT_EQ(summary.events + summary.dropped, 8000);
      EXPECT_LE(std::filesystem::file_size(folder.path() / name), limit);
      if (limit == queue) {
        EXPECT_EQ(summary.dropped + summary.allocators.at(0).live_bytes, 0);
      }
    }
  }
  EXPECT_TRUE(std::filesystem::exists(folder.path() / "memory.log.previous"));
}

TEST(MemoryLogFile, StaysWholeWhenAWriteFails) {
  const testing::TempDir folder;
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{.rlim_cur = 10'000, .rlim_max = usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  {
    const auto file = MemoryLogFile::Create(folder.path() / "memory", 1 << 30).value();
    auto event = std::make_shared<formats::MemoryEvent>();
    event->mutable_step()->set_step_id(1);
    event->set_time_micros(1);
    for (const size_t count : {10, 1000, 10})
      file->Append(std::vector<MemoryEventRef>(count, event));
  }
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_EQ(Summarize(folder.path() / "memory").events, 10);
  EXPECT_EQ(Summarize(folder.path() / "memory").dropped, 1010);
}

TEST(MemoryLogFile, RefusesWhatIsNotAFile) {
  const testing::TempDir folder;
  EXPECT_THAT(MemoryLogFile::Create(folder.path(), 4096),
              FailsWith(InvalidArgument.code, "not a regular file"));
  EXPECT_THAT(MemoryLogFile::Create(folder.path() / "no/such", 4096),
              FailsWith(Unavailable.code, "cannot create"));
}

}  // namespace
}  // namespace stepwell::server
