// Records go from one store to another as files.

#include <gtest/gtest.h>

#include <set>

#include "base/errors.h"
#include "tests/storage/rocks_fixture.h"

namespace stepwell::testing {
namespace {

class RocksCopies : public RocksFixture {
 protected:
  // Copies a record here, sharing what it can with `base`. Returns the bytes that it sent.
  absl::StatusOr<uint64_t> CopyHere(storage::HeldRecord& held, const std::string& base = "") {
    const stored::RecordFiles had = store_->ListFiles(base).value_or(stored::RecordFiles());
    ASSIGN_OR_RETURN(const auto copy, store_->BeginCopy(held.files()));
    uint64_t sent = 0;
    for (int index = 0; index < held.files().files_size(); ++index) {
      const stored::RecordFiles::File& file = held.files().files(index);
      if (std::ranges::count(had.files(), file.id(), &stored::RecordFiles::File::id) > 0) {
        RETURN_IF_ERROR(copy->Share(index, base));
        continue;
      }
      std::vector<std::byte> bytes(file.bytes());
      RETURN_IF_ERROR(held.Read(index, 0, bytes));
      RETURN_IF_ERROR(copy->Append(index, bytes));
      sent += bytes.size();
    }
    RETURN_IF_ERROR(copy->Commit());
    return sent;
  }

  // Takes a snapshot in the other store, and holds it.
  std::unique_ptr<storage::HeldRecord> HoldThere(const std::string& key,
                                                 const SampleRecord& record) {
    EXPECT_OK(there_->RecordRows(key, *rows_there_));
    EXPECT_OK(record.Save(*there_, key));
    return there_->Hold(key).value();
  }

  TempDir elsewhere_;
  std::unique_ptr<storage::RecordStores> stores_there_ = storage::NewRocksStores();
  std::unique_ptr<storage::RecordStore> there_ = stores_there_->Open(elsewhere_.path() / "records");
  std::shared_ptr<storage::RowDatabase> rows_there_ = there_->OpenRows("").value();
};

TEST_F(RocksCopies, OutlastTheOriginalAndAPowerCutAndCostWhatHasChanged) {
  ASSERT_OK(Put(*rows_there_, 0, 600, 'a'));
  const auto first = HoldThere("state/1", Sample(1, kKiB));
  ASSERT_OK(Put(*rows_there_, 0, 1, 'b'));
  const auto second = HoldThere("state/2", Sample(2, kKiB));
  for (const char* key : {"state/1", "state/2"}) ASSERT_OK(there_->Remove(key));

  ASSERT_OK_AND_ASSIGN(const uint64_t whole, CopyHere(*first));
  ASSERT_OK_AND_ASSIGN(const uint64_t changed, CopyHere(*second, "state/1"));
  EXPECT_LT(changed, whole / 50);
  ASSERT_OK(store_->Remove("state/1"));
  CutPower();
  EXPECT_OK(Sample(2, kKiB).Compare(*store_, "state/2"));
  EXPECT_EQ(*MarksOf("state/2"), "b" + std::string(599, 'a'));
}

TEST_F(RocksCopies, FilesThatDifferOnlyAtTheirStartHaveOtherIds) {
  std::set<std::string> ids;
  for (const uint64_t seed : {1, 2}) {
    SampleRecord record = Sample(0);
    record.chunks.front() = RandomChunk(record.chunks.front()->size(), seed);
    const auto held = HoldThere("state/1", record);
    ids.insert(held->files().files(0).id());
  }
  EXPECT_EQ(ids.size(), 2);
}

TEST_F(RocksCopies, OneThatLacksAFileOrNamesAPathLeavesNothing) {
  stored::RecordFiles files = HoldThere("state/1", Sample(1))->files();
  EXPECT_THAT(store_->BeginCopy(files).value()->Commit(), FailsWith(StateLost.code, "contents"));
  files.mutable_files(0)->set_name("../entry");
  EXPECT_THAT(store_->BeginCopy(files).status(), FailsWith(InvalidArgument.code, "../entry"));
  EXPECT_THAT(Files(), ::testing::IsEmpty());
}

TEST_F(RocksCopies, SharingAFileTwiceIsRefusedAndLeavesItsSourceWhole) {
  ASSERT_OK(Sample(1).Save(*store_, "base"));
  ASSERT_OK_AND_ASSIGN(stored::RecordFiles files, store_->ListFiles("base"));
  files.set_key("copy");
  ASSERT_OK_AND_ASSIGN(const auto copy, store_->BeginCopy(files));
  ASSERT_OK(copy->Share(0, "base"));
  EXPECT_THAT(copy->Share(0, "base"), FailsWith(absl::StatusCode::kInvalidArgument, "twice"));
  EXPECT_OK(Sample(1).Compare(*store_, "base"));
}

}  // namespace
}  // namespace stepwell::testing
