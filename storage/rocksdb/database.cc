#include "storage/rocksdb/database.h"

#include <rocksdb/convenience.h>
#include <rocksdb/listener.h>

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "storage/rocksdb/coding.h"
#include "storage/rocksdb/ingest_guard.h"
#include "storage/rocksdb/rocks_status.h"

namespace stepwell::storage {
namespace {

constexpr std::string_view kDatabaseFolder = "db";
constexpr std::string_view kWitnessFile = "witness";
constexpr std::string_view kFlushWitnessFile = "flush-witness";

// Notes the writes that have left the log, and that only the manifest leads to from then on.
class FlushWitness final : public rocksdb::EventListener {
 public:
  explicit FlushWitness(std::unique_ptr<Witness> witness) : witness(std::move(witness)) {}

  void OnFlushCompleted(rocksdb::DB* /*db*/, const rocksdb::FlushJobInfo& flush) override {
    witness->Note(flush.largest_seqno);
  }

  const std::unique_ptr<Witness> witness;
};

// After a failure only reopening settles what was written, so RocksDB is not to carry on by itself.
// If a write to its manifest has failed too, trying can break one of its assertions.
class NoResuming final : public rocksdb::EventListener {
 public:
  void OnErrorRecoveryBegin(rocksdb::BackgroundErrorReason /*reason*/, rocksdb::Status /*error*/,
                            bool* auto_recovery) override {
    *auto_recovery = false;
  }
};

absl::StatusOr<std::unique_ptr<rocksdb::DB>> OpenToRead(const rocksdb::Options& options,
                                                        const std::filesystem::path& path) {
  OpenedDb opened = nullptr;
  RETURN_IF_ERROR(FromRocks(rocksdb::DB::OpenForReadOnly(options, path, &opened)));
  return std::unique_ptr<rocksdb::DB>(std::exchange(opened, nullptr));
}

// The first key past all that begin with `prefix`.
std::string PrefixEnd(std::string_view prefix) {
  std::string end(prefix.substr(0, prefix.find_last_not_of('\xff') + 1));
  end.back() = static_cast<char>(end.back() + 1);
  return end;
}

absl::StatusOr<std::string> GetRow(rocksdb::DB& db, std::string_view key) {
  std::string value;
  const rocksdb::Status status = db.Get(UncachedRead(), key, &value);
  if (status.IsNotFound()) return NotFound("not found");
  RETURN_IF_ERROR(FromRocks(status));
  return value;
}

}  // namespace

rocksdb::ReadOptions UncachedRead() {
  rocksdb::ReadOptions options;
  options.fill_cache = false;
  return options;
}

absl::StatusOr<Database::Survey> Database::Inspect(const std::filesystem::path& directory,
                                                   const Tuning& tuning) {
  rocksdb::Env& env = *tuning.db.env;
  const std::filesystem::path path = directory / kDatabaseFolder;
  Survey survey{.witnessed = Witness::Read(env, directory / kWitnessFile)};
  if (env.FileExists(path / "CURRENT").IsNotFound()) return survey;

  rocksdb::Options options(tuning.db, tuning.rows);
  options.create_if_missing = false;
  ASSIGN_OR_RETURN(const auto db, OpenToRead(options, path));
  survey.recovered = db->GetLatestSequenceNumber();

  // A manifest that is cut short leaves a hole before the log, which the log's end does not show.
  options.wal_dir = directory;  // It has no logs.
  ASSIGN_OR_RETURN(const auto without_log, OpenToRead(options, path));
  const uint64_t flushed = Witness::Read(env, directory / kFlushWitnessFile);
  if (const uint64_t listed = without_log->GetLatestSequenceNumber(); listed < flushed) {
    survey.recovered = listed;
    survey.witnessed = std::max(survey.witnessed, flushed);
  }
  absl::StatusOr<std::string> label = GetRow(*db, kLabelKey);
  if (absl::IsNotFound(label.status())) return survey;
  ASSIGN_OR_RETURN(survey.label, std::move(label));
  return survey;
}

absl::StatusOr<std::unique_ptr<Database>> Database::Open(const std::filesystem::path& directory,
                                                         const Tuning& tuning) {
  auto database = std::make_unique<Database>();
  ASSIGN_OR_RETURN(database->witness_, Witness::Open(*tuning.db.env, directory / kWitnessFile));

  ASSIGN_OR_RETURN(auto witness, Witness::Open(*tuning.db.env, directory / kFlushWitnessFile));
  const auto flushes = std::make_shared<FlushWitness>(std::move(witness));
  rocksdb::DBOptions options = tuning.db;
  options.listeners = {flushes, std::make_shared<NoResuming>()};
  options.max_bgerror_resume_count = 0;
  database->env_ =
      rocksdb::NewCompositeEnv(std::make_shared<IngestGuard>(options.env->GetFileSystem()));
  options.env = database->env_.get();

  const std::vector<rocksdb::ColumnFamilyDescriptor> families = {
      {rocksdb::kDefaultColumnFamilyName, tuning.rows}, {"items", tuning.items}};
  // RocksDB would create it too, but logs an error first.
  RETURN_IF_ERROR(FromRocks(options.env->CreateDirIfMissing(directory / kDatabaseFolder)));
  std::vector<rocksdb::ColumnFamilyHandle*> handles;
  OpenedDb opened = nullptr;
  RETURN_IF_ERROR(FromRocks(
      rocksdb::DB::Open(options, directory / kDatabaseFolder, families, &handles, &opened)));
  database->db_ = std::unique_ptr<rocksdb::DB>(std::exchange(opened, nullptr));
  for (rocksdb::ColumnFamilyHandle* handle : handles) database->families_.emplace_back(handle);
  flushes->witness->Note(database->db_->GetLatestSequenceNumber());  // Opening flushes the log.
  return database;
}

absl::StatusOr<std::string> Database::Get(std::string_view key) const { return GetRow(*db_, key); }

absl::Status Database::Scan(std::string_view prefix, std::string_view from,
                            RowVisitor visit) const {
  const std::string end = PrefixEnd(prefix);
  const rocksdb::Slice upper_bound(end);
  rocksdb::ReadOptions options = UncachedRead();
  options.iterate_upper_bound = &upper_bound;
  const std::unique_ptr<rocksdb::Iterator> row(db_->NewIterator(options));
  for (row->Seek(from); row->Valid(); row->Next()) {
    RETURN_IF_ERROR(visit(row->key().ToStringView(), row->value().ToStringView()));
  }
  return FromRocks(row->status());
}

absl::Status Database::Put(std::string_view key, std::string_view value) {
  rocksdb::WriteBatch batch;
  RETURN_IF_ERROR(FromRocks(batch.Put(key, value)));
  return Commit(batch);
}

absl::Status Database::Delete(std::string_view key) {
  rocksdb::WriteBatch batch;
  RETURN_IF_ERROR(FromRocks(batch.Delete(key)));
  return Commit(batch);
}

absl::Status Database::DeleteRange(const std::string& first, const std::string& last) {
  rocksdb::WriteBatch batch;
  RETURN_IF_ERROR(FromRocks(batch.DeleteRange(first, Successor(last))));
  RETURN_IF_ERROR(Commit(batch));
  // Files that hold nothing else need not wait for a compaction.
  const rocksdb::Slice begin(first);
  const rocksdb::Slice end(last);
  WarnIfNotFreed(rocksdb::DeleteFilesInRange(db_.get(), db_->DefaultColumnFamily(), &begin, &end));
  return absl::OkStatus();
}

absl::Status Database::Commit(rocksdb::WriteBatch& batch) {
  RETURN_IF_ERROR(health());
  rocksdb::WriteOptions options;
  options.sync = true;
  // Even on a full disk the log may hold the whole batch, so only reopening settles the outcome.
  if (const rocksdb::Status status = db_->Write(options, &batch); !status.ok()) {
    return Fail(FromRocks(status));
  }
  // Every write is synced before it is numbered here, other threads' too.
  witness_->Note(db_->GetLatestSequenceNumber());
  return absl::OkStatus();
}

absl::Status Database::Fail(const absl::Status& cause) {
  const absl::MutexLock lock(&mu_);
  health_.Update(Unavailable("storage takes no more writes until the server restarts, after: ",
                             cause.message()));
  return health_;
}

absl::Status Database::health() const {
  const absl::MutexLock lock(&mu_);
  return health_;
}

}  // namespace stepwell::storage
