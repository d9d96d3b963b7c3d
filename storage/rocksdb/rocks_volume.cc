#include "storage/rocksdb/rocks_volume.h"

#include <limits>
#include <optional>
#include <system_error>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "storage/label.h"
#include "storage/rocksdb/database.h"
#include "storage/rocksdb/directory_lock.h"
#include "storage/rocksdb/folder.h"
#include "storage/rocksdb/rocks_journal.h"
#include "storage/rocksdb/rocks_recorder.h"
#include "storage/rocksdb/rocks_row_store.h"

namespace stepwell::storage {
namespace {

namespace fs = std::filesystem;

class RocksVolume final : public Volume {
 public:
  RocksVolume(rocksdb::Env& env, const fs::path& directory, DirectoryLock lock,
              std::unique_ptr<Database> database)
      : env_(env),
        directory_(directory),
        lock_(std::move(lock)),
        database_(std::move(database)),
        recorder_(*database_, Folder(env, directory / "incoming")),
        journal_(*database_, Folder(env, directory / "journal")),
        row_stores_(env, directory / "rows") {}

  // Clears away what a crash left, and labels the volume if it has no `label` yet. Format 2 only
  // adds to format 1, so a new label is all that migrates it, and keeps the first release out.
  absl::Status Recover(const std::optional<stored::VolumeLabel>& label) {
    RETURN_IF_ERROR(recorder_.Recover());
    RETURN_IF_ERROR(journal_.Recover());
    row_stores_.Sweep();
    if (!label) return SaveLabel(NewLabel());
    if (label->format_version() < kFormatVersion) {
      stored::VolumeLabel migrated = *label;
      migrated.set_format_version(kFormatVersion);
      return SaveLabel(migrated);
    }
    Remember(*label);
    return absl::OkStatus();
  }

  Recorder& recorder() override { return recorder_; }
  Journal& journal() override { return journal_; }

  absl::StatusOr<std::unique_ptr<RowStore>> NewRowStore(uint64_t memory_bytes) override {
    return row_stores_.New(memory_bytes);
  }

  stored::VolumeLabel label() const override {
    const absl::MutexLock lock(&label_mu_);
    return label_;
  }

  absl::Status SaveLabel(const stored::VolumeLabel& label) override {
    const absl::MutexLock lock(&save_mu_);
    RETURN_IF_ERROR(database_->Put(kLabelKey, label.SerializeAsString()));
    Remember(label);
    return absl::OkStatus();
  }

  uint64_t FreeBytes() const override {
    // A file system that cannot say is not taken for full.
    uint64_t bytes = 0;
    return env_.GetFreeSpace(directory_, &bytes).ok() ? bytes
                                                      : std::numeric_limits<uint64_t>::max();
  }

  VolumeStats Stats() const override {
    using Properties = rocksdb::DB::Properties;
    rocksdb::DB& db = database_->db();
    const auto of_database = [&](const std::string& property) {
      uint64_t value = 0;
      return db.GetIntProperty(property, &value) ? value : 0;
    };
    const auto of_families = [&](const std::string& property) {
      uint64_t value = 0;
      return db.GetAggregatedIntProperty(property, &value) ? value : 0;
    };
    std::error_code error;
    const fs::space_info space = fs::space(directory_, error);
    return {.disk_bytes = error ? 0 : space.capacity,
            .table_bytes = of_families(Properties::kLiveSstFilesSize),
            .memtable_bytes = of_families(Properties::kCurSizeAllMemTables),
            .pending_compaction_bytes = of_families(Properties::kEstimatePendingCompactionBytes),
            .background_errors = of_database(Properties::kBackgroundErrors),
            .writes_stalled = of_database(Properties::kIsWriteStopped) != 0 ||
                              of_database(Properties::kActualDelayedWriteRate) != 0};
  }

  absl::Status health() const override { return database_->health(); }

 private:
  void Remember(const stored::VolumeLabel& label) ABSL_LOCKS_EXCLUDED(label_mu_) {
    const absl::MutexLock lock(&label_mu_);
    label_ = label;
  }

  rocksdb::Env& env_;
  const std::string directory_;
  const DirectoryLock lock_;
  const std::unique_ptr<Database> database_;
  RocksRecorder recorder_;
  RocksJournal journal_;
  RocksRowStores row_stores_;

  // Keeps saves in order without making label() wait for the disk.
  absl::Mutex save_mu_ ABSL_ACQUIRED_BEFORE(label_mu_);
  mutable absl::Mutex label_mu_;
  stored::VolumeLabel label_ ABSL_GUARDED_BY(label_mu_);
};

// Creates `directory`, an absolute path, and its missing parents so that they survive a power cut.
absl::Status CreateDurably(rocksdb::Env& env, const fs::path& directory) {
  std::error_code error;
  const fs::file_status found = fs::status(directory, error);
  if (fs::is_directory(found)) return absl::OkStatus();
  if (fs::exists(found)) return Unavailable(Quoted(directory), " is not a directory");
  if (!directory.has_relative_path()) return Unavailable(error.message());

  RETURN_IF_ERROR(CreateDurably(env, directory.parent_path()));
  fs::create_directory(directory, error);
  if (error) return Unavailable("cannot create it: ", error.message());
  return SyncDirectory(env, directory.parent_path());
}

// The label of a volume that is fit to open, or none if the volume is new.
absl::StatusOr<std::optional<stored::VolumeLabel>> Vet(const Database::Survey& survey) {
  stored::VolumeLabel label;
  const bool labelled = survey.label && label.ParseFromString(*survey.label);
  if (labelled && label.format_version() > kFormatVersion) {
    return absl::UnimplementedError(absl::StrCat(
        "written in the newer format ", label.format_version(),
        ", and this release reads up to format ", kFormatVersion, "; upgrade Stepwell"));
  }
  if (survey.recovered < survey.witnessed) {
    return StateLost("damaged: ", survey.witnessed, " writes were acknowledged, and only ",
                     survey.recovered, " are left; restore it from a backup");
  }
  if (labelled) return label;
  if (survey.recovered > 0) return StateLost("holds a database without a Stepwell label");
  return std::nullopt;
}

absl::StatusOr<std::unique_ptr<Volume>> Open(const fs::path& path, const Tuning& tuning) {
  rocksdb::Env& env = *tuning.db.env;
  std::error_code error;
  const fs::path directory = fs::absolute(path, error);
  if (error) return Unavailable(error.message());
  RETURN_IF_ERROR(CreateDurably(env, directory));
  ASSIGN_OR_RETURN(DirectoryLock lock, DirectoryLock::Acquire(directory));

  // Opening for writing rewrites the log, so whatever is refused must be refused before that.
  ASSIGN_OR_RETURN(const Database::Survey survey, Database::Inspect(directory, tuning));
  ASSIGN_OR_RETURN(const std::optional<stored::VolumeLabel> label, Vet(survey));

  ASSIGN_OR_RETURN(auto database, Database::Open(directory, tuning));
  auto volume = std::make_unique<RocksVolume>(env, directory, std::move(lock), std::move(database));
  RETURN_IF_ERROR(volume->Recover(label));
  return volume;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Volume>> OpenRocksVolume(const fs::path& directory,
                                                        const RocksOptions& options) {
  absl::StatusOr<std::unique_ptr<Volume>> volume = Open(directory, Tune(options));
  if (!volume.ok()) return Annotate(volume.status(), "data directory ", Quoted(directory));
  return volume;
}

}  // namespace stepwell::storage
