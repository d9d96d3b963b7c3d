// Damage to a record's files is reported, and never passes for other data.

#include <fstream>

#include "tests/storage/rocks_fixture.h"

namespace stepwell::testing {
namespace {

using absl::StatusCode;

class GuardedRecord : public RocksFixture {
 protected:
  void SetUp() override {
    ASSERT_OK(Put(*rows_, 0, 2, 'a'));
    ASSERT_OK(store_->RecordRows("state/1", *rows_));
    ASSERT_OK(Put(*rows_, 1, 2, 'b'));
    ASSERT_OK(Snapshot("state/1", record_));
    ASSERT_OK(Sample(2, 64).Save(*store_, "state/2"));
    rows_.reset();
    ASSERT_EQ(Files("state-1").size(), 4);
  }

  static void Flip(const Path& path, uint64_t offset) {
    std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
    const int byte = file.seekg(static_cast<std::streamoff>(offset)).get();
    file.seekp(static_cast<std::streamoff>(offset))
        .put(static_cast<char>(byte ^ (1 << offset % 8)));
  }

  const SampleRecord record_ = Sample(1, 64);
};

TEST_F(GuardedRecord, AFileThatIsCutOrMissingIsDataLoss) {
  const Path spare = root_.path() / "spare";
  for (const Path& file : Files("state-1")) {
    SCOPED_TRACE(file);
    std::filesystem::copy(file, spare);
    for (const uint64_t size : {file_size(file) - 1, file_size(file) / 2, uint64_t{0}}) {
      std::filesystem::resize_file(file, size);
      EXPECT_EQ(store_->Describe("state/1").status().code(), StatusCode::kDataLoss);
      EXPECT_EQ(MarksOf("state/1").status().code(), StatusCode::kDataLoss);
    }
    std::filesystem::remove(file);
    EXPECT_EQ(store_->Verify("state/1").code(), StatusCode::kDataLoss);
    EXPECT_EQ(MarksOf("state/1").status().code(), StatusCode::kDataLoss);
    EXPECT_OK(store_->Verify("state/2"));
    std::filesystem::rename(spare, file);
  }
  EXPECT_OK(store_->Verify("state/1"));
}

TEST_F(GuardedRecord, AFlippedBitIsDataLossOrChangesNothing) {
  for (const Path& file : Files("state-1")) {
    const uint64_t size = file_size(file);
    size_t unnoticed = 0;
    // Every byte of the footer, which alone has padding and no checksum.
    for (uint64_t offset = 0; offset < size; offset += offset + 100 < size ? 37 : 1) {
      Flip(file, offset);
      if (const absl::Status status = store_->Verify("state/1"); status.ok()) {
        ++unnoticed;
        EXPECT_OK(record_.Compare(*store_, "state/1"));
        EXPECT_EQ(MarksOf("state/1").value(), "abb");
      } else {
        EXPECT_EQ(status.code(), StatusCode::kDataLoss) << offset << " " << status;
      }
      Flip(file, offset);
    }
    EXPECT_LT(unnoticed, 48) << file;
  }
}

TEST_F(GuardedRecord, ADamagedRecordCanBeRemoved) {
  std::filesystem::remove(Files("state-1.1/contents").at(0));
  EXPECT_OK(store_->Remove("state/1"));
  EXPECT_THAT(Files("state-1"), ::testing::IsEmpty());
}

TEST_F(GuardedRecord, AKeyCannotLeaveTheDirectory) {
  EXPECT_THAT(record_.Save(*store_, "../key"),
              FailsWith(StatusCode::kInvalidArgument, "letters, digits"));
}

}  // namespace
}  // namespace stepwell::testing
