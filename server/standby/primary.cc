#include "server/standby/primary.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace stepwell::server {
namespace {

// After this many passes over the volume, commits wait for a standby even if it has not kept up.
constexpr int kMostFreePasses = 3;
constexpr int kMostTriesAtTheArbiter = 5;
constexpr const char* kTakenOver = "another copy has taken over";

// How long a disk may hang, while its server still answers, before that copy is given up. It is
// generous because one large write can be slow.
absl::Duration LongestStall(const CopyOptions& options) {
  return std::max(12 * options.lease, absl::Seconds(10));
}

}  // namespace

struct Primary::Standby {
  // A standby goes through these stages in order, and never goes back.
  enum class Stage : uint8_t {
    kCopying,   // Commits go on without it.
    kAwaited,   // Commits wait for it.
    kListed,    // It has every commit, and the arbiter's record may list it as in sync.
    kRecorded,  // The record is known to list it.
  };

  Standby(Primary& primary, const peer::Group::Copy& copy)
      : id(copy.id()),
        address(copy.address()),
        shipper(primary.context_.volume, primary.dial_(address), primary.term_, id),
        watch(primary.scheduler_, Scheduler::Lane::kLogs,
              [&primary, this] { primary.Watch(*this); }),
        catch_up(primary.scheduler_, Scheduler::Lane::kRecovery,
                 [&primary, this] { primary.CatchUp(*this); }) {}

  void StopAlarms() {
    watch.Stop();
    catch_up.Stop();
  }

  bool awaited() const { return stage >= Stage::kAwaited; }
  bool listed() const { return stage >= Stage::kListed; }
  bool recorded() const { return stage >= Stage::kRecorded; }

  // Does nothing if the standby is already at `next` or beyond.
  void AdvanceTo(Stage next) {
    Stage now = stage;
    while (now < next && !stage.compare_exchange_weak(now, next)) {
    }
  }

  const uint64_t id;
  const std::string address;
  Shipper shipper;

  std::atomic<Stage> stage = Stage::kCopying;
  std::atomic<bool> failed = false;     // It keeps the stage at which it failed.
  v1::ReplicationStatus::Copy figures;  // Guarded by the primary's lock.

  // Only `catch_up` uses these.
  int passes = 0;
  bool whole = false;  // Whether a pass that began after kAwaited has ended.

  Alarm watch;
  Alarm catch_up;
};

Primary::Primary(Context& context, const CopyOptions& options, GroupRecords& groups, Dial dial,
                 const peer::Group& group, std::function<void()> wake)
    : context_(context),
      options_(options),
      groups_(groups),
      dial_(std::move(dial)),
      wake_(std::move(wake)),
      group_(group.id()),
      term_(group.term()),
      id_(group.primary()),
      scheduler_(context.options.manual),
      enough_(options.min_copies == 1) {}

Primary::~Primary() {
  End("it is stopping");
  absl::ReleasableMutexLock lock(&mu_);
  Standbys all = standbys_;
  all.insert(all.end(), dropped_.begin(), dropped_.end());
  lock.Release();
  for (const auto& standby : all) standby->StopAlarms();
}

Primary::Standbys Primary::standbys() const {
  const absl::MutexLock lock(&mu_);
  return standbys_;
}

absl::Status Primary::ending() const {
  const absl::MutexLock lock(&mu_);
  return ending_;
}

void Primary::End(const std::string& why) {
  {
    const absl::MutexLock lock(&mu_);
    if (!ending_.ok()) return;
    ending_ = Unavailable("this server is no longer the primary: ", why);
    for (const auto& standby : standbys_) standby->shipper.Cancel();
  }
  spdlog::info("term {} is over: {}", term_, why);
  wake_();
}

void Primary::Tick(const peer::Group& group) {
  if (group.id() != group_ || group.term() != term_) {
    return End(group.id() == 0 ? "the arbiter has lost its record" : kTakenOver);
  }
  Standbys dropped;
  bool stale = false;
  {
    const absl::MutexLock lock(&mu_);
    if (!ending_.ok()) return;
    dropped.swap(dropped_);
    for (const peer::Group::Copy& copy : group.copies()) {
      stale |= dropped_ids_.contains(copy.id());
      const auto is_it = [&](const auto& standby) { return standby->id == copy.id(); };
      if (copy.in_sync() || dropped_ids_.contains(copy.id()) ||
          std::ranges::any_of(standbys_, is_it)) {
        continue;
      }
      Standby& standby = *standbys_.emplace_back(std::make_shared<Standby>(*this, copy));
      standby.watch.RingWithin(absl::ZeroDuration());
      standby.catch_up.RingWithin(absl::ZeroDuration());
    }
  }
  for (const auto& standby : dropped) standby->StopAlarms();
  if (stale) {
    const Turnstile::Turn turn(record_);
    Record(standbys()).IgnoreError();  // The next Tick tries again.
  }
  if (!context_.options.manual) return;
  for (const auto& standby : standbys()) {
    Watch(*standby);
    CatchUp(*standby);
  }
}

absl::Status Primary::OnEach(absl::FunctionRef<absl::Status(Standby&)> send) {
  RETURN_IF_ERROR(ending());
  for (const auto& standby : standbys()) {
    if (!standby->awaited()) continue;
    const absl::Status sent = standby->failed ? Unavailable("it has failed") : send(*standby);
    if (!sent.ok()) RETURN_IF_ERROR(Drop(*standby, sent));
  }
  return absl::OkStatus();
}

absl::Status Primary::CopyLabel() {
  return OnEach([](Standby& standby) { return standby.shipper.CopyLabel(); });
}

absl::Status Primary::CopyFolder(storage::ModelFolder& folder, peer::Tidying tidying) {
  return OnEach([&](Standby& standby) { return standby.shipper.CopyFolder(folder, tidying); });
}

absl::Status Primary::CopyRecord(storage::ModelFolder& folder, const std::string& key) {
  return OnEach([&](Standby& standby) { return standby.shipper.CopyRecord(folder, key); });
}

absl::Status Primary::CopyLog(storage::ModelFolder& folder, uint64_t timeline,
                              const std::shared_ptr<storage::Log>& log) {
  return OnEach([&](Standby& standby) { return standby.shipper.CopyLog(folder, timeline, log); });
}

absl::Status Primary::Confirm() {
  return OnEach([&](Standby& standby) {
    return standby.listed() ? standby.shipper.Ping(options_.lease / 2).status() : absl::OkStatus();
  });
}

void Primary::Watch(Standby& standby) {
  if (standby.failed) return;
  if (standby.recorded() && context_.volume.stalled_for() > LongestStall(options_)) {
    return End("its disk has stopped responding");
  }
  absl::StatusOr<v1::ReplicationStatus::Copy> figures = standby.shipper.Ping(options_.lease / 2);
  if (standby.shipper.stalled_for() > LongestStall(options_)) {
    figures = Unavailable("it has stopped accepting data");
  }
  if (!figures.ok()) return Drop(standby, figures.status()).IgnoreError();
  // The logs keep every frame that the standby has yet to get, and that must not fill the disk.
  if (!standby.awaited() && context_.disk.IsShort()) standby.AdvanceTo(Standby::Stage::kAwaited);
  const absl::MutexLock lock(&mu_);
  standby.figures = *std::move(figures);
  standby.watch.RingWithin(options_.lease / 10);
}

void Primary::CatchUp(Standby& standby) {
  if (standby.recorded() || standby.failed) return;
  if (!standby.whole) {
    const bool awaited = standby.awaited();
    const absl::Time start = context_.options.clock();
    if (const absl::Status copied = standby.shipper.CopyAll(); !copied.ok()) {
      return Drop(standby, copied).IgnoreError();
    }
    const bool quick = context_.options.clock() - start < absl::Seconds(1);
    if (++standby.passes == kMostFreePasses || quick) standby.AdvanceTo(Standby::Stage::kAwaited);
    standby.whole = awaited;
    return standby.catch_up.RingWithin(absl::ZeroDuration());
  }
  const Turnstile::Turn turn(record_);
  if (standby.failed) return;
  standby.AdvanceTo(Standby::Stage::kListed);
  if (!Record(standbys()).ok()) return standby.catch_up.RingWithin(options_.lease / 10);
  spdlog::info("the standby at {} is in sync", Quoted(standby.address));
  const absl::MutexLock lock(&mu_);
  problem_.clear();
}

absl::Status Primary::Drop(Standby& standby, const absl::Status& why) {
  standby.failed = true;
  standby.shipper.Cancel();
  if (why.code() == Fenced.code) End(kTakenOver);
  // DataLoss is damage on this server. The standby has the good files, so it must stay in the
  // record and take over.
  if (absl::IsDataLoss(why) && standby.recorded()) End(std::string(why.message()));
  const Turnstile::Turn turn(record_);
  RETURN_IF_ERROR(ending());
  Standbys kept = standbys();
  const auto place = std::ranges::find(kept, &standby, &std::shared_ptr<Standby>::get);
  if (place == kept.end()) return absl::OkStatus();
  const std::shared_ptr<Standby> leaving = *place;
  kept.erase(place);
  const std::string problem =
      absl::StrCat("the standby at ", Quoted(standby.address), " failed: ", why.message());
  {
    const absl::MutexLock lock(&mu_);
    dropped_ids_.insert(standby.id);
    if (std::exchange(problem_, problem) != problem) spdlog::warn("{}", problem);
  }
  if (standby.listed()) {
    const auto recorded = [](const auto& each) { return each->recorded(); };
    // If the term ends here the standby stays in the record, since it has every acknowledged
    // change.
    if (enough_ && 1 + std::ranges::count_if(kept, recorded) < options_.min_copies) {
      End("fewer than --min-copies are in sync");
    } else if (const absl::Status removed = Record(kept); !removed.ok()) {
      End(absl::StrCat("a standby's failure cannot be recorded: ", removed.message()));
    }
    RETURN_IF_ERROR(ending());
  }
  const absl::MutexLock lock(&mu_);
  std::erase(standbys_, leaving);
  dropped_.push_back(leaving);
  return absl::OkStatus();
}

// It swaps even if the record already looks right. An earlier swap may have timed out, and only a
// successful swap keeps that one from taking effect later.
absl::Status Primary::Record(const Standbys& kept) {
  Standbys listed = kept;
  std::erase_if(listed, [](const auto& standby) { return !standby->listed(); });
  const bool enough = 1 + std::ssize(listed) >= options_.min_copies;
  const auto attempt = [&]() -> absl::Status {
    RETURN_IF_ERROR(ending());
    ASSIGN_OR_RETURN(GroupRecords::Reading reading, groups_.Read());
    if (reading.group.id() != group_ || reading.group.term() != term_) {
      End(kTakenOver);
      return ending();
    }
    absl::ReleasableMutexLock lock(&mu_);
    for (peer::Group::Copy& copy : std::exchange(*reading.group.mutable_copies(), {})) {
      const auto is_it = [&](const auto& standby) { return standby->id == copy.id(); };
      // Copies from an earlier term are in sync only until this term has enough copies to commit.
      const bool outdated = dropped_ids_.contains(copy.id()) || (copy.in_sync() && enough);
      if (copy.id() == id_ || (!outdated && std::ranges::none_of(listed, is_it))) {
        *reading.group.add_copies() = std::move(copy);
      }
    }
    lock.Release();
    for (const auto& standby : listed) {
      peer::Group::Copy& copy = *reading.group.add_copies();
      copy.set_id(standby->id);
      copy.set_address(standby->address);
      copy.set_in_sync(true);
    }
    return groups_.Swap(std::move(reading));
  };
  absl::Status status = attempt();
  for (int tries = 1; !status.ok() && tries < kMostTriesAtTheArbiter; ++tries) status = attempt();
  RETURN_IF_ERROR(status);
  for (const auto& standby : listed) standby->AdvanceTo(Standby::Stage::kRecorded);
  if (enough && !enough_.exchange(true)) wake_();
  return absl::OkStatus();
}

void Primary::Describe(v1::ReplicationStatus& status) const {
  const absl::MutexLock lock(&mu_);
  for (const auto& standby : standbys_) {
    v1::ReplicationStatus::Copy& copy = *status.add_copies() = standby->figures;
    copy.set_address(standby->address);
    copy.set_role(standby->recorded() && !standby->failed
                      ? v1::ReplicationStatus::ROLE_IN_SYNC
                      : v1::ReplicationStatus::ROLE_CATCHING_UP);
  }
  if (status.problem().empty()) status.set_problem(problem_);
  if (!status.problem().empty() || enough_) return;
  status.set_problem(absl::StrCat("it waits for ", options_.min_copies,
                                  " copies to be in sync, as --min-copies asks"));
}

}  // namespace stepwell::server
