#include "server/standby/copy.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/memory/memory.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/error_detail.h"
#include "server/commit/membership.h"
#include "storage/format_version.h"

namespace stepwell::server {
namespace {

using Role = v1::ReplicationStatus;

constexpr absl::Duration kLongestRest = absl::Milliseconds(250);

// Releases that differ only in their last number store and compute alike, so their servers may be
// copies of one shard.
std::string CompatibleRelease() {
  const std::string_view version = STEPWELL_VERSION;
  return absl::StrCat(std::string(version.substr(0, version.rfind('.'))), " with format ",
                      storage::kFormatVersion);
}

std::string HowToForce(uint64_t term) {
  return absl::StrCat("start the copy with the latest data with --force-primary ", term);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Copy>> Copy::Start(storage::Volume& volume, ModelOptions models,
                                                  Observer& observer, CopyOptions options,
                                                  Arbiter& arbiter, Dial dial) {
  RETURN_IF_ERROR(CheckVolumeFits(volume, models));
  ASSIGN_OR_RETURN(stored::CopyLabel label, volume.ReadCopyLabel());
  if (label.id() != 0 && label.born_unix_nanos() != options.born) {
    spdlog::warn("the data directory was restored from a copy of its files, so it must catch up");
    label.clear_id();
  }
  label.set_born_unix_nanos(options.born);
  return absl::WrapUnique(new Copy(volume, std::move(models), observer, std::move(options), arbiter,
                                   std::move(dial), label));
}

Copy::Copy(storage::Volume& volume, ModelOptions models, Observer& observer, CopyOptions options,
           Arbiter& arbiter, Dial dial, const stored::CopyLabel& label)
    : options_(std::move(options)),
      dial_(std::move(dial)),
      context_([&] {
        models.copies = this;
        return std::make_shared<Context>(volume, models, observer);
      }()),
      groups_(arbiter, context_->options),
      fence_(*context_, label, [this] { Wake(); }) {}

// The primary's threads call Wake, so they must end before the members that Wake uses are
// destroyed.
Copy::~Copy() { primary_.reset(); }

void Copy::Advertise(std::string address) {
  const absl::MutexLock lock(&mu_);
  address_ = std::move(address);
}

void Copy::Wake() {
  const absl::MutexLock lock(&mu_);
  woken_ = true;
}

void Copy::Rest() {
  const absl::MutexLock lock(&mu_);
  mu_.AwaitWithTimeout(absl::Condition(&woken_), std::min(options_.lease / 10, kLongestRest));
  woken_ = false;
}

void Copy::SetProblem(const std::string& problem) {
  const absl::MutexLock lock(&mu_);
  if (std::exchange(problem_, problem) != problem && !problem.empty()) spdlog::warn("{}", problem);
}

Copy::Stage Copy::stage() const {
  const Primary* const own = primary();
  if (!context_->volume.health().ok() || (own != nullptr && !own->ending().ok())) {
    return Stage::kEnded;
  }
  return own != nullptr && own->has_enough_copies() ? Stage::kServing : Stage::kStandby;
}

absl::Status Copy::Tick() {
  absl::StatusOr<GroupRecords::Reading> reading = groups_.Read();
  if (!reading.ok()) {
    // Once a read has succeeded, a refusal may only mean that the credentials are being renewed.
    if (!has_read_ && !absl::IsUnavailable(reading.status())) return reading.status();
    SetProblem(std::string(reading.status().message()));
    return absl::OkStatus();
  }
  has_read_ = true;
  if (!primary_) {
    RETURN_IF_ERROR(StandBy(*std::move(reading)));
  } else {
    SetProblem("");
    primary_->Tick(reading->group);
  }
  groups_.Refresh();
  return absl::OkStatus();
}

absl::Status Copy::StandBy(GroupRecords::Reading reading) {
  const peer::Group& group = reading.group;
  const Fence::State state = fence_.state();
  const stored::CopyLabel& label = state.label;
  const uint64_t latest = group.id() == 0 ? label.term() : group.term();
  if (group.id() == 0 && label.term() == 0) return FoundGroup(std::move(reading));
  const bool forced = options_.force_primary == latest;
  const bool newcomer = label.group() != group.id() && label.term() == 0;
  if (forced || newcomer) {
    const absl::StatusOr<bool> has_data = HasData();
    if (!has_data.ok()) {
      SetProblem(std::string(has_data.status().message()));
      return absl::OkStatus();
    }
    if (*has_data && forced) return FoundGroup(std::move(reading));
    if (*has_data) {
      return InvalidArgument(
          groups_.Describe(), " is the record of other servers, and this data directory has data ",
          "of its own; give --arbiter a new key, or empty the directory to make it a standby. If ",
          "those servers are gone for good, ", HowToForce(latest));
    }
  }
  RETURN_IF_ERROR(CheckBelongs(group, label));

  const absl::Time now = context_->options.clock();
  if (std::exchange(seen_term_, group.term()) != group.term()) {
    seen_at_ = now;
    claim_at_.reset();
  }
  const bool in_sync = RoleIn(group, label.id()) != Role::ROLE_CATCHING_UP;
  if (in_sync && IsTimeToClaim(group, state)) return Claim(std::move(reading));
  if (group.release() != CompatibleRelease()) {
    if (in_sync) return absl::OkStatus();
    return InvalidArgument("the primary in ", groups_.Describe(), " runs release ",
                           Quoted(group.release()), ", not ", CompatibleRelease(),
                           "; run the same release on every server");
  }
  SetProblem(in_sync || now < std::max(seen_at_, state.heard_at) + options_.lease
                 ? ""
                 : absl::StrCat("the primary at ", Quoted(PrimaryAddress(group)),
                                " is silent, and this copy is not in sync; if every copy that was ",
                                "in sync is gone for good, ", HowToForce(latest)));
  const bool asked = offer_.term() == group.term() && FindCopy(group, offer_.id()) != nullptr;
  const bool too_soon = offer_.term() == group.term() && now < offered_at_ + options_.lease / 2;
  if (!asked && !too_soon && group.primary() != label.id()) Join(std::move(reading));
  return absl::OkStatus();
}

absl::Status Copy::CheckBelongs(const peer::Group& group, const stored::CopyLabel& label) const {
  const std::string where = groups_.Describe();
  if (group.id() == 0) {
    return InvalidArgument("there is no record at ", where, ", but this data directory belongs to ",
                           "one; check --arbiter and --shard. If the arbiter has lost the record, ",
                           HowToForce(label.term()));
  }
  if (label.term() > 0 && label.group() != group.id()) {
    return InvalidArgument(where, " is not the record that this data directory belongs to; check ",
                           "--arbiter, --shard and --data-dir, or empty the directory to make it ",
                           "a standby");
  }
  if (label.term() > group.term()) {
    return StateLost(where, " is older than this data directory; if the arbiter was restored from ",
                     "a backup, ", HowToForce(group.term()));
  }
  if (group.shards() == context_->options.shards()) return absl::OkStatus();
  return InvalidArgument(where, " is the record of one of ", group.shards(), " shards, not ",
                         context_->options.shards(), "; check --arbiter and --cluster");
}

absl::StatusOr<bool> Copy::HasData() const {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> models, context_->volume.ListModels());
  return !models.empty() || context_->volume.label().has_membership();
}

bool Copy::IsTimeToClaim(const peer::Group& group, const Fence::State& state) {
  const absl::Time now = context_->options.clock();
  if (group.primary() != state.label.id()) {
    const bool asked = state.asked_to_take_over && state.label.term() == group.term();
    return asked || now >= std::max(seen_at_, state.heard_at) + options_.lease;
  }
  // The record names this copy as the primary, so it has restarted or its term has ended. A standby
  // is the better successor: it has the models in memory, and its disk cannot have been replaced.
  if (!claim_at_) claim_at_ = AskForSuccessor(group) ? now + options_.lease : now;
  return now >= *claim_at_;
}

bool Copy::AskForSuccessor(const peer::Group& group) {
  peer::Parcel parcel;
  parcel.set_term(group.term());
  parcel.mutable_take_over();
  return std::ranges::any_of(group.copies(), [&](const peer::Group::Copy& copy) {
    parcel.set_copy(copy.id());
    return RoleIn(group, copy.id()) == Role::ROLE_IN_SYNC &&
           dial_(copy.address())->Ask(parcel, options_.lease / 2).ok();
  });
}

void Copy::HandOver() {
  if (!primary_) return;
  primary_->End("it is handing over");
  const peer::Group group = groups_.Known(context_->options.shard);
  if (group.term() == primary_->term()) AskForSuccessor(group);
}

// The label is stored first, so that after a crash that follows the swap, this copy finds its own
// id in the record.
absl::Status Copy::FoundGroup(GroupRecords::Reading reading) {
  stored::CopyLabel label = fence_.Withdraw();
  if (label.term() > 0 || label.id() == 0) {
    label.set_group(options_.new_id());
    label.set_id(options_.new_id());
    if (!fence_.Relabel(label).ok()) return absl::OkStatus();
  }
  peer::Group& group = reading.group;
  group.set_id(label.group());
  group.set_shards(context_->options.shards());
  group.set_term(std::max(group.term(), label.term()));
  group.clear_copies();
  peer::Group::Copy& own = *group.add_copies();
  own.set_id(label.id());
  own.set_in_sync(true);
  return Claim(std::move(reading));
}

// A swap that timed out may still take effect. A later Tick then finds this copy recorded as the
// primary, and claims again.
absl::Status Copy::Claim(GroupRecords::Reading reading) {
  peer::Group& group = reading.group;
  const stored::CopyLabel label = fence_.Withdraw();
  const uint64_t id = label.id();
  offer_.Clear();
  if (RoleIn(group, id) == Role::ROLE_CATCHING_UP) return absl::OkStatus();
  // Test the disk first. A copy that cannot write would only keep a healthy one from taking over.
  if (const absl::Status written = context_->volume.WriteCopyLabel(label); !written.ok()) {
    SetProblem(std::string(written.message()));
    return absl::OkStatus();
  }
  group.set_term(group.term() + 1);
  group.set_primary(id);
  group.set_release(CompatibleRelease());
  for (peer::Group::Copy& copy : std::exchange(*group.mutable_copies(), {})) {
    // The other copies are in sync only until this one commits. Under --min-copies 1 it may commit
    // at once, so they leave the record now.
    if (copy.id() != id && (!copy.in_sync() || options_.min_copies == 1)) continue;
    if (const absl::MutexLock lock(&mu_); copy.id() == id) copy.set_address(address_);
    *group.add_copies() = std::move(copy);
  }
  if (const absl::Status swapped = groups_.Swap(reading); !swapped.ok()) {
    if (!absl::IsAborted(swapped)) SetProblem(std::string(swapped.message()));
    return absl::OkStatus();
  }
  if (!fence_.Promote(group.term()).ok()) return absl::OkStatus();
  for (uint32_t shard = 0; shard < context_->options.shards(); ++shard) groups_.Doubt(shard);
  SetProblem("");
  spdlog::info("this server is the primary of term {}", group.term());
  primary_ =
      std::make_unique<Primary>(*context_, options_, groups_, dial_, group, [this] { Wake(); });
  context_->volume.MirrorTo(*primary_, group.term());
  promoted_ = true;
  return absl::OkStatus();
}

void Copy::Join(GroupRecords::Reading reading) {
  peer::Group& group = reading.group;
  offer_.set_group(group.id());
  offer_.set_id(options_.new_id());
  offer_.set_term(group.term());
  offer_.set_born_unix_nanos(options_.born);
  fence_.Offer(offer_);
  absl::ReleasableMutexLock lock(&mu_);
  const std::string address = address_;
  lock.Release();
  for (peer::Group::Copy& copy : std::exchange(*group.mutable_copies(), {})) {
    if (copy.in_sync() || copy.address() != address) *group.add_copies() = std::move(copy);
  }
  peer::Group::Copy& own = *group.add_copies();
  own.set_id(offer_.id());
  own.set_address(address);
  const absl::Status swapped = groups_.Swap(reading);
  if (absl::IsAborted(swapped)) return;
  offered_at_ = context_->options.clock();
  if (!swapped.ok()) return SetProblem(std::string(swapped.message()));
  spdlog::info("this server is a standby of {} in term {}", Quoted(PrimaryAddress(group)),
               group.term());
}

bool Copy::in_service() const {
  if (primary() != nullptr) return stage() == Stage::kServing;
  const Fence::State state = fence_.state();
  return state.following &&
         RoleIn(groups_.Known(context_->options.shard), state.label.id()) == Role::ROLE_IN_SYNC;
}

bool Copy::has_standby_in_sync() const {
  return primary() != nullptr && CopiesInSync(Status()) > 1;
}

absl::Status Copy::Switchover(uint64_t term) {
  if (stage() != Stage::kServing) return NotPrimary();
  if (term != primary()->term()) return absl::OkStatus();
  if (!switchover_ && !has_standby_in_sync()) {
    return InvalidArgument("no standby is in sync to take over; start one, or let it catch up");
  }
  switchover_ = true;
  Wake();
  return absl::OkStatus();
}

absl::Status Copy::NotPrimary() const {
  const std::string problem = Status().problem();
  const std::string known = PrimaryOf(context_->options.shard);
  const std::string hint = primary() != nullptr || known.empty() ? "" : "; try " + Quoted(known);
  return WithDetail(Unavailable("this server is not serving as the primary",
                                problem.empty() ? hint : ": " + problem),
                    v1::ErrorDetail::REASON_NOT_PRIMARY);
}

absl::Status Copy::Confirm() {
  return stage() == Stage::kServing && primary()->Confirm().ok() ? absl::OkStatus() : NotPrimary();
}

std::string Copy::PrimaryOf(uint32_t shard) const { return groups_.KnownPrimary(shard); }

v1::ReplicationStatus Copy::Status() const {
  v1::ReplicationStatus status;
  status.set_min_copies(options_.min_copies);
  v1::ReplicationStatus::Copy& own = *status.add_copies() = fence_.figures();
  {
    const absl::MutexLock lock(&mu_);
    own.set_address(address_);
    status.set_problem(problem_);
  }
  if (const Primary* const leading = primary()) {
    own.set_role(Role::ROLE_PRIMARY);
    status.set_term(leading->term());
    leading->Describe(status);
    return status;
  }
  const peer::Group group = groups_.Known(context_->options.shard);
  const uint64_t id = fence_.state().label.id();
  // The record may still name this copy as the primary of a term that has ended.
  own.set_role(RoleIn(group, id) == Role::ROLE_PRIMARY ? Role::ROLE_IN_SYNC : RoleIn(group, id));
  status.set_term(group.term());
  for (const peer::Group::Copy& copy : group.copies()) {
    if (copy.id() == id || copy.address() == own.address()) continue;
    v1::ReplicationStatus::Copy& other = *status.add_copies();
    other.set_address(copy.address());
    other.set_role(RoleIn(group, copy.id()));
  }
  return status;
}

void Copy::Describe(v1::GetClusterResponse& cluster) {
  cluster.set_shard(context_->options.shard);
  cluster.set_is_primary(stage() == Stage::kServing);
  for (uint32_t shard = 0; shard < context_->options.shards(); ++shard) {
    const peer::Group group = groups_.Known(shard);
    v1::GetClusterResponse::Copies& copies = *cluster.add_copies();
    copies.set_term(group.term());
    copies.set_primary(PrimaryAddress(group));
    for (const peer::Group::Copy& copy : group.copies()) {
      if (copy.address() != copies.primary()) copies.add_standbys(copy.address());
    }
    if (shard == cluster.shard() && cluster.is_primary() && group.term() != primary()->term()) {
      cluster.set_is_primary(false);
    }
  }
}

}  // namespace stepwell::server
