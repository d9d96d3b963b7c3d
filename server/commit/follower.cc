#include "server/commit/follower.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "server/commit/membership.h"
#include "server/commit/peer_link.h"
#include "server/replica/warm_replicas.h"
#include "server/tables/shortages.h"

namespace stepwell::server {
namespace {

// A follower that is stopping waits this long for snapshots, if the lead keeps saying that all are
// present.
constexpr absl::Duration kLongestFarewell = absl::Minutes(5);
constexpr absl::Duration kLongestDecision = absl::Seconds(10);
constexpr absl::Duration kLongestSilence = absl::Seconds(3);

}  // namespace

Follower::Follower(std::shared_ptr<Context> context)
    : shared_context_(std::move(context)), boot_(RandomId()) {}

absl::StatusOr<std::unique_ptr<Follower>> Follower::Start(std::shared_ptr<Context> context) {
  RETURN_IF_ERROR(CheckVolumeFits(context->volume, context->options));
  return absl::WrapUnique(new Follower(std::move(context)));
}

Overview Follower::Survey() const {
  Overview overview = context_.Survey();
  for (const auto& part : Participants()) overview.parts.push_back(part->Survey());
  return overview;
}

peer::Greeting Follower::Greet(const peer::GreetRequest& request) {
  peer::Greeting greeting = Introduce(context_.volume.label(), context_.options);
  greeting.set_boot(boot_);
  greeting.set_wants_snapshots(
      context_.journaling()
          ? !context_.disk.CheckRoom(context_.disk.kept_free() - kDiskMargin, "").ok()
          : stopping_.load());
  greeting.set_storage_error(std::string(context_.volume.health().message()));
  if (request.has_status()) *greeting.mutable_status() = context_.Status();
  const absl::MutexLock lock(&mu_);
  greeting.set_heard_epoch(heard_epoch_);
  if (request.all_present()) all_present_at_ = absl::Now();
  return greeting;
}

// Stores the lead's cluster, and its epoch if the request has `changed` something. A lead on an
// older volume may send requests before it is detected, and storing their epoch would make the
// right volume look older in turn.
absl::Status Follower::NoteLead(const peer::Request& request, bool changed) {
  const stored::VolumeLabel label = context_.volume.label();
  const uint64_t epoch = changed ? EpochOf(request.ticket()) : 0;
  if (label.has_membership() && epoch <= label.epoch()) return absl::OkStatus();
  return context_.volume.EditLabel([&](stored::VolumeLabel& next) {
    next.set_epoch(std::max(next.epoch(), epoch));
    next.mutable_membership()->set_cluster(request.cluster());
    next.mutable_membership()->set_shard(context_.options.shard);
    next.mutable_membership()->set_shards(context_.options.shards());
  });
}

absl::StatusOr<peer::Response> Follower::Handle(const peer::Request& request) {
  if (request.boot() != boot_) return Unavailable("it has restarted");
  RETURN_IF_ERROR(NoteLead(request, /*changed=*/false));
  absl::ReleasableMutexLock lock(&mu_);
  all_present_at_ = absl::Now();  // The lead sends requests only while all are present.
  heard_epoch_ = std::max(heard_epoch_, EpochOf(request.ticket()));
  if (request.has_sweep()) {
    lock.Release();
    RETURN_IF_ERROR(Sweep(request));
    return peer::Response();
  }
  std::shared_ptr<Participant>& known = participants_[request.point().model()];
  if (!known) known = std::make_shared<Participant>(context_, request.point());
  const std::shared_ptr<Participant> part = known;
  const bool prepares = Prepares(request);
  if (prepares && stopping_) return Unavailable("it is stopping");
  if (prepares) part->ExpectChange(request.ticket());  // Under the lock, which PrepareToStop takes.
  lock.Release();

  absl::StatusOr<peer::Response> response = part->Handle(request);
  if (stopping_) {
    const absl::MutexLock relock(&mu_);
    handled_.SignalAll();
  }
  if (IsShortOfMemory(response.status()) &&
      (context_.warm->Clear() || context_.workspace.delta_bases.Release() ||
       (context_.workspace.rows.ClaimCaches() &&
        std::ranges::count_if(Participants(), &Participant::GiveUpCaches) > 0))) {
    return Unavailable("it has emptied a cache to free memory; try again");
  }
  // A primary that has been deposed lacks the later steps, which is no loss.
  if (!response.ok() && !absl::IsUnavailable(response.status()))
    RETURN_IF_ERROR(context_.Confirm());
  RETURN_IF_ERROR(response.status());
  RETURN_IF_ERROR(NoteLead(request, prepares || request.has_capture() || request.has_verify()));
  return response;
}

absl::Status Follower::Sweep(const peer::Request& request) {
  const peer::Request::Sweep& sweep = request.sweep();
  ASSIGN_OR_RETURN(const std::vector<uint64_t> stored, context_.volume.ListModels());
  std::set<uint64_t> doomed(stored.begin(), stored.end());
  absl::ReleasableMutexLock lock(&mu_);
  for (const auto& [id, part] : participants_) doomed.insert(id);
  doomed.erase(doomed.upper_bound(sweep.last_id()), doomed.end());
  for (const uint64_t id : sweep.models()) doomed.erase(id);
  std::map<uint64_t, std::shared_ptr<Participant>> loaded;
  for (const uint64_t id : doomed) loaded.insert(participants_.extract(id));
  lock.Release();

  absl::Status status = NoteLead(request, !doomed.empty());
  for (const uint64_t id : doomed) {
    context_.warm->Take(id);
    status.Update(loaded.contains(id) ? loaded[id]->Remove()
                                      : context_.volume.Folder(id)->RemoveAll());
  }
  return status;
}

std::shared_ptr<Participant> Follower::Find(const v1::Session& session) const {
  const absl::MutexLock lock(&mu_);
  for (const auto& [id, part] : participants_) {
    if (part->generation() == session.generation() && part->name() == session.model()) return part;
  }
  return nullptr;
}

std::shared_ptr<Participant> Follower::Find(const std::string& model) const {
  const absl::MutexLock lock(&mu_);
  for (const auto& [id, part] : std::views::reverse(participants_)) {
    if (part->name() == model) return part;
  }
  return nullptr;
}

absl::StatusOr<Reading> Follower::Fetch(const std::string& model, const std::string& claim) const {
  peer::Claim parsed;
  if (!parsed.ParseFromString(claim) || parsed.wire() < v1::DTYPE_F32 ||
      parsed.wire() > v1::DTYPE_F16) {
    return InvalidArgument("that is not a claim; send back the one in the lead's update");
  }
  absl::ReleasableMutexLock lock(&mu_);
  const auto found = participants_.find(parsed.model());
  if (found == participants_.end() || found->second->name() != model) {
    return Unavailable("this shard has not loaded the model");
  }
  const std::shared_ptr<Participant> part = found->second;
  lock.Release();

  Reading reading;
  ASSIGN_OR_RETURN(reading.tensors, part->Fetch(parsed));
  reading.header.set_first_tensor(reading.tensors.list->size());  // The lead has listed them.
  return reading;
}

bool Follower::PrepareToStop() {
  stopping_ = true;
  if (context_.journaling()) return true;
  const absl::Time start = absl::Now();
  const absl::MutexLock lock(&mu_);
  while (true) {
    // A change that the lead gives up is never decided.
    const bool deciding = absl::Now() < start + kLongestDecision;
    const auto at_risk = [&](const auto& entry) {
      return (deciding && entry.second->undecided()) || entry.second->unsaved();
    };
    if (std::ranges::none_of(participants_, at_risk)) return true;
    const absl::Time end = std::min(start + kLongestFarewell, all_present_at_ + kLongestSilence);
    if (absl::Now() > end) return false;
    handled_.WaitWithDeadline(&mu_, deciding ? std::min(end, start + kLongestDecision) : end);
  }
}

absl::Status Follower::Stop() {
  absl::Status status;
  for (const auto& part : Participants()) status.Update(part->LogDecision());
  return status;
}

std::vector<std::shared_ptr<Participant>> Follower::Participants() const {
  const absl::MutexLock lock(&mu_);
  std::vector<std::shared_ptr<Participant>> parts;
  parts.reserve(participants_.size());
  for (const auto& [id, part] : participants_) parts.push_back(part);
  return parts;
}

}  // namespace stepwell::server
