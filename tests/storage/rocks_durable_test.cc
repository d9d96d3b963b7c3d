// What a RocksDB volume keeps through restarts, power cuts and failing writes.

#include <fstream>

#include "tests/storage/rocks_fixture.h"

namespace stepwell::testing {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

class Durable : public RocksFixture {
 protected:
  void ExpectReadOnly() {
    const auto refused = FailsWith(StatusCode::kUnavailable, "until the server restarts");
    EXPECT_THAT(volume().health(), refused);
    EXPECT_THAT(AppendSamples(journal(), 2, 1, 1, Small()), refused);
    EXPECT_THAT(journal().Truncate(1, 1), refused);
    EXPECT_THAT(Sample(1).Save(recorder(), "other"), refused);
    EXPECT_THAT(volume().SaveLabel(volume().label()), refused);
  }
};

TEST_F(Durable, ANewVolumeKeepsItsRandomId) {
  const stored::VolumeLabel label = volume().label();
  EXPECT_EQ(label.format_version(), storage::kFormatVersion);
  const TempDir other;
  EXPECT_NE(storage::OpenRocksVolume(other.path()).value()->label().id(), label.id());
  CutPower();
  ASSERT_OK(Reopen());
  EXPECT_EQ(volume().label().id(), label.id());
}

TEST_F(Durable, EverythingAcknowledgedSurvivesAPowerCut) {
  stored::VolumeLabel label = volume().label();
  label.set_last_generation(9);
  ASSERT_OK(volume().SaveLabel(label));
  ASSERT_OK(Sample(1).Save(recorder(), "replaced"));
  ASSERT_OK(Sample(2).Save(recorder(), "removed"));
  ASSERT_OK(Sample(3).Save(recorder(), "replaced"));
  ASSERT_OK(recorder().Remove("removed"));
  ASSERT_OK(Append(1, 2, Small()));
  ASSERT_OK(journal().Truncate(1, 1));
  ASSERT_OK(Append(3, 4, Large()));

  CutPower();
  ASSERT_OK(Reopen());
  EXPECT_EQ(volume().label().last_generation(), 9);
  EXPECT_THAT(recorder().List("").value(), ElementsAre("replaced"));
  EXPECT_OK(Sample(3).Compare(recorder(), "replaced"));
  EXPECT_THAT(Replay(1).value(), ElementsAre(2, 3, 4));
  EXPECT_THAT(Replay(0), FailsWith(StatusCode::kDataLoss, "entry 1: missing"));
}

TEST_F(Durable, WritesAfterARestartLeaveEarlierOnesAlone) {
  for (uint64_t run = 1; run <= 6; ++run) {
    ASSERT_OK(Sample(run).Save(recorder(), std::to_string(run)));
    ASSERT_OK(Append(run, run, Large()));
    ASSERT_OK(AppendSamples(journal(), 2, run, run, Small()));
    ASSERT_OK(journal().Truncate(2, run));
    ASSERT_OK(Reopen());
    ASSERT_OK(Reopen());
  }
  for (uint64_t run = 1; run <= 6; ++run) {
    EXPECT_OK(Sample(run).Compare(recorder(), std::to_string(run)));
  }
  EXPECT_THAT(journal().Models().value(), ElementsAre(1));
  EXPECT_THAT(Replay().value(), ElementsAre(1, 2, 3, 4, 5, 6));
}

TEST_F(Durable, ATornWriteAtTheEndOfTheLogIsDropped) {
  ASSERT_OK(Append(1, 2, Small()));
  disk().Inject(Fault::kFull, ".log");
  // Not ResourceExhausted, which would promise that nothing was added.
  EXPECT_THAT(Append(3, 3, Small()), FailsWith(StatusCode::kUnavailable, "the disk is full"));
  Close();
  disk().Heal();

  ASSERT_OK(Reopen());
  EXPECT_THAT(Replay().value(), ElementsAre(1, 2));
  ASSERT_OK(Append(3, 3, Small()));
  EXPECT_THAT(Replay().value(), ElementsAre(1, 2, 3));
}

TEST_F(Durable, ATornWriteAtTheEndOfASegmentIsSkipped) {
  ASSERT_OK(Append(1, 1, Large()));
  Close();
  std::ofstream(Files("/journal/").at(0), std::ios::app) << "half of an entry";
  ASSERT_OK(Reopen());
  ASSERT_OK(Append(2, 2, Large()));
  EXPECT_THAT(Replay().value(), ElementsAre(1, 2));
}

TEST_F(Durable, AFailedCommitStopsWritesButNotReads) {
  ASSERT_OK(Sample(1).Save(recorder(), "key"));
  ASSERT_OK(Append(1, 1, Large()));
  disk().Inject(Fault::kSyncFails, ".log");
  EXPECT_THAT(Append(2, 2, Large()), FailsWith(StatusCode::kUnavailable, "injected"));
  disk().Heal();
  ExpectReadOnly();
  EXPECT_OK(Sample(1).Compare(recorder(), "key"));
  EXPECT_THAT(Replay().value(), ElementsAre(1));

  // The row did reach the file, so the entry in doubt turns out to exist, chunks and all.
  ASSERT_OK(Reopen());
  EXPECT_OK(volume().health());
  EXPECT_THAT(Replay().value(), ElementsAre(1, 2));
}

TEST_F(Durable, AFailedSegmentSyncIsNeverAcknowledged) {
  disk().Inject(Fault::kSyncFails, "/journal/");
  EXPECT_THAT(Append(1, 1, Large()), FailsWith(StatusCode::kUnavailable, "injected"));
  disk().Heal();
  ExpectReadOnly();
  ASSERT_OK(Reopen());
  EXPECT_THAT(Replay().value(), IsEmpty());
}

TEST_F(Durable, ARecordInDoubtIsTheOldOneOrTheNewOneWhole) {
  for (const bool power_cut : {true, false}) {
    ASSERT_OK(Sample(1).Save(recorder(), "key"));
    disk().Inject(Fault::kSyncFails, ".log");
    EXPECT_THAT(Sample(2).Save(recorder(), "key"), FailsWith(StatusCode::kUnavailable, "injected"));
    disk().Heal();
    if (power_cut) CutPower();
    ASSERT_OK(Reopen());
    EXPECT_OK(Sample(power_cut ? 1 : 2).Compare(recorder(), "key"));
    EXPECT_LT(Bytes(".sst"), 700 * kKiB) << "the other one's items are swept";
  }
}

TEST_F(Durable, AnAppendToAFullDiskAddsNothingAndCanBeRepeated) {
  // First into a new segment, then into one that has an entry.
  for (const uint64_t position : {1, 2}) {
    const uint64_t before = Bytes("/journal/");
    disk().Inject(Fault::kFull, "/journal/");
    EXPECT_THAT(Append(position, position, Large()),
                FailsWith(StatusCode::kResourceExhausted, "the disk is full"));
    disk().Heal();
    EXPECT_EQ(Bytes("/journal/"), before);
    EXPECT_OK(volume().health());
    ASSERT_OK(Append(position, position, Large()));
  }
  ASSERT_OK(Reopen());
  EXPECT_THAT(Replay().value(), ElementsAre(1, 2));
}

TEST_F(Durable, ARecordThatCannotBeWrittenLeavesTheOldOneAndNoFile) {
  ASSERT_OK(Sample(1).Save(recorder(), "key"));
  disk().Inject(Fault::kFull, "/incoming/");
  for (const size_t bytes : {kKiB, 3 * kMiB}) {
    EXPECT_THAT(Sample(2, bytes).Save(recorder(), "key"),
                FailsWith(StatusCode::kResourceExhausted, "the disk is full"));
  }
  disk().Inject(Fault::kSyncFails, "/incoming/");
  EXPECT_THAT(Sample(2).Save(recorder(), "key"), FailsWith(StatusCode::kUnavailable, "injected"));
  disk().Heal();

  EXPECT_THAT(Files("/incoming/"), IsEmpty());
  EXPECT_OK(Sample(1).Compare(recorder(), "key"));
  EXPECT_OK(Sample(2).Save(recorder(), "key"));
}

}  // namespace
}  // namespace stepwell::testing
