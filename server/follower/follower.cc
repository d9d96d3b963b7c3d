#include "server/follower/follower.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "server/model/membership.h"
#include "server/model/shard_link.h"
#include "server/tables/short_of_memory.h"

namespace stepwell::server {
namespace {

// A follower that is stopping waits this long for snapshots, if the lead keeps saying that all are
// present.
constexpr absl::Duration kLongestFarewell = absl::Minutes(5);
constexpr absl::Duration kLongestDecision = absl::Seconds(10);
constexpr absl::Duration kLongestSilence = absl::Seconds(3);

}  // namespace

Follower::Follower(storage::Volume& volume, const ModelOptions& options, Observer& observer)
    : context_(volume, options, observer), boot_(RandomId()) {}

absl::StatusOr<std::unique_ptr<Follower>> Follower::Start(storage::Volume& volume,
                                                          const ModelOptions& options,
                                                          Observer& observer) {
  RETURN_IF_ERROR(CheckVolumeFits(volume, options));
  auto follower = absl::WrapUnique(new Follower(volume, options, observer));
  if (!options.manual) {
    follower->tending_.emplace(absl::Milliseconds(250), Ticker::kPrompt,
                               [self = follower.get()] { self->Tend(); });
  }
  return follower;
}

Overview Follower::Survey() const {
  Overview overview = context_.Survey();
  for (const auto& part : Parts()) overview.parts.push_back(part->Survey());
  return overview;
}

peer::Greeting Follower::Greet(const peer::GreetRequest& request) {
  peer::Greeting greeting = Introduce(context_.volume.label(), context_.options);
  greeting.set_boot(boot_);
  greeting.set_wants_snapshots(context_.journaling()
                                   ? !context_.CheckDiskRoom(context_.largest_snapshot(), "").ok()
                                   : stopping_.load());
  greeting.set_storage_error(std::string(context_.volume.health().message()));
  if (request.has_status()) *greeting.mutable_status() = context_.Status();
  const absl::MutexLock lock(&mu_);
  greeting.set_heard_epoch(heard_epoch_);
  if (request.all_present()) all_present_at_ = absl::Now();
  return greeting;
}

// An epoch is stored only once it has changed something. A lead on an older volume may give orders
// before it is found out, and they must not make the right volume look older in its turn.
absl::Status Follower::Witness(const peer::Order& order, bool changed) {
  const stored::VolumeLabel label = context_.volume.label();
  const uint64_t epoch = changed ? EpochOf(order.ticket()) : 0;
  if (label.has_membership() && epoch <= label.epoch()) return absl::OkStatus();
  return context_.EditLabel([&](stored::VolumeLabel& next) {
    next.set_epoch(std::max(next.epoch(), epoch));
    next.mutable_membership()->set_cluster(order.cluster());
    next.mutable_membership()->set_shard(context_.options.shard);
    next.mutable_membership()->set_shards(context_.options.shards());
  });
}

absl::StatusOr<peer::Report> Follower::Obey(const peer::Order& order) {
  if (order.boot() != boot_) return Unavailable("it has restarted");
  RETURN_IF_ERROR(Witness(order, /*changed=*/false));
  absl::ReleasableMutexLock lock(&mu_);
  all_present_at_ = absl::Now();  // Or the lead would give no order.
  heard_epoch_ = std::max(heard_epoch_, EpochOf(order.ticket()));
  if (order.has_sweep()) {
    lock.Release();
    RETURN_IF_ERROR(Sweep(order));
    return peer::Report();
  }
  std::shared_ptr<ModelPart>& known = parts_[order.anchor().model()];
  if (!known) known = std::make_shared<ModelPart>(context_, order.anchor());
  const std::shared_ptr<ModelPart> part = known;
  const bool proposal = IsProposal(order);
  if (proposal && stopping_) return Unavailable("it is stopping");
  if (proposal) part->NoteProposal(order.ticket());  // Under the lock, which PrepareToStop takes.
  lock.Release();

  absl::StatusOr<peer::Report> report = part->Obey(order);
  if (IsShortOfMemory(report.status()) && context_.workspace.rows.ClaimCaches() &&
      std::ranges::count_if(Parts(), &ModelPart::GiveUpCaches) > 0) {
    return Unavailable("a cache has left its memory, to make room");
  }
  RETURN_IF_ERROR(report.status());
  RETURN_IF_ERROR(Witness(order, proposal || order.has_capture() || order.has_restore()));
  return report;
}

absl::Status Follower::Sweep(const peer::Order& order) {
  const peer::Order::Sweep& sweep = order.sweep();
  ASSIGN_OR_RETURN(std::set<uint64_t> doomed, PartStore::ListModels(context_.volume));
  absl::ReleasableMutexLock lock(&mu_);
  for (const auto& [id, part] : parts_) doomed.insert(id);
  doomed.erase(doomed.upper_bound(sweep.last_id()), doomed.end());
  for (const uint64_t id : sweep.models()) doomed.erase(id);
  std::map<uint64_t, std::shared_ptr<ModelPart>> loaded;
  for (const uint64_t id : doomed) loaded.insert(parts_.extract(id));
  lock.Release();

  absl::Status status = Witness(order, !doomed.empty());
  for (const uint64_t id : doomed) {
    status.Update(loaded.contains(id) ? loaded[id]->Remove() : PartStore(context_, id).RemoveAll());
  }
  return status;
}

std::shared_ptr<ModelPart> Follower::Find(const v1::Session& session) const {
  const absl::MutexLock lock(&mu_);
  for (const auto& [id, part] : parts_) {
    if (part->generation() == session.generation() && part->name() == session.model()) return part;
  }
  return nullptr;
}

absl::StatusOr<Reading> Follower::Fetch(const std::string& model, const std::string& claim) const {
  peer::Claim parsed;
  if (!parsed.ParseFromString(claim)) {
    return InvalidArgument("that is not a claim; send back the one in the lead's update");
  }
  absl::ReleasableMutexLock lock(&mu_);
  const auto found = parts_.find(parsed.model());
  if (found == parts_.end() || found->second->name() != model) {
    return Unavailable("this shard has not loaded the model");
  }
  const std::shared_ptr<ModelPart> part = found->second;
  lock.Release();

  Reading reading;
  ASSIGN_OR_RETURN(reading.tensors, part->Fetch(parsed));
  reading.header.set_first_tensor(reading.tensors.list->size());  // The lead has listed them.
  return reading;
}

bool Follower::PrepareToStop() {
  stopping_ = true;
  if (context_.journaling()) return true;
  for (const absl::Time start = absl::Now();; absl::SleepFor(absl::Milliseconds(10))) {
    // A proposal that the lead gives up is never decided.
    const bool deciding = absl::Now() < start + kLongestDecision;
    const auto at_risk = [&](const auto& part) {
      return (deciding && part->undecided()) || part->unsaved();
    };
    if (std::ranges::none_of(Parts(), at_risk)) return true;
    const absl::MutexLock lock(&mu_);
    if (absl::Now() > std::min(start + kLongestFarewell, all_present_at_ + kLongestSilence)) {
      return false;
    }
  }
}

absl::Status Follower::Stop() {
  absl::Status status;
  for (const auto& part : Parts()) status.Update(part->JournalDecision());
  return status;
}

std::vector<std::shared_ptr<ModelPart>> Follower::Parts() const {
  const absl::MutexLock lock(&mu_);
  std::vector<std::shared_ptr<ModelPart>> parts;
  parts.reserve(parts_.size());
  for (const auto& [id, part] : parts_) parts.push_back(part);
  return parts;
}

void Follower::Tend() {
  for (const auto& part : Parts()) part->ExpirePins();
  context_.TrimIfDue();
}

}  // namespace stepwell::server
