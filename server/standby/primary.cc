#include "server/standby/primary.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace stepwell::server {
namespace {

// A standby is awaited after this many passes over the volume, even if training has outrun each.
constexpr int kMostFreePasses = 3;
constexpr int kMostTriesAtTheArbiter = 5;

// For a server that answers while its disk does not. One large write may rightly take long.
absl::Duration LongestStall(const CopyOptions& options) {
  return std::max(12 * options.lease, absl::Seconds(10));
}

}  // namespace

struct Primary::Standby {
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

  const uint64_t id;
  const std::string address;
  Shipper shipper;

  // It goes through these in order.
  std::atomic<bool> awaited = false;   // Commits wait for it.
  std::atomic<bool> listed = false;    // It has them all, and the arbiter may have it as in sync.
  std::atomic<bool> recorded = false;  // The arbiter does.
  std::atomic<bool> failed = false;
  int passes = 0;                       // For `catch_up`.
  bool whole = false;                   // For `catch_up`: it has made a pass since `awaited`.
  v1::ReplicationStatus::Copy figures;  // Under the primary's lock.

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
    return End(group.id() == 0 ? "the arbiter has lost its record" : "another has taken over");
  }
  Standbys dropped;
  bool stale = false;
  {
    const absl::MutexLock lock(&mu_);
    if (!ending_.ok()) return;
    dropped.swap(dropped_);
    for (const peer::Group::Copy& copy : group.copies()) {
      stale |= spent_.contains(copy.id());
      const auto is_it = [&](const auto& standby) { return standby->id == copy.id(); };
      if (copy.in_sync() || spent_.contains(copy.id()) || std::ranges::any_of(standbys_, is_it)) {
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
    if (!standby->awaited) continue;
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
    return standby.listed ? standby.shipper.Ping(options_.lease / 2).status() : absl::OkStatus();
  });
}

void Primary::Watch(Standby& standby) {
  if (standby.failed) return;
  if (standby.recorded && context_.volume.stalled_for() > LongestStall(options_)) {
    return End("its disk has stopped");
  }
  absl::StatusOr<v1::ReplicationStatus::Copy> figures = standby.shipper.Ping(options_.lease / 2);
  if (standby.shipper.stalled_for() > LongestStall(options_))
    figures = Unavailable("it takes nothing in");
  if (!figures.ok()) return Drop(standby, figures.status()).IgnoreError();
  // The logs keep what it has yet to be sent, which must not fill the disk.
  if (!standby.awaited && context_.disk.IsShort()) standby.awaited = true;
  const absl::MutexLock lock(&mu_);
  standby.figures = *std::move(figures);
  standby.watch.RingWithin(options_.lease / 10);
}

void Primary::CatchUp(Standby& standby) {
  if (standby.recorded || standby.failed) return;
  if (!standby.whole) {
    const bool awaited = standby.awaited;
    const absl::Time start = context_.options.clock();
    if (const absl::Status copied = standby.shipper.CopyAll(); !copied.ok()) {
      return Drop(standby, copied).IgnoreError();
    }
    const bool quick = context_.options.clock() - start < absl::Seconds(1);
    if (++standby.passes == kMostFreePasses || quick) standby.awaited = true;
    standby.whole = awaited;
    return standby.catch_up.RingWithin(absl::ZeroDuration());
  }
  const Turnstile::Turn turn(record_);
  if (standby.failed) return;
  standby.listed = true;
  if (!Record(standbys()).ok()) return standby.catch_up.RingWithin(options_.lease / 10);
  spdlog::info("the standby at {} is in sync", Quoted(standby.address));
  const absl::MutexLock lock(&mu_);
  problem_.clear();
}

absl::Status Primary::Drop(Standby& standby, const absl::Status& why) {
  standby.failed = true;
  standby.shipper.Cancel();
  if (why.code() == Fenced.code) End("another has taken over");
  // The standby has the sound copy then, and must stay on the list to take over.
  if (absl::IsDataLoss(why) && standby.recorded) End(std::string(why.message()));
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
    spent_.insert(standby.id);
    if (std::exchange(problem_, problem) != problem) spdlog::warn("{}", problem);
  }
  if (standby.listed) {
    const auto recorded = [](const auto& each) { return each->recorded.load(); };
    // It stays on the arbiter's list then, since it has all that was acknowledged.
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

// It swaps until a swap is known to have succeeded, even if the record already looks right. Only
// that keeps an earlier swap, whose outcome is unknown, from taking effect later.
absl::Status Primary::Record(const Standbys& kept) {
  Standbys listed = kept;
  std::erase_if(listed, [](const auto& standby) { return !standby->listed; });
  const bool enough = 1 + std::ssize(listed) >= options_.min_copies;
  const auto attempt = [&]() -> absl::Status {
    RETURN_IF_ERROR(ending());
    ASSIGN_OR_RETURN(GroupRecords::Reading reading, groups_.Read());
    if (reading.group.id() != group_ || reading.group.term() != term_) {
      End("another has taken over");
      return ending();
    }
    absl::ReleasableMutexLock lock(&mu_);
    for (peer::Group::Copy& copy : std::exchange(*reading.group.mutable_copies(), {})) {
      const auto is_it = [&](const auto& standby) { return standby->id == copy.id(); };
      // Those of an earlier term are in sync for as long as this one has committed nothing.
      const bool outdated = spent_.contains(copy.id()) || (copy.in_sync() && enough);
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
  for (const auto& standby : listed) standby->recorded = true;
  if (enough && !enough_.exchange(true)) wake_();
  return absl::OkStatus();
}

void Primary::Describe(v1::ReplicationStatus& status) const {
  const absl::MutexLock lock(&mu_);
  for (const auto& standby : standbys_) {
    v1::ReplicationStatus::Copy& copy = *status.add_copies() = standby->figures;
    copy.set_address(standby->address);
    copy.set_role(standby->recorded && !standby->failed ? v1::ReplicationStatus::ROLE_IN_SYNC
                                                        : v1::ReplicationStatus::ROLE_CATCHING_UP);
  }
  if (status.problem().empty()) status.set_problem(problem_);
  if (!status.problem().empty() || enough_) return;
  status.set_problem(absl::StrCat("it waits for ", options_.min_copies,
                                  " copies to be in sync, as --min-copies asks"));
}

}  // namespace stepwell::server
