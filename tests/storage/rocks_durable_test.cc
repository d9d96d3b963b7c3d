// What RocksDB's records keep through power cuts and failed writes.

#include "tests/storage/rocks_fixture.h"
#include "tests/support/eventually.h"

namespace stepwell::testing {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

using Durable = RocksFixture;

TEST_F(Durable, RecordsSurviveAPowerCutWithoutTheRowsWrittenSince) {
  ASSERT_OK(Put(*rows_, 0, 3, 'a'));
  ASSERT_OK(Snapshot("state/1", Sample(1)));
  ASSERT_OK(Put(*rows_, 1, 600, 'b'));
  ASSERT_OK(Snapshot("state/2", Sample(2)));
  ASSERT_OK(Put(*rows_, 0, 700, 'c'));
  CutPower();
  EXPECT_THAT(store_->List("").value(), ElementsAre("state/1", "state/2"));
  EXPECT_OK(Sample(1).Compare(*store_, "state/1"));
  EXPECT_EQ(MarksOf("state/1").value(), "aaa");
  EXPECT_EQ(MarksOf("state/2").value(), 'a' + std::string(600, 'b'));
}

TEST_F(Durable, AWorkingCopyLeavesItsRecordAloneAndOutlivesIt) {
  ASSERT_OK(Put(*rows_, 0, 3, 'a'));
  ASSERT_OK(Snapshot("state/1", Sample(1)));
  rows_ = store_->OpenRows("state/1").value();
  ASSERT_OK(Put(*rows_, 1, 1, 'b'));
  ASSERT_OK(Snapshot("state/2", Sample(2)));
  const auto reader = store_->OpenRows("state/1", {.read_only = true}).value();
  ASSERT_OK(store_->Remove("state/1"));
  ASSERT_OK(store_->Remove("state/2"));
  store_ = stores_->Open(directory());
  EXPECT_THAT(store_->List("").value(), IsEmpty());
  EXPECT_EQ(MarksOf(*reader).value(), "aaa");
  EXPECT_EQ(MarksOf(*rows_).value(), "aba");
}

TEST_F(Durable, WhereLinksAreRefusedFilesAreCopied) {
  disk().Inject(Fault::kNoLinks, "");
  SampleRecord record = Sample(1);
  record.manifest.add_versions(1);
  ASSERT_OK(Put(*rows_, 0, 600, 'a'));
  ASSERT_OK(Snapshot("state/1", record));
  rows_ = store_->OpenRows("state/1").value();
  ASSERT_OK(Snapshot("state/2", record));
  CutPower();
  EXPECT_OK(record.Compare(*store_, "state/2"));
  EXPECT_EQ(MarksOf("state/2").value(), std::string(600, 'a'));
}

// Strikes each write of a snapshot in turn, those of flushes and compactions among them.
TEST_F(Durable, AFailedSnapshotLeavesNothingAndCanBeRepeated) {
  char mark = 0;
  for (const Fault fault : {Fault::kFull, Fault::kQuota, Fault::kSyncFails}) {
    const auto attempt = [&] {
      RETURN_IF_ERROR(Put(*rows_, 0, 600, mark));
      RETURN_IF_ERROR(Put(*rows_, 599, 2, mark));
      return Snapshot("state/1", Sample(mark));
    };
    for (size_t spared = 0;; ++spared) {
      SCOPED_TRACE(spared);
      ++mark;
      rows_ = store_->OpenRows("").value();
      disk().Inject(fault, "", spared);
      const absl::Status status = attempt();
      disk().Heal();
      if (!status.ok()) {
        EXPECT_EQ(status.code(), fault == Fault::kSyncFails ? StatusCode::kUnavailable
                                                            : StatusCode::kResourceExhausted)
            << status;
        ASSERT_THAT(store_->List("").value(), IsEmpty());
        // A compaction that was under way may still report the fault.
        if (!attempt().ok()) {
          ASSERT_OK(attempt());
        }
      }
      ASSERT_EQ(MarksOf("state/1").value(), std::string(601, mark));
      ASSERT_OK(store_->Remove("state/1"));
      if (status.ok()) break;
    }
  }
  rows_.reset();
  EXPECT_THAT(Files(), IsEmpty());
}

TEST_F(Durable, AfterAFailedFlushRecordsStillHaveTheLatestRows) {
  for (const Fault fault : {Fault::kFull, Fault::kQuota, Fault::kSyncFails}) {
    for (const char* where : {".sst", "MANIFEST"}) {
      Restart();
      ASSERT_OK(Put(*rows_, 0, 300, 'a'));
      disk().Inject(fault, where);
      ASSERT_FALSE(Snapshot("key", Sample(1, 64)).ok());
      ASSERT_FALSE(Snapshot("key", Sample(1, 64)).ok());
      disk().Heal();
      for (char mark = 'b'; mark < 'r'; ++mark) {  // Enough for compactions.
        ASSERT_OK(Put(*rows_, 1, mark == 'b' ? 600 : 300, mark));
        ASSERT_OK(Snapshot("key", Sample(1, 64)));
        ASSERT_EQ(MarksOf("key").value(), 'a' + std::string(300, mark) + std::string(300, 'b'));
      }
      EXPECT_LT(Bytes(), 20 * kMiB);
    }
  }
}

// Each write tries to resume the database, while a flush is failing and another is queued.
TEST_F(Durable, WritesToADiskThatStaysFullFailAndNeverHang) {
  rows_ = store_->OpenRows("", {.paged = true}).value();
  ASSERT_OK(Put(*rows_, 0, 10, 'a'));
  disk().Inject(Fault::kFull, ".sst");
  for (int refusals = 0; refusals < 6;) refusals += Put(*rows_, 0, 100, 'b').ok() ? 0 : 1;
  disk().Heal();
  ASSERT_OK(Put(*rows_, 0, 100, 'c'));
  ASSERT_OK(Snapshot("key", Sample(1, 64)));
  EXPECT_EQ(MarksOf("key").value(), std::string(100, 'c'));
}

TEST_F(Durable, ARowKeepsItsLatestValueWhenAnotherTablesFilesAreCompacted) {
  // This file is too large to join the compaction, whose output therefore stays in level 0.
  ASSERT_OK(Put(*rows_, 0, 4096, 'x', /*store=*/1));
  ASSERT_OK(Put(*rows_, 0, 1, 'a'));
  ASSERT_OK(Snapshot("state/1", Sample(1, 64)));
  ASSERT_OK(Put(*rows_, 0, 1, 'b'));
  for (int file = 0; file < 4; ++file) ASSERT_OK(Put(*rows_, 0, 512, 'y', /*store=*/1));
  ASSERT_TRUE(Eventually([&] { return rows_->file_bytes() < 23 * kMiB; }));
  ASSERT_OK(Snapshot("state/2", Sample(2, 64)));

  // A scan merges all the files, but a read by id stops at the first that has the row.
  char mark = 0;
  const auto found = [&](size_t /*index*/, auto row) { mark = static_cast<char>(row.back()); };
  ASSERT_OK(rows_->Store(0)->Read(std::vector<int64_t>{0}, found));
  EXPECT_EQ(mark, 'b');
}

TEST_F(Durable, ARecordIsRefusedWithoutTheRowsThatItCounts) {
  SampleRecord record = Sample(1);
  (*record.manifest.mutable_row_counts())[0] = 1;
  EXPECT_THAT(record.Save(*store_, "state/1"), FailsWith(StatusCode::kInvalidArgument, "rows"));
}

}  // namespace
}  // namespace stepwell::testing
