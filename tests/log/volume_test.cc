#include "storage/volume/volume.h"

#include "storage/format_version.h"
#include "storage/volume/model_folder.h"
#include "tests/log/fixture.h"

namespace stepwell::storage {
namespace {

class NoRecords final : public RecordStores {
 public:
  std::unique_ptr<RecordStore> Open(const std::filesystem::path&) override { return nullptr; }
};

class VolumeTest : public ::testing::Test {
 protected:
  absl::StatusOr<std::unique_ptr<Volume>> Open() { return Volume::Open(disk_, stores_, "/data"); }

  FaultyFileSystem disk_;
  NoRecords stores_;
  std::unique_ptr<Volume> volume_ = Open().value();
};

TEST_F(VolumeTest, KeepsItsLabel) {
  const uint64_t id = volume_->label().id();
  EXPECT_NE(id, 0);
  ASSERT_OK(volume_->EditLabel([](stored::VolumeLabel& label) { label.set_epoch(4); }));
  disk_.CutPower();
  ASSERT_OK_AND_ASSIGN(volume_, Open());
  EXPECT_EQ(volume_->label().id(), id);
  EXPECT_EQ(volume_->label().epoch(), 4);
}

TEST_F(VolumeTest, RefusesANewerLabelAndADamagedOne) {
  ASSERT_OK(volume_->EditLabel([](auto& label) { label.set_format_version(kFormatVersion + 1); }));
  EXPECT_THAT(Open(), FailsWith(Code::kUnimplemented, "newer format"));
  disk_.SetContents("/data/label", "");
  EXPECT_THAT(Open(), FailsWith(Code::kDataLoss, "label"));
}

TEST_F(VolumeTest, OnlyACommitInDoubtEndsItsHealth) {
  const auto edit = [&] { return volume_->EditLabel([](auto& label) { label.set_epoch(1); }); };
  FailAt(disk_, 1, absl::ResourceExhaustedError("full"), /*for_good=*/false);
  EXPECT_THAT(edit(), FailsWith(Code::kResourceExhausted, "full"));
  EXPECT_OK(volume_->health());
  FailAt(disk_, 1, absl::UnavailableError("broken"), /*for_good=*/false);
  for (int twice = 0; twice < 2; ++twice) {
    EXPECT_THAT(edit(), FailsWith(Code::kUnavailable, "broken"));
  }
  EXPECT_EQ(volume_->label().epoch(), 0);
  EXPECT_THAT(ModelFolder(*volume_, 1).RemoveAll(), FailsWith(Code::kUnavailable, "broken"));
}

TEST_F(VolumeTest, AFolderKeepsItsEntriesDurablyAndDropsThemOnAFullDisk) {
  ModelFolder folder(*volume_, 7);
  EXPECT_THAT(folder.ReadEntry(), FailsWith(Code::kNotFound, ""));
  stored::CatalogEntry entry;
  entry.set_name("model");
  ASSERT_OK(folder.WriteEntry(entry));
  for (const int64_t created : {100, 20}) {
    stored::CheckpointEntry checkpoint;
    checkpoint.mutable_checkpoint()->set_created_unix_micros(created);
    checkpoint.set_request_id(created + 1);
    ASSERT_OK(folder.WriteCheckpoint(checkpoint));
  }
  disk_.CutPower();
  EXPECT_THAT(*volume_->ListModels(), ::testing::ElementsAre(7));
  EXPECT_EQ(folder.ReadEntry()->name(), "model");
  EXPECT_THAT(*folder.ListCheckpoints(), ::testing::ElementsAre(20, 100));
  EXPECT_EQ(folder.ReadCheckpoint(20)->request_id(), 21);

  disk_.SetCapacity(0);
  ASSERT_OK(folder.RemoveCheckpoint(20));
  ASSERT_OK(folder.Unlist());
  disk_.CutPower();
  EXPECT_THAT(*folder.ListCheckpoints(), ::testing::ElementsAre(100));
  EXPECT_THAT(folder.ReadEntry(), FailsWith(Code::kNotFound, ""));
  ASSERT_OK(folder.RemoveAll());
  EXPECT_THAT(*volume_->ListModels(), ::testing::IsEmpty());
}

TEST_F(VolumeTest, EachTimelineHasALogOfItsOwn) {
  ModelFolder folder(*volume_, 7);
  ASSERT_OK(folder.CreateLog(0));
  ASSERT_OK(folder.CreateLog(9, 30));
  ASSERT_OK(folder.RemoveLogsBefore(9));
  EXPECT_THAT(folder.OpenLog(0, 0), FailsWith(Code::kNotFound, ""));
  EXPECT_EQ(folder.OpenLog(9, 30).value()->last_position(), 30);
}

}  // namespace
}  // namespace stepwell::storage
