// tests/compatibility/sample.py made the samples: a checkpoint at step 2, a snapshot at step 4, and
// a journal through step 7. That they train on to the same bits is tested beside it.

#include "storage/migrate/migrate.h"

#include <rocksdb/db.h>
#include <spdlog/spdlog.h>

#include <cstring>
#include <fstream>
#include <map>

#include "absl/strings/str_cat.h"
#include "proto/tensors.h"
#include "storage/migrate/old_volume.h"
#include "storage/rocksdb/rocks_stores.h"
#include "storage/volume/model_folder.h"
#include "tensor/cpu_device.h"
#include "tests/migrate/failing_files.h"
#include "tests/support/status_matchers.h"
#include "tests/support/subprocess.h"
#include "tests/support/temp_dir.h"

namespace stepwell::storage {
namespace {

namespace fs = std::filesystem;
using Code = absl::StatusCode;
using ::stepwell::testing::FailsWith;
using ::testing::ElementsAre;
using ::testing::UnorderedElementsAre;

constexpr const char* kAlone = "1-shards/shard-0";
constexpr const char* kLead = "3-shards/shard-0";
constexpr const char* kFollower = "3-shards/shard-1";

std::string TextOf(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::map<fs::path, std::string> FilesIn(const fs::path& directory) {
  std::map<fs::path, std::string> files;
  for (const auto& entry : fs::recursive_directory_iterator(directory)) {
    if (!entry.is_regular_file()) continue;
    std::ostringstream contents;
    contents << std::ifstream(entry.path()).rdbuf();
    files[entry.path().lexically_relative(directory)] = contents.str();
  }
  return files;
}

void FlipAByte(const fs::path& path, int offset) {
  std::fstream file(path);
  const int byte = file.seekg(offset).get();
  file.seekp(offset).put(static_cast<char>(byte ^ 1));
}

struct Frame {
  stored::LogEntry entry;
  std::string chunks;
};

class MigrateTest : public ::testing::Test {
 protected:
  void SetUp() override {
    spdlog::set_level(spdlog::level::off);
    const std::string archive = STEPWELL_SOURCE_DIR "/tests/compatibility/format-1.tar.gz";
    const testing::Subprocess tar({"tar", "-xf", archive, "-C", temp_.path()}, temp_.path() / "out",
                                  temp_.path() / "out");
    ASSERT_EQ(tar.Wait(), 0);
  }

  void Take(const std::string& sample) {
    folder_.reset();
    fs::remove_all(data_);
    fs::copy(temp_.path() / sample, data_, fs::copy_options::recursive);
  }

  absl::Status Migrate() {
    return MigrateIfNeeded(files_, *NewRocksStores({.env = env_.get()}), data_);
  }

  // Opens the folder of the first model.
  void MigrateAndOpen() {
    ASSERT_OK(Migrate());
    ASSERT_OK_AND_ASSIGN(volume_, Volume::Open(files_, *stores_, data_));
    folder_ = std::make_unique<ModelFolder>(*volume_, volume_->ListModels()->at(0));
  }

  // Edits the old database as release 0.1 would have.
  void EditOld(absl::FunctionRef<void(rocksdb::DB&)> edit) {
    std::vector<rocksdb::ColumnFamilyHandle*> handles;
    std::conditional_t<ROCKSDB_MAJOR >= 10, std::unique_ptr<rocksdb::DB>, rocksdb::DB*> opened{};
    rocksdb::ColumnFamilyOptions family;
    family.level_compaction_dynamic_level_bytes = true;
    ASSERT_TRUE(rocksdb::DB::Open({}, data_ / "db", {{"default", family}, {"items", family}},
                                  &handles, &opened)
                    .ok());
    // NOLINTNEXTLINE(performance-move-const-arg): later releases of RocksDB give a unique_ptr.
    const std::unique_ptr<rocksdb::DB> db(std::move(opened));
    edit(*db);
    for (rocksdb::ColumnFamilyHandle* handle : handles) delete handle;
  }
  // Later fields replace earlier ones.
  void AppendToOldLabel(const std::string& fields) {
    EditOld([&](rocksdb::DB& db) {
      std::string label;
      ASSERT_TRUE(db.Get({}, "label", &label).ok() && db.Put({}, "label", label + fields).ok());
    });
  }

  absl::StatusOr<stored::Manifest> Describe(uint64_t record) {
    return folder_->records().Describe(ModelFolder::StateKey(record));
  }

  std::string ChunksOf(Recorder& records, const std::string& key) {
    const LoadedRecord record = records.Load(key, device_).value();
    std::string bytes;
    for (const v1::Tensor& tensor : record.manifest.tensors()) {
      for (size_t left = ChunkCount(OwnPart(tensor).count); left > 0; --left) {
        bytes += TextOf(record.chunks->Next().value()->bytes());
      }
    }
    return bytes;
  }

  using Rows = std::map<std::pair<uint32_t, int64_t>, std::string>;  // By store and id.
  Rows RowsOf(const std::string& key) {
    Rows rows;
    const auto database = folder_->records().OpenRows(key).value();
    const stored::Manifest manifest = folder_->records().Describe(key).value();
    for (const auto& [store, count] : manifest.row_counts()) {
      uint64_t position = 0;
      const size_t before = rows.size();
      EXPECT_OK(database->Store(store)->Freeze()->Scan(position, 1000, [&, n = store](auto row) {
        int64_t id = 0;
        std::memcpy(&id, row.data(), sizeof(id));
        rows[{n, id}] = TextOf(row);
      }));
      EXPECT_EQ(rows.size() - before, count);
    }
    return rows;
  }

  Rows OldRowsOf(OldVolume& old, const std::string& key) {
    Rows rows;
    const LoadedRecord record = old.Load(key, device_).value();
    while (const BufferRef batch = record.chunks->NextRows().value()) {
      const auto shape = batch->as<uint32_t>();
      const auto numbers = batch->as<int64_t>().subspan(2);
      for (size_t i = 0, width = shape[2], count = shape[3]; i < count; ++i) {
        const auto floats = batch->as<float>().subspan(4 + 4 * count + i * width, width);
        rows[{2 * shape[0] + (shape[1] == v1::Rows::FORM_SIGHTINGS), numbers[i]}] =
            TextOf(std::as_bytes(numbers.subspan(i, 1))) +
            TextOf(std::as_bytes(numbers.subspan(count + i, 1))) +
            std::string(sizeof(int64_t), '\0') + TextOf(std::as_bytes(floats)) +
            std::string(width % 2 * sizeof(float), '\0');
      }
    }
    return rows;
  }

  absl::StatusOr<std::vector<Frame>> FramesAfter(uint64_t record) {
    ASSIGN_OR_RETURN(const stored::Manifest manifest, Describe(record));
    const uint64_t after = manifest.model().log_position();
    ASSIGN_OR_RETURN(const auto log, folder_->OpenLog(0, after));
    std::vector<Frame> frames;
    RETURN_IF_ERROR(log->Read(after, [&](const Log::Frame& frame, Log::LoadChunks load) {
      frames.push_back({frame.entry});
      const auto chunks = load(device_).value();
      for (const BufferRef& chunk : chunks) frames.back().chunks += TextOf(chunk->bytes());
      return absl::OkStatus();
    }));
    return frames;
  }

  uint64_t Snapshot() {
    const auto entry = folder_->ReadEntry();
    return entry.ok() ? entry->snapshot().lead() : folder_->ListStates()->back();
  }

  // All that was migrated.
  std::string Everything() {
    std::string all = volume_->label().SerializeAsString();
    all += folder_->ReadEntry().value_or(stored::CatalogEntry()).SerializeAsString();
    for (const auto times = folder_->ListCheckpoints(); const uint64_t created : *times) {
      all += folder_->ReadCheckpoint(created)->SerializeAsString();
    }
    for (const auto records = folder_->ListStates(); const uint64_t record : *records) {
      all += ChunksOf(folder_->records(), ModelFolder::StateKey(record));
      for (const auto& [id, row] : RowsOf(ModelFolder::StateKey(record))) all += row;
    }
    for (const auto frames = FramesAfter(Snapshot()); const Frame& frame : frames.value()) {
      all += frame.entry.SerializeAsString() + frame.chunks;
    }
    return all;
  }

  const testing::TempDir temp_;
  const fs::path data_ = temp_.path() / "data";
  CpuDevice device_;
  Fuse fuse_;
  FailingFiles files_{fuse_};
  const std::unique_ptr<rocksdb::Env> env_ =
      rocksdb::NewCompositeEnv(std::make_shared<FailingRocksFiles>(fuse_));
  const std::unique_ptr<RecordStores> stores_ = NewRocksStores();
  std::unique_ptr<Volume> volume_;
  std::unique_ptr<ModelFolder> folder_;
};

class EachSample : public MigrateTest, public ::testing::WithParamInterface<std::string> {};
INSTANTIATE_TEST_SUITE_P(Format1, EachSample,
                         ::testing::Values(kAlone, kLead, kFollower, "3-shards/shard-2"));

TEST_P(EachSample, KeepsItsRecordsAndItsSteps) {
  Take(GetParam());
  ASSERT_NO_FATAL_FAILURE(MigrateAndOpen());
  EXPECT_THAT(*files_.List(data_), UnorderedElementsAre("db", "label", "models", "scratch"));
  EXPECT_TRUE(fs::is_regular_file(data_ / "db"));
  ASSERT_OK_AND_ASSIGN(const auto old, OldVolume::Open(files_, temp_.path() / GetParam() / "db"));
  EXPECT_EQ(volume_->label().format_version(), 2);
  EXPECT_EQ(volume_->label().id(), old->label().id());
  EXPECT_EQ(volume_->label().epoch(), old->label().epoch());
  const bool lead = volume_->label().membership().shard() == 0;

  std::map<std::string, uint64_t> copies;
  if (lead) {
    ASSERT_OK_AND_ASSIGN(const stored::CatalogEntry entry, folder_->ReadEntry());
    EXPECT_EQ(entry.name(), "sample");
    EXPECT_FALSE(entry.unlogged());
    const auto early = folder_->ReadCheckpoint(folder_->ListCheckpoints()->at(0)).value();
    EXPECT_EQ(early.checkpoint().name(), "early");
    EXPECT_EQ(early.checkpoint().step(), 2);
    EXPECT_NE(early.request_id(), 0);
    for (const stored::RecordNumbers& numbers : {entry.snapshot(), early.record()}) {
      EXPECT_EQ(numbers.followers() != 0, GetParam() == kLead);
      EXPECT_EQ(numbers.followers(), Describe(numbers.lead())->followers_record());
    }
    copies = {{absl::StrCat("snapshot/", folder_->id()), entry.snapshot().lead()},
              {absl::StrCat("checkpoint/", folder_->id(), "/early"), early.record().lead()}};
  } else {
    EXPECT_THAT(folder_->ReadEntry(), FailsWith(Code::kNotFound, ""));
    for (const auto records = folder_->ListStates(); const uint64_t ticket : *records) {
      copies[absl::StrCat("part/", folder_->id(), "/", ticket)] = ticket;
    }
  }
  ASSERT_EQ(copies.size(), old->List("")->size());
  for (const auto& [key, record] : copies) {
    const std::string copy = ModelFolder::StateKey(record);
    EXPECT_TRUE(ChunksOf(folder_->records(), copy) == ChunksOf(*old, key));
    EXPECT_FALSE(RowsOf(copy).empty());
    EXPECT_EQ(RowsOf(copy), OldRowsOf(*old, key));
    EXPECT_EQ(Describe(record)->row_batches(), 0);
  }

  std::vector<uint64_t> steps;
  int ftrl_groups = 0;
  for (const auto frames = FramesAfter(Snapshot()); const auto& [entry, chunks] : frames.value()) {
    EXPECT_EQ(entry.prepared(), !lead && entry.ticket() != 0);
    EXPECT_EQ(DroppedField(entry, 6), nullptr);
    EXPECT_TRUE(entry.has_rows_written() || chunks.empty() != entry.has_stepped());
    if (entry.has_stepped()) steps.push_back(entry.stepped().outcome().step());
    for (const v1::Group& group : entry.stepped().hyperparameters().groups()) {
      ftrl_groups += group.optimizer().ftrl().from_zero() ? 1 : 0;
    }
  }
  EXPECT_THAT(steps, ElementsAre(5, 6, 7));
  EXPECT_EQ(ftrl_groups, 3);
}

TEST_P(EachSample, OutlastsAFailureAtEveryChange) {
  Take(GetParam());
  const auto old_files = FilesIn(data_ / "db");
  ASSERT_NO_FATAL_FAILURE(MigrateAndOpen());
  const std::string expected = Everything();
  for (int changes = 0;; ++changes) {
    SCOPED_TRACE(changes);
    Take(GetParam());
    // One failure, which it may tidy up after, and then a kill at the same place.
    for (const bool killed : {false, true}) {
      fuse_.Set(changes, killed);
      const absl::Status status = Migrate();
      if (!killed && !fuse_.blown()) return;
      ASSERT_TRUE(status.ok() || absl::IsUnavailable(status)) << status;
      // Release 0.1 finds its data as it was, or is shut out before anything is committed.
      if (fs::is_directory(data_ / "db")) {
        ASSERT_TRUE(FilesIn(data_ / "db") == old_files);
        ASSERT_FALSE(fs::exists(data_ / "label"));
      }
    }
    fuse_.Set(INT32_MAX, false);
    ASSERT_NO_FATAL_FAILURE(MigrateAndOpen());
    ASSERT_TRUE(Everything() == expected);
    ASSERT_THAT(*files_.List(data_), UnorderedElementsAre("db", "label", "models", "scratch"));
  }
}

TEST_F(MigrateTest, ShutsTheOldReleaseOutOfANewDirectory) {
  for (int twice = 0; twice < 2; ++twice) ASSERT_OK(Migrate());
  EXPECT_THAT(*files_.List(data_), ElementsAre("db"));
  EXPECT_TRUE(fs::is_regular_file(data_ / "db"));
}

TEST_F(MigrateTest, ChecksForRoomFirst) {
  Take(kAlone);
  files_.space.free = 2 << 20;
  EXPECT_THAT(Migrate(), FailsWith(Code::kResourceExhausted, "MiB of free disk"));
  EXPECT_FALSE(fs::exists(data_ / "models"));
  files_.space.free = 16 << 20;
  EXPECT_OK(Migrate());
}

TEST_F(MigrateTest, RefusesWhatTheOldReleaseRefusedAndChangesNothing) {
  const auto refuses = [&](Code code, const char* text) {
    const auto before = FilesIn(data_);
    EXPECT_THAT(Migrate(), FailsWith(code, text));
    EXPECT_TRUE(FilesIn(data_) == before);
    Take(kAlone);
  };
  Take(kAlone);
  fs::resize_file(data_ / "db/000016.log", 700);
  refuses(Code::kDataLoss, "were acknowledged");
  FlipAByte(data_ / "db/000016.log", 100);
  refuses(Code::kDataLoss, "checksum");
  fs::resize_file(data_ / "db/MANIFEST-000017", 100);
  refuses(Code::kDataLoss, "");
  fs::remove_all(data_ / "db");
  refuses(Code::kDataLoss, "were acknowledged");
  AppendToOldLabel("\x08\x03");
  refuses(Code::kUnimplemented, "newer format 3");
}

TEST_F(MigrateTest, NeverTakesARestoredBackupForRemains) {
  Take(kAlone);
  ASSERT_OK(Migrate());
  fs::remove(data_ / "db");
  fs::copy(temp_.path() / kAlone / "db", data_ / "db");
  EXPECT_THAT(Migrate(), FailsWith(Code::kDataLoss, "empty directory"));
}

TEST_F(MigrateTest, CarriesOverTheFieldsThatMovedAndTellsCheckpointsApart) {
  Take(kAlone);
  AppendToOldLabel("\x20\x01");
  EditOld([](rocksdb::DB& db) {
    const std::unique_ptr<rocksdb::Iterator> row(db.NewIterator({}));
    row->Seek("rcheckpoint/");
    ASSERT_TRUE(db.Put({}, row->key().ToString() + "2", row->value()).ok());
    ASSERT_TRUE(db.Put({}, "rcheckpoint/9/of-a-deleted-model", row->value()).ok());
    row->Seek("rsnapshot/");
    ASSERT_TRUE(db.Put({}, row->key(), row->value().ToString() + "\x1a\x02\x58\x2a").ok());
  });
  ASSERT_NO_FATAL_FAILURE(MigrateAndOpen());
  EXPECT_EQ(volume_->ListModels()->size(), 1);
  EXPECT_TRUE(folder_->ReadEntry()->unlogged());
  EXPECT_EQ(folder_->ReadEntry()->import_request_id(), 42);
  EXPECT_EQ(folder_->ListCheckpoints()->size(), 2);
}

TEST_F(MigrateTest, DamageStaysInItsRecordAndTheOldDataIsKept) {
  using Harm = void (*)(const fs::path&);
  for (const Harm harm :
       std::initializer_list<Harm>{[](const fs::path& path) { FlipAByte(path, 5000); },
                                   [](const fs::path& path) { fs::resize_file(path, 5000); },
                                   [](const fs::path& path) { fs::remove(path); }}) {
    for (const bool in_snapshot : {false, true}) {
      Take(kAlone);
      harm(data_ / (in_snapshot ? "db/000012.sst" : "db/000011.sst"));
      const auto old_files = FilesIn(data_ / "db");
      ASSERT_NO_FATAL_FAILURE(MigrateAndOpen());
      EXPECT_EQ(folder_->ReadEntry()->name(), "sample");
      uint64_t bad = folder_->ReadCheckpoint(folder_->ListCheckpoints()->at(0))->record().lead();
      uint64_t good = Snapshot();
      if (in_snapshot) std::swap(bad, good);
      EXPECT_OK(folder_->records().Verify(ModelFolder::StateKey(good)));
      EXPECT_THAT(folder_->records().Load(ModelFolder::StateKey(bad), device_),
                  FailsWith(Code::kDataLoss, ""));
      EXPECT_TRUE(FilesIn(data_ / "db.format-1") == old_files);
      EXPECT_TRUE(fs::exists(data_ / "journal/1"));
    }
  }
  // What is kept is never migrated again, over later steps.
  ASSERT_OK(folder_->Unlist());
  fs::remove(data_ / "label");
  ASSERT_OK(Migrate());
  EXPECT_THAT(folder_->ReadEntry(), FailsWith(Code::kNotFound, ""));
}

TEST_F(MigrateTest, ADamagedJournalIsDataLossAndLeavesTheRecordsWhole) {
  for (const auto& [sample, segment] : {std::pair(kAlone, "1"), std::pair(kFollower, "3")}) {
    for (const bool missing : {false, true}) {
      Take(sample);
      const fs::path path = data_ / "journal" / segment;
      missing ? void(fs::remove(path)) : FlipAByte(path, 700'000);
      ASSERT_NO_FATAL_FAILURE(MigrateAndOpen());
      EXPECT_OK(folder_->records().Verify(ModelFolder::StateKey(Snapshot())));
      EXPECT_THAT(FramesAfter(Snapshot()), FailsWith(Code::kDataLoss, "frame"));
      EXPECT_TRUE(fs::exists(data_ / "format-1-damage.txt"));
    }
  }
}

}  // namespace
}  // namespace stepwell::storage
