// Backups in a directory, made without a server so that they can be of any term, or malformed.

#include "server/backup/archive.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>
#include <vector>

#include "server/backup/backup_draft.h"
#include "server/backup/directory_store.h"
#include "server/backup/restore.h"
#include "server/backup/series.h"
#include "storage/format_version.h"
#include "storage/rocksdb/rocks_stores.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace stepwell::server {
namespace {

using Code = absl::StatusCode;
using stored::BackupManifest;
using ::testing::ElementsAre;
using testing::FailsWith;
using ::testing::IsEmpty;

absl::Status Zeros(std::span<std::byte> next) {
  std::ranges::fill(next, std::byte{0});
  return absl::OkStatus();
}

class ArchiveTest : public ::testing::Test {
 protected:
  // The manifest of a backup with one object of its own, which is written, and those of `others`.
  BackupManifest Draft(const BackupName& name, const std::vector<BackupName>& others = {}) {
    BackupManifest manifest;
    manifest.set_format_version(kBackupFormatVersion);
    manifest.set_name(name.ToString());
    manifest.mutable_label()->set_id(1);
    BackupManifest::Model& model = *manifest.add_models();
    model.mutable_entry()->set_name("m");
    BackupManifest::Record& record = *model.add_shards()->add_records();
    record.set_key("state/1");
    Archive::File own;
    own.mutable_file()->set_name("contents");
    own.mutable_file()->set_bytes(3);
    own.set_object(name.Object(0));
    own.set_checksum(archive_.WriteObject(own.object(), 3, Zeros).value());
    *record.add_files() = own;
    for (const BackupName& other : others) {
      own.set_object(other.Object(0));
      *record.add_files() = own;
    }
    return manifest;
  }

  Archive::Manifests Commit(const BackupName& name, const std::vector<BackupName>& others = {}) {
    return CommitBackup(archive_, name, Draft(name, others)).value();
  }

  std::vector<std::string> Names(const std::filesystem::path& folder) const {
    std::vector<std::string> names = files_->List(folder).value();
    std::ranges::sort(names);
    return names;
  }
  std::vector<std::string> Manifests() const { return Names(backups_.path() / "manifests"); }
  std::vector<std::string> Objects() const { return Names(backups_.path() / "objects"); }

  // Restores a backup that `edit` has spoiled, which must leave nothing behind.
  absl::Status RestoreEdited(const std::function<void(BackupManifest&)>& edit) {
    BackupManifest manifest = Draft({1, 1, 1});
    edit(manifest);
    RETURN_IF_ERROR(archive_.WriteManifest(manifest));
    const testing::TempDir data;
    absl::Status status = RestoreIfAsked(*files_, *storage::NewRocksStores({}), data.path(),
                                         {.source = backups_.path()});
    EXPECT_THAT(Names(data.path()), IsEmpty());
    return status;
  }

  const testing::TempDir backups_;
  const std::unique_ptr<storage::FileSystem> files_ = storage::NewPosixFileSystem();
  absl::Notification cancelled_;
  Archive archive_{NewDirectoryStore(backups_.path(), cancelled_)};
};

TEST(BackupNameTest, ParsesOnlyWhatItWrites) {
  const BackupName name{0xc0ffee, 3, 1'799'073'738'000'450};
  EXPECT_EQ(name.ToString(), "0000000000c0ffee-3-20270104-144218-000450");
  EXPECT_EQ(BackupName::Parse(name.ToString()), name);
  EXPECT_EQ(BackupName::OfObject(name.Object(7) + ".new"), name);
  EXPECT_FALSE(BackupName::Parse(name.ToString() + ".new"));
  EXPECT_FALSE(BackupName::Parse("c0ffee-3-20270104-144218-000450"));
  EXPECT_FALSE(BackupName::OfObject(name.Object(7) + "/../x"));
}

TEST_F(ArchiveTest, AWriteThatFailsOrIsCancelledLeavesNoObject) {
  const auto broken = [](std::span<std::byte>) { return absl::DataLossError("bad disk"); };
  EXPECT_THAT(archive_.WriteObject("a", 3, broken), FailsWith(Code::kDataLoss, "bad disk"));
  cancelled_.Notify();
  EXPECT_THAT(archive_.WriteObject("a", 3, Zeros), FailsWith(Code::kCancelled, ""));
  EXPECT_THAT(Objects(), IsEmpty());
}

// A record of one file, on a follower that has gone down.
class UnreachableRecord final : public storage::HeldRecord {
 public:
  UnreachableRecord() { files_.add_files()->set_bytes(3); }

  const stored::RecordFiles& files() const override { return files_; }
  absl::Status Read(int /*file*/, uint64_t /*offset*/, std::span<std::byte> /*out*/) override {
    return absl::UnavailableError("shard 1 is down");
  }
  absl::Status Verify(int /*file*/) override { return absl::OkStatus(); }

 private:
  stored::RecordFiles files_;
};

TEST_F(ArchiveTest, AShardThatFailsDuringAnUploadIsNotBlamedOnTheStore) {
  HeldModel model;
  model.records.emplace_back().push_back(std::make_unique<UnreachableRecord>());
  BackupDraft draft(archive_, {1, 1, 1}, {}, {});
  const absl::Status status = draft.Add(1, model);
  EXPECT_THAT(status, FailsWith(Code::kUnavailable, "shard 1 is down"));
  EXPECT_THAT(status.ToString(), ::testing::Not(::testing::HasSubstr("--backup-to")));
}

TEST_F(ArchiveTest, RetentionSparesWhatIsNeededUnderWayOrAnothers) {
  const BackupName shared{1, 1, 10}, old{1, 1, 20}, failed{1, 1, 30}, newest{1, 2, 5};
  const BackupName later_term{1, 3, 1}, another{2, 1, 1};
  Commit(shared);
  Commit(old);
  Commit(another);
  Draft(failed);
  Draft(later_term);
  ASSERT_OK(RemoveOldBackups(archive_, Commit(newest, {shared}), 1));
  EXPECT_THAT(Manifests(), ElementsAre(newest.ToString(), another.ToString()));
  EXPECT_THAT(Objects(), ElementsAre(shared.Object(0), newest.Object(0), later_term.Object(0),
                                     another.Object(0)));
}

TEST_F(ArchiveTest, NoObjectGoesWhileAKeptManifestIsUnreadable) {
  const BackupName old{1, 1, 1}, damaged{1, 1, 2};
  Commit(old);
  Commit(damaged);
  std::ofstream(backups_.path() / "manifests" / damaged.ToString(), std::ios::app) << "x";
  EXPECT_THAT(RemoveOldBackups(archive_, Commit({1, 1, 3}), 2),
              FailsWith(Code::kDataLoss, damaged.ToString()));
  EXPECT_EQ(Objects().size(), 3);
  ASSERT_OK(RemoveOldBackups(archive_, Commit({1, 1, 4}), 2));
  EXPECT_EQ(Objects().size(), 2);
}

TEST_F(ArchiveTest, ADeposedPrimaryLeavesNoManifest) {
  const BackupName deposed{1, 1, 20}, successor{1, 2, 10};
  const BackupManifest late = Draft(deposed);
  ASSERT_OK(RemoveOldBackups(archive_, Commit(successor), 5));  // That takes the draft's object.
  EXPECT_THAT(CommitBackup(archive_, deposed, late),
              FailsWith(Code::kUnavailable, successor.ToString()));
  EXPECT_THAT(Manifests(), ElementsAre(successor.ToString()));
  EXPECT_THAT(ListOwnSeries(archive_, deposed), FailsWith(Code::kInvalidArgument, "later primary"));
}

TEST_F(ArchiveTest, RestoreRefusesANewerFormat) {
  EXPECT_THAT(RestoreEdited([](auto& it) { it.set_format_version(kBackupFormatVersion + 1); }),
              FailsWith(Code::kUnimplemented, "upgrade"));
  EXPECT_THAT(RestoreEdited([](auto& it) {
                it.mutable_label()->set_format_version(storage::kFormatVersion + 1);
              }),
              FailsWith(Code::kUnimplemented, "upgrade"));
}

TEST_F(ArchiveTest, RestoreTrustsNoNameInAManifest) {
  const auto record = [](BackupManifest& it) {
    return it.mutable_models(0)->mutable_shards(0)->mutable_records(0);
  };
  EXPECT_THAT(RestoreEdited([&](auto& it) { record(it)->mutable_files(0)->set_object("../x"); }),
              FailsWith(Code::kDataLoss, "not an object of its series"));
  EXPECT_THAT(RestoreEdited([&](auto& it) { record(it)->set_key("../x"); }),
              FailsWith(Code::kInvalidArgument, "letters, digits"));
  EXPECT_THAT(RestoreEdited([&](auto& it) {
                record(it)->mutable_files(0)->mutable_file()->set_name("../x");
              }),
              FailsWith(Code::kInvalidArgument, "../x"));
}

TEST_F(ArchiveTest, RestoreRefusesAManifestThatContradictsItself) {
  EXPECT_THAT(RestoreEdited([](auto& it) { it.mutable_models(0)->clear_shards(); }),
              FailsWith(Code::kDataLoss, "every shard"));
  EXPECT_THAT(
      RestoreEdited([](auto& it) { it.mutable_label()->mutable_membership()->set_shards(2); }),
      FailsWith(Code::kDataLoss, "label"));
  EXPECT_THAT(RestoreEdited([](auto& /*it*/) {}), FailsWith(Code::kDataLoss, "model \"m\""));
}

}  // namespace
}  // namespace stepwell::server
