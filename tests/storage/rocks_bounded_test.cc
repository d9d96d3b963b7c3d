// The disk space that a RocksDB volume takes and gives back.

#include <fstream>

#include "tests/storage/rocks_fixture.h"

namespace stepwell::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::SizeIs;

using Bounded = RocksFixture;

TEST_F(Bounded, ARecordTakesItsSizeOnceAndGivesItBack) {
  for (uint64_t seed = 0; seed < 10; ++seed) ASSERT_OK(Sample(seed, kMiB).Save(recorder(), "key"));
  EXPECT_LT(Bytes(), kMiB + 100 * kKiB);
  ASSERT_OK(recorder().Remove("key"));
  EXPECT_THAT(Files(".sst"), IsEmpty());
}

TEST_F(Bounded, ARemovedRecordIsFreedWhenItsReaderCloses) {
  ASSERT_OK(Sample(1).Save(recorder(), "key"));
  ASSERT_OK_AND_ASSIGN(auto loaded, recorder().Load("key", Cpu()));
  ASSERT_OK(recorder().Remove("key"));
  EXPECT_THAT(Files(".sst"), SizeIs(1));
  loaded.chunks.reset();
  EXPECT_THAT(Files(".sst"), IsEmpty());
}

TEST_F(Bounded, LargeEntriesTakeTheirSizeOnceAndGiveItBack) {
  const Sizes mebibyte(4, 256 * kKiB);
  ASSERT_OK(Append(1, 3, mebibyte));
  journal().Cut(1);
  ASSERT_OK(Append(4, 5, mebibyte));
  EXPECT_LT(Bytes(), 5 * kMiB + 100 * kKiB);
  ASSERT_OK(journal().Truncate(1, 3));
  EXPECT_EQ(Bytes("/journal/"), 2 * kMiB);

  ASSERT_OK(Reopen());
  ASSERT_OK(journal().Truncate(1, 5));
  EXPECT_THAT(Files("/journal/"), IsEmpty());
}

TEST_F(Bounded, DiskUseLevelsOffUnderSmallEntries) {
  ASSERT_OK(Reopen(/*memory_bytes=*/kMiB));
  uint64_t peak = 0;
  // 32 MiB in all, of which at most 400 KiB is needed at a time.
  for (uint64_t last = 0; last < 8000; last += 50) {
    journal().Cut(1);
    ASSERT_OK(Append(last + 1, last + 50, Small()));
    ASSERT_OK(journal().Truncate(1, last));
    peak = std::max(peak, Bytes());
  }
  EXPECT_LT(peak, 10 * kMiB);
  ASSERT_OK(Reopen());
  EXPECT_THAT(Replay(7950).value(), SizeIs(50));
}

TEST_F(Bounded, LeftoversAreSweptButOtherFoldersAreNot) {
  ASSERT_OK(Append(1, 1, Large()));
  Close();
  std::filesystem::create_directory(directory() / "scratch");
  for (const char* file : {"incoming/77", "journal/77", "scratch/77"}) {
    std::ofstream(directory() / file) << "left over";
  }
  ASSERT_OK(Reopen());
  EXPECT_THAT(Files("/77"), ElementsAre(directory() / "scratch/77"));
  EXPECT_THAT(Replay().value(), ElementsAre(1));
}

TEST_F(Bounded, RocksDbKeepsNoLogFileThatAFullDiskCouldFail) {
  ASSERT_OK(Reopen());
  const auto rows = volume().NewRowStore(uint64_t{8} << 20);
  ASSERT_OK(rows);
  EXPECT_THAT(Files("/LOG"), ::testing::IsEmpty());
}

TEST_F(Bounded, FreeBytesIsWhatTheDiskHasLeft) {
  EXPECT_GT(volume().FreeBytes(), 0);
  EXPECT_LE(volume().FreeBytes(), std::filesystem::space(directory()).capacity);
}

}  // namespace
}  // namespace stepwell::testing
