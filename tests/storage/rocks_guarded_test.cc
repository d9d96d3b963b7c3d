// Directories that a RocksDB volume must refuse, and damage that it must report.

#include <fstream>
#include <map>
#include <sstream>

#include "tests/storage/rocks_fixture.h"

namespace stepwell::testing {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using ::testing::HasSubstr;
using ::testing::Not;

void FlipBit(const fs::path& path, uint64_t offset, int bit = 0) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = file.seekg(static_cast<std::streamoff>(offset)).get();
  file.seekp(static_cast<std::streamoff>(offset)).put(static_cast<char>(byte ^ (1 << bit)));
  ASSERT_TRUE(file.good());
}

void ExpectRefusal(const absl::Status& status, const fs::path& directory, StatusCode code,
                   const std::string& text) {
  EXPECT_THAT(status, FailsWith(code, text));
  EXPECT_THAT(std::string(status.message()), HasSubstr(directory));
  EXPECT_THAT(std::string(status.message()), Not(HasSubstr("\n")));
}

class GuardedVolume : public RocksFixture {
 protected:
  // Opening fails in one line that names the directory, and changes no file.
  void ExpectRefusedUntouched(StatusCode code, const std::string& text) {
    Close();
    const auto before = Contents();
    ExpectRefusal(Reopen(), directory(), code, text);
    EXPECT_TRUE(Contents() == before);
  }

  Path Log() const { return Files(".log").at(0); }

 private:
  std::map<Path, std::string> Contents() const {
    std::map<Path, std::string> contents;
    for (const Path& file : Files()) {
      std::ostringstream bytes;
      bytes << std::ifstream(file).rdbuf();
      contents[file] = bytes.str();
    }
    return contents;
  }
};

TEST_F(GuardedVolume, ADirectoryInUseIsRefusedUnderAnyName) {
  for (const Path& name : {directory(), directory() / "db" / ".."}) {
    ExpectRefusal(storage::OpenRocksVolume(name).status(), name, StatusCode::kUnavailable,
                  "locked by another process");
  }
  EXPECT_OK(Append(1, 1, Small()));
}

TEST_F(GuardedVolume, AFileInPlaceOfTheDirectoryIsRefused) {
  const Path file = directory() / "file";
  std::ofstream(file) << "text";
  for (const Path& name : {file, file / "below"}) {
    ExpectRefusal(storage::OpenRocksVolume(name).status(), name, StatusCode::kUnavailable,
                  "is not a directory");
  }
}

TEST_F(GuardedVolume, AnUnwritableDirectoryIsRefused) {
  disk().Inject(Fault::kReadOnly, "");
  ExpectRefusal(Reopen(), directory(), StatusCode::kUnavailable, "Permission denied");
}

TEST_F(GuardedVolume, ANewerFormatIsRefused) {
  stored::VolumeLabel label = volume().label();
  label.set_format_version(storage::kFormatVersion + 1);
  ASSERT_OK(volume().SaveLabel(label));
  ExpectRefusedUntouched(StatusCode::kUnimplemented, "upgrade Stepwell");
}

TEST_F(GuardedVolume, AnOlderFormatIsRelabelledSoThatItsReleaseStaysOut) {
  stored::VolumeLabel label = volume().label();
  const std::string current = label.SerializeAsString();
  label.set_format_version(1);
  ASSERT_OK(volume().SaveLabel(label));
  ASSERT_OK(Reopen());
  EXPECT_EQ(volume().label().SerializeAsString(), current);
}

TEST_F(GuardedVolume, AFlippedBitInTheLogIsRefused) {
  ASSERT_OK(Append(1, 20, Small()));
  FlipBit(Log(), 10 * kKiB);
  ExpectRefusedUntouched(StatusCode::kDataLoss, "checksum");
}

TEST_F(GuardedVolume, AWrongLengthInTheLogDoesNotPassForATornWrite) {
  const uint64_t first_entry = fs::file_size(Log());
  ASSERT_OK(Append(1, 3, Small()));
  // A log record begins with 4 bytes of checksum and 2 of length, the high byte last.
  FlipBit(Log(), first_entry + 5, 6);
  ExpectRefusedUntouched(StatusCode::kDataLoss, "");
}

TEST_F(GuardedVolume, ALogThatLostAcknowledgedWritesIsRefused) {
  ASSERT_OK(Append(1, 3, Small()));
  Close();
  fs::resize_file(Log(), fs::file_size(Log()) - 1);
  ExpectRefusedUntouched(StatusCode::kDataLoss, "4 writes were acknowledged, and only 3 are left");
  fs::remove(Log());
  ExpectRefusedUntouched(StatusCode::kDataLoss, "only 0 are left");
  fs::remove_all(directory() / "db");
  ExpectRefusedUntouched(StatusCode::kDataLoss, "only 0 are left");
}

TEST_F(GuardedVolume, AManifestThatIsCutShortIsNotTakenForAnOlderVolume) {
  ASSERT_OK(Append(1, 2, Large()));
  ASSERT_OK(Reopen());  // Those now depend on the manifest, and the next on the log.
  ASSERT_OK(volume().SaveLabel(volume().label()));
  Close();
  const Path manifest = Files("MANIFEST").at(0);
  size_t refusals = 0;
  for (uint64_t size = fs::file_size(manifest); size > 7 && refusals < 20;) {
    fs::resize_file(manifest, size -= 7);
    const Path copy = directory().string() + std::to_string(size);
    fs::copy(directory(), copy, fs::copy_options::recursive);
    const auto volume = storage::OpenRocksVolume(copy);
    if (volume.ok()) {
      ASSERT_EQ(ReplaySamples((*volume)->journal(), 1, 0).value().size(), 2) << size;
    }
    refusals += volume.ok() ? 0 : 1;
  }
  EXPECT_GT(refusals, 0);
}

TEST_F(GuardedVolume, ADamagedWitnessAccusesNobody) {
  Close();
  FlipBit(directory() / "witness", 0);
  EXPECT_OK(Reopen());
}

TEST_F(GuardedVolume, ADamagedSegmentIsDataLoss) {
  ASSERT_OK(Append(1, 2, Large()));
  const Path segment = Files("/journal/").at(0);
  const uint64_t size = fs::file_size(segment);
  FlipBit(segment, size / 2);
  EXPECT_THAT(Replay(), FailsWith(StatusCode::kDataLoss, "entry 2: wrong checksum"));
  fs::resize_file(segment, size - 1);
  EXPECT_THAT(Replay(), FailsWith(StatusCode::kDataLoss, "ends early"));
  fs::remove(segment);
  EXPECT_THAT(Replay(), FailsWith(StatusCode::kDataLoss, "entry 1"));
}

TEST_F(GuardedVolume, AFlippedBitInARecordIsDataLoss) {
  ASSERT_OK(Sample(1).Save(recorder(), "key"));
  FlipBit(Files(".sst").at(0), 300 * kKiB);
  EXPECT_THAT(Sample(1).Compare(recorder(), "key"),
              FailsWith(StatusCode::kDataLoss, "record \"key\": chunk 1 of parameter \"w\""));
}

TEST_F(GuardedVolume, AFlippedBitInFlushedEntriesIsRefused) {
  ASSERT_OK(Append(1, 20, Small()));
  ASSERT_OK(Reopen());
  Close();
  FlipBit(Files(".sst").at(0), 10 * kKiB);
  ExpectRefusal(Reopen(), directory(), StatusCode::kDataLoss, "checksum");
}

}  // namespace
}  // namespace stepwell::testing
