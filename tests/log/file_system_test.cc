#include <set>

#include "tests/log/fixture.h"
#include "tests/support/temp_dir.h"

namespace stepwell::storage {
namespace {

using Mode = FileSystem::Mode;

std::span<const std::byte> BytesOf(std::string_view text) { return std::as_bytes(std::span(text)); }

stored::CatalogEntry Named(const std::string& name) {
  stored::CatalogEntry entry;
  entry.set_name(name);
  return entry;
}

absl::StatusOr<std::string> NameIn(FileSystem& files, const FileSystem::Path& path) {
  stored::CatalogEntry entry;
  RETURN_IF_ERROR(ReadMessageFile(files, path, entry));
  return entry.name();
}

// The fake must behave as the real one does.
class EitherFileSystem : public ::testing::TestWithParam<bool> {
 protected:
  const testing::TempDir temp_;
  const FileSystem::Path root_ = temp_.path() / "a" / "b";
  const std::unique_ptr<FileSystem> files_ =
      GetParam() ? NewPosixFileSystem() : std::make_unique<FaultyFileSystem>();
};
INSTANTIATE_TEST_SUITE_P(RealOrNot, EitherFileSystem, ::testing::Bool());

TEST_P(EitherFileSystem, KeepsFilesAndTypesItsErrors) {
  EXPECT_THAT(files_->List(root_), FailsWith(Code::kNotFound, ""));
  EXPECT_THAT(files_->Open(root_ / "f", Mode::kCreate), FailsWith(Code::kNotFound, ""));
  for (int twice = 0; twice < 2; ++twice) ASSERT_OK(files_->MakeDirectory(root_));
  EXPECT_THAT(files_->Open(root_ / "f", Mode::kWrite), FailsWith(Code::kNotFound, ""));
  EXPECT_THAT(files_->Rename(root_ / "f", root_ / "g"), FailsWith(Code::kNotFound, ""));

  ASSERT_OK_AND_ASSIGN(const auto file, files_->Open(root_ / "f", Mode::kCreate));
  ASSERT_OK(file->Write(1, BytesOf("abc")));
  ASSERT_OK(file->Resize(3));
  ASSERT_OK(file->Resize(5));
  std::string text(5, 'x');
  ASSERT_OK(file->Read(0, std::as_writable_bytes(std::span(text))));
  EXPECT_EQ(text, std::string("\0ab\0\0", 5));
  EXPECT_THAT(file->Read(1, std::as_writable_bytes(std::span(text))),
              FailsWith(Code::kDataLoss, "ends early"));

  ASSERT_OK(files_->Rename(root_ / "f", root_ / "g"));
  EXPECT_THAT(*files_->List(root_), ::testing::ElementsAre("g"));
  EXPECT_LE(files_->SpaceOf(root_).free, files_->SpaceOf(root_).capacity);
  for (int twice = 0; twice < 2; ++twice) ASSERT_OK(files_->Remove(root_));
  EXPECT_THAT(files_->List(root_), FailsWith(Code::kNotFound, ""));
}

TEST_P(EitherFileSystem, HoldsALogOfSmallAndLargeFrames) {
  ASSERT_OK_AND_ASSIGN(auto log, Log::Create(*files_, root_));
  const std::vector<Contents> frames = {Sample(1), Sample(2, {5 << 20, 77, 8 << 20}), Sample(3),
                                        Sample(4, {300'000}), Sample(5)};
  for (const Contents& frame : frames) ASSERT_OK(Append(*log, frame));
  ASSERT_OK_AND_ASSIGN(log, Log::Open(*files_, root_, 0));
  EXPECT_TRUE(*ReadAll(*log, 0) == frames);
}

TEST(PosixFileSystem, WhatItCreatesIsPrivate) {
  using std::filesystem::perms;
  const testing::TempDir temp;
  const auto files = NewPosixFileSystem();
  ASSERT_OK(files->MakeDirectory(temp.path() / "a/b"));
  ASSERT_OK(WriteMessageFile(*files, temp.path() / "a/b/f", Named("x")));
  for (const auto& entry : std::filesystem::recursive_directory_iterator(temp.path())) {
    EXPECT_EQ(entry.status().permissions() & ~perms::owner_all, perms::none) << entry;
  }
}

TEST(MessageFile, OutlastsDamageToEitherCopyButNotToBoth) {
  FaultyFileSystem disk;
  EXPECT_THAT(NameIn(disk, "/f"), FailsWith(Code::kNotFound, ""));
  ASSERT_OK(WriteMessageFile(disk, "/f", Named("name")));
  const std::string whole = disk.Contents("/f");
  for (uint64_t bit = 0; bit < 22 * 8; ++bit) {
    disk.SetContents("/f", whole);
    disk.FlipBit("/f", bit + bit % 2 * kBlockBytes * 8);
    ASSERT_EQ(NameIn(disk, "/f").value(), "name");
    disk.FlipBit("/f", bit + (bit + 1) % 2 * kBlockBytes * 8);
    ASSERT_THAT(NameIn(disk, "/f"), FailsWith(Code::kDataLoss, "/f"));
  }
  for (const std::string& blank : {std::string(), std::string(whole.size(), '\0')}) {
    disk.SetContents("/f", blank);
    EXPECT_THAT(NameIn(disk, "/f"), FailsWith(Code::kDataLoss, "/f"));
  }
}

TEST(MessageFile, IsReplacedWholeOrNotAtAll) {
  for (int seed = 0; seed < 500; ++seed) {
    FaultyFileSystem disk(seed);
    ASSERT_OK(WriteMessageFile(disk, "/f", Named("old")));
    FailAt(disk, seed % 7, absl::ResourceExhaustedError("full"), /*for_good=*/seed % 2 == 0);
    const absl::Status status = WriteMessageFile(disk, "/f", Named("new"));
    disk.SetHook(nullptr);
    disk.CutPower();
    ASSERT_OK_AND_ASSIGN(const std::string name, NameIn(disk, "/f"));
    ASSERT_TRUE(absl::IsUnavailable(status) || name == (status.ok() ? "new" : "old"));
  }
}

TEST(FaultyFileSystem, APowerCutTearsWhatWasNotSyncedAndACrashDoesNot) {
  const auto outcome = [](int seed, bool power) {
    FaultyFileSystem disk(seed);
    disk.SetContents("/f", std::string(1024, 'o'));
    const auto file = disk.Open("/f", Mode::kWrite).value();
    EXPECT_OK(file->Write(0, BytesOf(std::string(1024, 'n'))));
    EXPECT_OK(disk.Rename("/f", "/g"));
    power ? disk.CutPower() : disk.Crash();
    EXPECT_THAT(file->Sync(), FailsWith(Code::kUnavailable, ""));
    const std::string name = disk.List("/")->at(0);
    const std::string contents = disk.Contents("/" + name);
    return name + contents[0] + contents[512];
  };
  std::set<std::string> outcomes;
  for (int seed = 0; seed < 3000; ++seed) {
    outcomes.insert(outcome(seed, true));
    ASSERT_EQ(outcome(seed, true), outcome(seed, true));
    ASSERT_EQ(outcome(seed, false), "gnn");
  }
  EXPECT_EQ(outcomes.size(), 2 * 3 * 3);
}

TEST(GuardedDirectory, ItHasOneHolderAtATime) {
  const testing::TempDir directory;
  const auto acquire = [&] { return LockDirectory(directory.path()); };
  ASSERT_OK(acquire());
  const auto held = acquire();
  EXPECT_THAT(acquire(), FailsWith(Code::kUnavailable, "locked by another process"));
}

}  // namespace
}  // namespace stepwell::storage
