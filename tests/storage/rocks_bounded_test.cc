// The disk, memory, syncs and descriptors that RocksDB's records take and give back.

#include <fstream>

#include "tests/storage/rocks_fixture.h"

namespace stepwell::testing {
namespace {

using ::testing::IsEmpty;

using Bounded = RocksFixture;

// Tensors of 64 KiB, whose values follow from their versions.
SampleRecord Versioned(const std::vector<uint64_t>& versions) {
  SampleRecord record;
  for (const uint64_t version : versions) {
    record.Add(std::to_string(record.chunks.size()), {16 * kKiB});
    record.chunks.back() = RandomChunk(64 * kKiB, version * 100 + record.chunks.size());
    record.manifest.add_versions(version);
  }
  return record;
}

TEST_F(Bounded, ARecordTakesItsSizeOnceAndGivesItBack) {
  for (uint64_t seed = 0; seed < 10; ++seed) ASSERT_OK(Sample(seed, kMiB).Save(*store_, "key"));
  EXPECT_LT(Bytes(), kMiB + 10 * kKiB);
  ASSERT_OK(store_->Remove("key"));
  EXPECT_THAT(Files(), IsEmpty());
}

TEST_F(Bounded, ASmallChangeWritesLittleAlsoAfterARestart) {
  std::vector<uint64_t> versions(40, 1);
  ASSERT_OK(Put(*rows_, 0, 2000, 'a'));
  ASSERT_OK(Snapshot("state/0", Versioned(versions)));
  for (const std::string key : {"state/1", "state/2", "state/3"}) {
    const uint64_t before = Bytes("state");
    ++versions[7];
    ASSERT_OK(Put(*rows_, 5, 2, 'b'));
    ASSERT_OK(Snapshot(key, Versioned(versions)));
    EXPECT_LT(Bytes("state") - before, 100 * kKiB);
    Restart();
    EXPECT_OK(Versioned(versions).Compare(*store_, key));
    rows_ = store_->OpenRows(key).value();
  }
}

TEST_F(Bounded, FrozenTensorsAmongChangingOnesComeToBeShared) {
  for (uint64_t step = 1; step <= 4; ++step) {
    const uint64_t before = Bytes();
    const SampleRecord record = Versioned({step, 1, step, 1, 0});
    ASSERT_OK(record.Save(*store_, std::to_string(step)));
    EXPECT_EQ((Bytes() - before) / (64 * kKiB), step <= 2 ? 5 : 3);
    EXPECT_OK(record.Compare(*store_, std::to_string(step)));
  }
}

TEST_F(Bounded, ARecordHasFewFilesWhateverTheOrderOfChanges) {
  std::vector<uint64_t> versions(100, 1);
  for (uint64_t& version : versions) {
    ++version;
    ASSERT_OK(Versioned(versions).Save(*store_, "key"));
    ASSERT_LT(Files().size(), 36);
    ASSERT_LT(Bytes(), versions.size() * 90 * kKiB);
  }
  EXPECT_OK(Versioned(versions).Compare(*store_, "key"));
}

TEST_F(Bounded, AModelWithoutRowsOpensNoDatabaseAndTakesFewSyncs) {
  ASSERT_OK(Snapshot("state/1", Sample(1, 64)));
  EXPECT_EQ(Files().size(), 2);
  EXPECT_EQ(disk().syncs(), 6);  // Two of them make its directories.
}

TEST_F(Bounded, AHundredModelsShareTheirMemoryAndTakeFewDescriptors) {
  const auto descriptors = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const auto before = descriptors();
  std::vector<std::shared_ptr<storage::RowDatabase>> open;
  for (int model = 0; model < 100; ++model) {
    open.push_back(stores_->Open(top_ / std::to_string(model))->OpenRows("").value());
    for (int64_t batch = 0; batch < 8; ++batch) ASSERT_OK(Put(*open.back(), 10 * batch, 10, 'a'));
  }
  EXPECT_LT(stores_->Stats().memtable_bytes, 4 * kMiB);
  EXPECT_LT(descriptors() - before, 100 * 24);
}

TEST_F(Bounded, CompactingDropsOldRowsFromALoneFileInEitherStyle) {
  for (const bool paged : {false, true}) {
    rows_ = store_->OpenRows("", {.paged = paged}).value();
    ASSERT_OK(Put(*rows_, 0, 100, 'a'));
    {
      const auto view = rows_->Store(0)->Freeze();  // It makes the flush keep both versions.
      ASSERT_OK(Put(*rows_, 0, 100, 'b'));
      ASSERT_OK(Snapshot("key", Sample(1, 64)));
      ASSERT_GT(rows_->file_bytes(), 200 * kRowBytes);
    }
    ASSERT_OK(rows_->Compact());
    EXPECT_LT(rows_->file_bytes(), 110 * kRowBytes);
  }
}

TEST_F(Bounded, WhatACrashLeftIsSwept) {
  ASSERT_OK(Sample(1).Save(*store_, "key"));
  std::filesystem::create_directory(directory() / "_1_1");
  std::ofstream(directory() / "_1_1" / "left") << "over";
  Restart();
  EXPECT_OK(Sample(1).Compare(*store_, "key"));
  EXPECT_THAT(Files("/left"), IsEmpty());
}

}  // namespace
}  // namespace stepwell::testing
