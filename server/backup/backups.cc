#include "server/backup/backups.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <future>
#include <optional>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/call_once.h"
#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/backup/archive.h"
#include "server/backup/backup_draft.h"
#include "server/backup/series.h"
#include "server/catalog/catalog.h"

namespace stepwell::server {
namespace {

// The pause after a failed backup, which doubles with each further failure.
constexpr absl::Duration kFirstRetry = absl::Seconds(1);
constexpr absl::Duration kLongestRetry = absl::Minutes(1);

absl::Status BackupsStopped() {
  return Unavailable("the server is stopping, or changing its role");
}

// Holds one model at a time, so that a slow store keeps only that model's files from being freed.
absl::Status AddModels(Catalog& catalog, BackupDraft& draft, const absl::Notification& stopped) {
  absl::Status damage;
  for (const std::shared_ptr<Model>& model : catalog.Models()) {
    if (stopped.HasBeenNotified()) return BackupsStopped();
    absl::StatusOr<HeldModel> held = model->Hold();
    if (absl::IsUnavailable(held.status()) && !model->deleted() &&
        model->Status().problem().empty()) {
      return Annotate(held.status(), "model ", Quoted(model->name()));
    }
    const absl::Status added = held.ok() ? draft.Add(model->id(), *held) : held.status();
    if (added.ok() || model->deleted()) continue;
    damage = Annotate(added, "model ", Quoted(model->name()));
    const bool quarantined = !held.ok() && !model->Status().problem().empty();
    if (!IsUnusable(added) && !quarantined) return damage;
    draft.CarryOver(model->id(), model->name(), added);
  }
  // A backup that had lost every model would still be the newest, and so the one to be restored.
  if (draft.has_models()) return absl::OkStatus();
  // Waiting does not end a quarantine, so clients must not retry.
  return absl::IsUnavailable(damage) ? InvalidArgument(damage.message()) : damage;
}

class CatalogBackups final : public Backups {
 public:
  CatalogBackups(Catalog& catalog, BackupOptions options, uint64_t series)
      : catalog_(catalog), options_(std::move(options)), series_(series) {}
  ~CatalogBackups() override { Stop(); }

  absl::Status Begin() {
    ASSIGN_OR_RETURN(auto store,
                     OpenObjectStore(options_.destination, options_.insecure, stopped_));
    archive_.emplace(std::move(store));
    thread_ = std::thread([this] { Run(); });
    return absl::OkStatus();
  }

  void Stop() override {
    absl::call_once(stop_once_, [this] {
      stopped_.Notify();
      {
        const absl::MutexLock lock(&mu_);
        Answer(std::exchange(requests_, {}), BackupsStopped());
        woken_.Signal();
      }
      if (thread_.joinable()) thread_.join();
    });
  }

  absl::StatusOr<v1::Backup> Create() override {
    absl::ReleasableMutexLock lock(&mu_);
    if (stopped_.HasBeenNotified()) return BackupsStopped();
    std::future<absl::StatusOr<v1::Backup>> answer = requests_.emplace_back().get_future();
    woken_.Signal();
    lock.Release();
    return answer.get();
  }

  absl::StatusOr<v1::ListBackupsResponse> List() override {
    const auto manifests = BlameStore(archive_->ListManifests());
    RETURN_IF_ERROR(Explain(manifests.status()));
    const auto summaries = BlameStore(archive_->Summarize(*manifests));
    RETURN_IF_ERROR(Explain(summaries.status()));
    v1::ListBackupsResponse response;
    for (const Archive::Summary& each : *summaries) *response.add_backups() = each.backup;
    std::ranges::stable_sort(*response.mutable_backups(), {}, &v1::Backup::created_unix_micros);
    return response;
  }

  v1::BackupStatus Status() const override {
    v1::BackupStatus status;
    status.set_destination(options_.destination);
    status.set_interval_seconds(absl::ToDoubleSeconds(options_.every));
    const absl::MutexLock lock(&mu_);
    if (last_) *status.mutable_last() = *last_;
    status.set_age_seconds(std::max(0.0, absl::ToDoubleSeconds(absl::Now() - current_at_)));
    status.set_problem(problem_);
    return status;
  }

 private:
  using Requests = std::vector<std::promise<absl::StatusOr<v1::Backup>>>;

  void Run() {
    absl::Time due = absl::InfinitePast();
    absl::Duration retry = kFirstRetry;
    bool surveyed = false;
    const bool automatic = options_.every > absl::ZeroDuration();
    const absl::Duration every = automatic ? options_.every : absl::InfiniteDuration();
    while (true) {
      Requests requests = AwaitWork(due);
      if (stopped_.HasBeenNotified()) return Answer(std::move(requests), BackupsStopped());
      absl::Time began = absl::Now();
      absl::Status status;
      if (requests.empty() && !surveyed) {
        // Look at the store first, so that a restarted server keeps to its schedule and reports a
        // bad store at once.
        status = Explain(Survey(began));
        NoteProblem(status);
        surveyed = status.ok();
      } else {
        surveyed = true;
        const absl::StatusOr<v1::Backup> taken = Take(/*asked=*/!requests.empty());
        status = Explain(taken.status());
        if (!status.ok()) NoteProblem(status);
        Answer(std::move(requests), status.ok() ? taken : status);
      }
      const bool retries = !status.ok() && (automatic || !surveyed);
      due = retries ? absl::Now() + std::min(retry, every) : began + every;
      retry = status.ok() ? kFirstRetry : std::min(2 * retry, kLongestRetry);
    }
  }

  Requests AwaitWork(absl::Time due) {
    const absl::MutexLock lock(&mu_);
    while (requests_.empty() && !stopped_.HasBeenNotified() && absl::Now() < due) {
      woken_.WaitWithDeadline(&mu_, due);
    }
    return std::exchange(requests_, {});
  }

  static void Answer(Requests requests, const absl::StatusOr<v1::Backup>& answer) {
    for (auto& request : requests) request.set_value(answer);
  }

  absl::Status Explain(const absl::Status& status) const {
    if (!status.ok() && stopped_.HasBeenNotified()) return BackupsStopped();
    return Annotate(status, "backups in ", Quoted(options_.destination));
  }

  void NoteProblem(const absl::Status& status) {
    const std::string problem(status.message());
    absl::ReleasableMutexLock lock(&mu_);
    const bool is_new = std::exchange(problem_, problem) != problem;
    lock.Release();
    if (is_new && !status.ok() && !stopped_.HasBeenNotified()) spdlog::warn("{}", problem);
  }

  // Gives `name` a time later than any other backup's, and returns the newest manifest of the
  // series. The manifest is empty if there is none, or if the newest cannot be used.
  absl::StatusOr<stored::BackupManifest> ReadNewest(BackupName& name) {
    ASSIGN_OR_RETURN(const Archive::Manifests series, BlameStore(ListOwnSeries(*archive_, name)));
    if (!known_) {
      known_.emplace();
      for (const auto& [each, bytes] : series) known_->insert(each);
    }
    if (!series.empty()) named_at_ = std::max(named_at_, series.rbegin()->first.unix_micros);
    name.unix_micros = named_at_ = std::max(named_at_ + 1, absl::ToUnixMicros(absl::Now()));
    if (series.empty()) return stored::BackupManifest();
    const auto& [newest, bytes] = *series.rbegin();
    absl::StatusOr<stored::BackupManifest> manifest = archive_->ReadManifest(newest, bytes);
    if (IsUnusable(manifest.status())) return stored::BackupManifest();
    RETURN_IF_ERROR(BlameStore(manifest.status()));
    const absl::MutexLock lock(&mu_);
    if (!last_) current_at_ = absl::FromUnixMicros(newest.unix_micros);
    last_ = DescribeBackup(newest, *manifest);
    return manifest;
  }

  // Reads the newest backup, and moves `began` back to the time when it was taken.
  absl::Status Survey(absl::Time& began) {
    BackupName name{series_, catalog_.context().volume.term()};
    RETURN_IF_ERROR(ReadNewest(name).status());
    const absl::MutexLock lock(&mu_);
    began = std::min(began, current_at_);
    return absl::OkStatus();
  }

  // Takes a backup. If nothing has changed and no client `asked` for one, it takes none and returns
  // an empty Backup.
  absl::StatusOr<v1::Backup> Take(bool asked) {
    Context& context = catalog_.context();
    const absl::Time began = absl::Now();
    BackupName name{series_, context.volume.term()};
    ASSIGN_OR_RETURN(stored::BackupManifest previous, ReadNewest(name));
    ASSIGN_OR_RETURN(const ObjectStore::Listing objects,
                     BlameStore(archive_->ListObjects(series_)));
    BackupDraft draft(*archive_, name, std::move(previous), objects);
    absl::Cleanup discard = [&] { draft.Discard(); };
    RETURN_IF_ERROR(AddModels(catalog_, draft, stopped_));

    // The label is read last, so that it covers every generation and epoch in the records.
    const stored::BackupManifest manifest = draft.Manifest(context.volume.label());
    if (!asked && draft.IsAsPrevious()) {
      const absl::MutexLock lock(&mu_);
      if (manifest.problem().empty()) current_at_ = began;
      problem_.clear();
      return v1::Backup();
    }
    if (ShardsOf(manifest) != context.options.shards()) {
      return Unavailable("not every shard has joined the cluster yet");
    }
    std::move(discard).Cancel();  // Even a write that fails may leave the manifest there.
    known_->insert(name);
    ASSIGN_OR_RETURN(Archive::Manifests series,
                     BlameStore(CommitBackup(*archive_, name, manifest)));
    v1::Backup backup = DescribeBackup(name, manifest);
    spdlog::info("took backup {}, and uploaded {} of its {}", backup.name(),
                 FormatBytes(backup.uploaded_bytes()), FormatBytes(backup.bytes()));
    if (!backup.problem().empty()) spdlog::warn("backup {}: {}", backup.name(), backup.problem());
    {
      const absl::MutexLock lock(&mu_);
      last_ = backup;
      current_at_ = began;
    }

    const absl::Status removed = Tidy(std::move(series));
    NoteProblem(
        Explain(Annotate(removed, "the backup is complete, but old ones were not removed")));
    return backup;
  }

  // Removes old backups, if this server is sure to be the only one that adds to the series.
  absl::Status Tidy(Archive::Manifests series) {
    for (const auto& [name, bytes] : series) {
      if (name.term != series.rbegin()->first.term || known_->contains(name)) continue;
      return InvalidArgument("another server took backup ", name.ToString(), ", so one of the two ",
                             "runs on a clone of the other's disk; give each its own --backup-to");
    }
    known_->erase(known_->begin(), known_->lower_bound(series.begin()->first));
    RETURN_IF_ERROR(catalog_.context().Confirm());
    return BlameStore(RemoveOldBackups(*archive_, std::move(series), options_.keep));
  }

  Catalog& catalog_;
  const BackupOptions options_;
  const uint64_t series_;
  absl::Notification stopped_;
  absl::once_flag stop_once_;
  std::optional<Archive> archive_;  // Set before the thread starts.

  // Only `thread_` uses these.
  int64_t named_at_ = 0;  // The latest time in a backup's name.
  // The backups that the series had when it was first listed, and those that this server took
  // since.
  std::optional<std::set<BackupName>> known_;

  mutable absl::Mutex mu_;
  absl::CondVar woken_;
  Requests requests_ ABSL_GUARDED_BY(mu_);  // Calls to Create that wait for the next backup.
  std::optional<v1::Backup> last_ ABSL_GUARDED_BY(mu_);
  // The latest time at which `last_` is known to have had every change.
  absl::Time current_at_ ABSL_GUARDED_BY(mu_) = absl::Now();
  std::string problem_ ABSL_GUARDED_BY(mu_);

  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backups>> Backups::Start(Catalog& catalog,
                                                        const BackupOptions& options,
                                                        uint64_t series) {
  if (options.destination.empty()) return InvalidArgument("backups need --backup-to");
  if (options.keep < 1) return InvalidArgument("--keep-backups must be at least 1");
  if (options.every < absl::ZeroDuration()) return InvalidArgument("--backup-every is negative");
  auto backups = std::make_unique<CatalogBackups>(catalog, options, series);
  RETURN_IF_ERROR(Annotate(backups->Begin(), "--backup-to"));
  return backups;
}

}  // namespace stepwell::server
