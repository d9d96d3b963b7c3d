#include <atomic>
#include <map>
#include <thread>

#include "absl/synchronization/notification.h"
#include "tests/log/fixture.h"

namespace stepwell::storage {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr size_t kLarge = 300'000;  // Enough for a file of its own.

class LogTest : public ::testing::Test {
 protected:
  void Add(uint64_t tag, size_t bytes = 100) { ASSERT_OK(Append(*log_, Sample(tag, {bytes}))); }
  void CountOperations() {
    disk_.SetHook([this](Operation operation, const FileSystem::Path&) {
      ++counts_[operation];
      return absl::OkStatus();
    });
  }
  // Frames 1, 2 and 3, in the files of those names.
  void FillThreeFiles() {
    for (const uint64_t tag : {1, 2, 3}) {
      log_->Cut();
      Add(tag, kLarge);
    }
    ASSERT_THAT(*disk_.List("/log"), ElementsAre("1", "2", "3"));
  }

  uint64_t Queue(const Contents& contents) {
    const Parts parts(contents, device_);
    return log_->Add(0, parts.entry, parts.chunks).value();
  }

  CpuDevice device_;
  FaultyFileSystem disk_;
  std::unique_ptr<Log> log_ = Log::Create(disk_, "/log").value();
  std::map<Operation, int> counts_;
};

TEST_F(LogTest, GivesBackFramesOfEverySize) {
  std::vector<Contents> frames = {Sample(1, {}), Sample(2, {0, 1, 0}), Sample(3, {9 << 20, 5})};
  frames.push_back(Sample(4, {kFullChunk, 7, kFullChunk, kFullChunk, 64 << 10, 4096, kFullChunk}));
  for (size_t size = 3970; size < 4000; ++size) frames.push_back(Sample(size, {size}));
  for (const Contents& frame : frames) ASSERT_OK(Append(*log_, frame));
  EXPECT_EQ(log_->last_position(), frames.size());
  EXPECT_TRUE(*ReadAll(*log_, 0) == frames);
  EXPECT_THAT(*ReadAll(*log_, frames.size() - 1), ElementsAre(frames.back()));
  EXPECT_THAT(*ReadAll(*log_, frames.size() + 5), IsEmpty());
  disk_.CutPower();
  EXPECT_TRUE(*Recover(disk_) == frames);
}

TEST_F(LogTest, OpensWholeFromTheOldestFrameThatLeadsToItsEnd) {
  FillThreeFiles();
  CountOperations();
  ASSERT_OK_AND_ASSIGN(const auto read, Log::OpenWhole(disk_, "/log", /*read_only=*/true));
  EXPECT_EQ(read->truncated(), 0);
  EXPECT_THAT(*ReadAll(*read, 0), ::testing::SizeIs(3));
  EXPECT_EQ(counts_[Operation::kWrite], 0);
  EXPECT_FALSE(Append(*read, Sample(4)).ok());

  log_.reset();
  ASSERT_OK(disk_.Remove("/log/2"));
  ASSERT_OK_AND_ASSIGN(log_, Log::OpenWhole(disk_, "/log", /*read_only=*/false));
  EXPECT_EQ(log_->truncated(), 2);
  ASSERT_OK(Append(*log_, Sample(4), /*term=*/6));
  EXPECT_EQ(*log_->TermAt(3), 0);
  EXPECT_EQ(*log_->TermAt(4), 6);
  EXPECT_TRUE(absl::IsNotFound(log_->TermAt(5).status()));
}

TEST_F(LogTest, CreateReplacesALogAndStartsWhereItIsTold) {
  Add(1);
  ASSERT_OK_AND_ASSIGN(log_, Log::Create(disk_, "/log", 40));
  EXPECT_EQ(*Append(*log_, Sample(2)), 41);
  EXPECT_THAT(*Recover(disk_, 40), ElementsAre(Sample(2)));
  EXPECT_THAT(Recover(disk_, 39), FailsWith(Code::kDataLoss, "frame 40"));
  EXPECT_THAT(Recover(disk_, 42), FailsWith(Code::kDataLoss, ""));
  EXPECT_THAT(Log::Open(disk_, "/other", 0), FailsWith(Code::kNotFound, ""));
}

TEST_F(LogTest, TermsNeverFall) {
  ASSERT_OK(Append(*log_, Sample(1), 7));
  ASSERT_OK(log_->Truncate(1));
  log_->DropSpareFiles();
  ASSERT_OK_AND_ASSIGN(log_, Log::Open(disk_, "/log", 1));
  for (const uint64_t term : {3, 9}) ASSERT_OK(Append(*log_, Sample(2), term));
  std::vector<uint64_t> terms;
  EXPECT_OK(log_->Read(1, [&](const Log::Frame& frame, Log::LoadChunks) {
    terms.push_back(frame.term);
    return absl::OkStatus();
  }));
  EXPECT_THAT(terms, ElementsAre(7, 9));
}

TEST_F(LogTest, ASteadyStepTakesOneSyncAndChangesNoMetadata) {
  constexpr int kSteps = 10;
  for (int round = 0; round < 8; ++round) {
    if (round == 4) CountOperations();
    const uint64_t snapshot = log_->last_position();
    log_->Cut();
    for (int step = 0; step < kSteps; ++step) Add(step, 50'000);
    ASSERT_OK(log_->Truncate(snapshot));
  }
  EXPECT_EQ(counts_[Operation::kSync], 4 * (kSteps + 2));
  for (const Operation operation : {Operation::kCreate, Operation::kResize, Operation::kRename,
                                    Operation::kRemove, Operation::kSyncDirectory}) {
    EXPECT_EQ(counts_[operation], 0);
  }
  EXPECT_EQ(disk_.open_files(), 1);
}

TEST_F(LogTest, StaysSmallAndShrinksAfterABurst) {
  const auto train = [&] {
    for (int step = 1; step <= 200; ++step) {
      Add(step);
      if (step % 5 != 0) continue;
      ASSERT_OK(log_->Truncate(log_->last_position()));
    }
  };
  train();
  EXPECT_EQ(disk_.used_bytes(), 64 << 10);
  Add(0, 5 << 20);
  train();
  EXPECT_LT(disk_.used_bytes(), 1 << 20);
}

TEST_F(LogTest, KeepsFewSpares) {
  for (int i = 0; i < 10; ++i) {
    log_->Cut();
    Add(i, kLarge);
  }
  ASSERT_OK(log_->Truncate(10));
  EXPECT_EQ(disk_.List("/log")->size(), 5);
  const uint64_t before = disk_.used_bytes();
  EXPECT_EQ(log_->DropSpareFiles(), before - (64 << 10));
  EXPECT_EQ(disk_.used_bytes(), 64 << 10);
  EXPECT_THAT(*Recover(disk_, 10), IsEmpty());
}

TEST_F(LogTest, AFullDiskTakesTheSparesAndThenAddsNothing) {
  FillThreeFiles();
  ASSERT_OK(log_->Truncate(2));
  disk_.SetCapacity(disk_.used_bytes());
  Add(4, kLarge);
  EXPECT_THAT(*disk_.List("/log"), ElementsAre("3"));
  EXPECT_THAT(Append(*log_, Sample(5, {2 * kLarge})), FailsWith(Code::kResourceExhausted, ""));
  disk_.SetCapacity(1 << 30);
  EXPECT_EQ(*Append(*log_, Sample(6)), 5);
  EXPECT_THAT(*Recover(disk_, 4), ElementsAre(Sample(6)));
}

TEST_F(LogTest, ALogThatFillsTheDiskGoesOnAfterATruncate) {
  disk_.SetCapacity(1 << 20);
  while (Append(*log_, Sample(1, {20'000})).ok()) log_->Cut();
  disk_.SetCapacity(0);
  ASSERT_OK(log_->Truncate(log_->last_position()));
  Add(2, 20'000);
}

TEST_F(LogTest, TakesNoMoreAfterAFailedSync) {
  disk_.SetHook([](Operation operation, const FileSystem::Path&) {
    return operation == Operation::kSync ? absl::ResourceExhaustedError("bad") : absl::OkStatus();
  });
  EXPECT_THAT(Append(*log_, Sample(1)), FailsWith(Code::kUnavailable, "bad"));
  disk_.SetHook(nullptr);
  EXPECT_THAT(Append(*log_, Sample(2)), FailsWith(Code::kUnavailable, "bad"));
  EXPECT_THAT(*ReadAll(*log_, 0), IsEmpty());

  // What an Open has shown is durable.
  EXPECT_THAT(*Recover(disk_), ElementsAre(Sample(1)));
  disk_.CutPower();
  EXPECT_THAT(*Recover(disk_), ElementsAre(Sample(1)));
}

TEST_F(LogTest, FramesThatAreAddedDuringASyncShareTheNextAndNoneIsReadSooner) {
  absl::Notification syncing;
  absl::Notification go_on;
  std::atomic<int> syncs = 0;
  disk_.SetHook([&](Operation operation, const FileSystem::Path&) {
    if (operation == Operation::kSync && syncs++ == 0) {
      syncing.Notify();
      go_on.WaitForNotification();
    }
    return absl::OkStatus();
  });
  std::vector<Contents> frames;
  {
    std::vector<std::jthread> threads;
    for (uint64_t tag = 0; tag < 9; ++tag) {
      const uint64_t position = Queue(frames.emplace_back(Sample(tag)));
      threads.emplace_back([&, position] { EXPECT_OK(log_->Sync(position)); });
      syncing.WaitForNotification();
    }
    EXPECT_THAT(*ReadAll(*log_, 0), IsEmpty());
    EXPECT_OK(log_->Truncate(0));
    go_on.Notify();
  }
  EXPECT_EQ(syncs, 2);
  disk_.CutPower();
  EXPECT_TRUE(*Recover(disk_) == frames);
}

TEST_F(LogTest, AFrameThatFindsItsRoomGoneStaysQueuedUntilThereIsSome) {
  const uint64_t position = Queue(Sample(1));
  FailAt(disk_, 0, absl::ResourceExhaustedError("full"), /*for_good=*/true);
  EXPECT_THAT(log_->Sync(position), FailsWith(Code::kResourceExhausted, "full"));
  EXPECT_THAT(Append(*log_, Sample(2)), FailsWith(Code::kResourceExhausted, "full"));
  disk_.SetHook(nullptr);
  Add(3);
  EXPECT_THAT(*Recover(disk_), ElementsAre(Sample(1), Sample(3)));
}

TEST_F(LogTest, AClosedLogWritesNothingThatWasLeft) {
  const uint64_t position = Queue(Sample(1));
  log_->Close();
  EXPECT_THAT(log_->Sync(position), FailsWith(Code::kCancelled, ""));
  EXPECT_THAT(*Recover(disk_), IsEmpty());
}

TEST_F(LogTest, ChunksThatWereWrittenAheadAreNotWrittenAgain) {
  const Contents contents = Sample(1, std::vector<size_t>(20, kFullChunk));
  const Parts parts(contents, device_);
  for (const size_t arrived : {1, 7, 20}) {
    log_->WriteAhead(1, std::span(parts.chunks).first(arrived), 21 * kFullChunk);
  }
  CountOperations();
  ASSERT_OK(log_->Append(0, parts.entry, parts.chunks));
  EXPECT_EQ(counts_[Operation::kWrite], 3);  // The frame's end, its header and the mark.
  EXPECT_EQ(counts_[Operation::kSync], 1);
  EXPECT_TRUE(*Recover(disk_) == std::vector<Contents>{contents});
}

TEST_F(LogTest, ChunksThatWereWrittenAheadCountOnlyForTheirOwnFrame) {
  const Parts dropped(Sample(1, {kFullChunk}), device_);
  log_->WriteAhead(1, dropped.chunks, 2 * kFullChunk);
  Add(2, kFullChunk);

  // Once another frame has come between, whoever owns the chunks may change them.
  log_->WriteAhead(1, dropped.chunks, 2 * kFullChunk);
  Sample(3, {kFullChunk})[1].copy(dropped.chunks[0]->as<char>().data(), kFullChunk);
  ASSERT_OK(log_->Append(0, Parts(Sample(3, {}), device_).entry, dropped.chunks));
  EXPECT_TRUE((*Recover(disk_) == std::vector{Sample(2, {kFullChunk}), Sample(3, {kFullChunk})}));
}

TEST_F(LogTest, AFrameWhoseEntryReachedTheDiskBeforeItsChunksIsDropped) {
  Add(1);
  const std::string marks = disk_.Contents("/log/1").substr(0, 2 * kBlockBytes);
  Add(2, kFullChunk);
  std::string torn = disk_.Contents("/log/1").replace(0, marks.size(), marks);
  disk_.SetContents("/log/1", torn.replace(kFullChunk / 2, 512, 512, '\0'));
  EXPECT_THAT(*Recover(disk_), ElementsAre(Sample(1)));
}

TEST_F(LogTest, ATailHoldsWhatItHasYetToVisit) {
  ASSERT_OK_AND_ASSIGN(const auto tail, log_->Follow(1));
  FillThreeFiles();
  ASSERT_OK(log_->Truncate(3));
  log_->DropSpareFiles();
  EXPECT_THAT(log_->Follow(0), FailsWith(Code::kDataLoss, "frame 1"));
  std::vector<Contents> frames;
  ASSERT_OK(tail->Read(absl::InfiniteDuration(), CollectInto(frames)));
  ASSERT_OK(tail->Read(absl::Milliseconds(1), CollectInto(frames)));
  EXPECT_TRUE((frames == std::vector{Sample(2, {kLarge}), Sample(3, {kLarge})}));
  log_->DropSpareFiles();
  EXPECT_EQ(disk_.used_bytes(), 64 << 10);
}

TEST_F(LogTest, ATailIsWokenForEachFrameAndByCancel) {
  ASSERT_OK_AND_ASSIGN(const auto tail, log_->Follow(0));
  std::vector<Contents> read;
  absl::Notification caught_up;
  std::jthread reader([&] {
    absl::Status status;
    while ((status = tail->Read(absl::InfiniteDuration(), CollectInto(read))).ok()) {
      if (read.size() == 200) caught_up.Notify();
    }
    EXPECT_THAT(status, FailsWith(Code::kCancelled, ""));
  });
  std::vector<Contents> written;
  for (uint64_t i = 1; i <= 200; ++i) {
    EXPECT_OK(Append(*log_, written.emplace_back(Sample(i, {60'000}))));
    EXPECT_OK(log_->Truncate(i));
  }
  EXPECT_TRUE(caught_up.WaitForNotificationWithTimeout(absl::Seconds(60)));
  tail->Cancel();
  reader.join();
  EXPECT_TRUE(read == written);
}

TEST_F(LogTest, OpeningReadsNoChunks) {
  ASSERT_OK(Append(*log_, Sample(1, std::vector<size_t>(1000, 10))));
  CountOperations();
  ASSERT_OK(Log::Open(disk_, "/log", 0));
  EXPECT_LT(counts_[Operation::kRead], 20);
}

TEST_F(LogTest, AnyFileThatIsMissingOrCutShortIsDataLoss) {
  FillThreeFiles();
  disk_.CutPower();
  ASSERT_OK(Recover(disk_));
  for (const char* path : {"/log/1", "/log/2", "/log/3"}) {
    const std::string whole = disk_.Contents(path);
    for (const size_t size : {size_t{0}, size_t{100}, size_t{8192}, kLarge, whole.size() - 1}) {
      disk_.SetContents(path, whole.substr(0, size));
      EXPECT_THAT(Recover(disk_), FailsWith(Code::kDataLoss, "")) << path << " " << size;
      EXPECT_EQ(disk_.Contents(path).size(), size);
    }
    ASSERT_OK(disk_.Remove(path));
    EXPECT_THAT(Recover(disk_), FailsWith(Code::kDataLoss, "missing")) << path;
    disk_.SetContents(path, whole);
  }
  ASSERT_OK(disk_.Remove("/log/3"));
  EXPECT_THAT(Recover(disk_, 2), FailsWith(Code::kDataLoss, "frame 3"));
  for (const char* path : {"/log/1", "/log/2"}) ASSERT_OK(disk_.Remove(path));
  EXPECT_THAT(Recover(disk_, 2), FailsWith(Code::kDataLoss, "missing"));
}

TEST_F(LogTest, AFlippedBitIsDataLossExactlyInTheFramesThatAreNeeded) {
  const std::vector<Contents> frames = {Sample(1), Sample(2, {5000, 3}), Sample(3), Sample(4, {})};
  for (const Contents& frame : frames) ASSERT_OK(Append(*log_, frame));
  const std::string whole = disk_.Contents("/log/1");
  const std::vector<size_t> first_block = {2, 3, 5, 6, 7};
  std::mt19937 random(1);
  for (size_t byte = 0; byte < 8 * kBlockBytes; byte += byte % kBlockBytes < 128 ? 1 : 61) {
    const uint64_t after = random() % 5;
    disk_.SetContents("/log/1", whole);
    disk_.FlipBit("/log/1", byte * 8 + random() % 8);
    const auto recovered = Recover(disk_, after);
    if (const size_t block = byte / kBlockBytes; block >= first_block[after] && block < 7) {
      ASSERT_THAT(recovered, FailsWith(Code::kDataLoss, "/log/1")) << byte;
    } else {
      ASSERT_OK(recovered) << byte;
      ASSERT_TRUE(*recovered == std::vector(frames.begin() + after, frames.end())) << byte;
    }
  }
}

TEST_F(LogTest, AFrameBehindATornOneNeverComesBack) {
  const std::string marks = disk_.Contents("/log/1").substr(0, 2 * kBlockBytes);
  Add(1);
  Add(2);
  // As if the two had shared a sync, which the power did not outlast.
  disk_.SetContents("/log/1", disk_.Contents("/log/1").replace(0, marks.size(), marks));
  disk_.FlipBit("/log/1", marks.size() * 8);
  ASSERT_OK_AND_ASSIGN(log_, Log::Open(disk_, "/log", 0));
  Add(1);
  EXPECT_THAT(*Recover(disk_), ElementsAre(Sample(1)));
}

}  // namespace
}  // namespace stepwell::storage
