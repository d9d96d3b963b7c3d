#include "server/follower/follower.h"

#include <algorithm>
#include <random>
#include <set>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "server/model/membership.h"

namespace stepwell::server {
namespace {

// A follower that is stopping waits this long for snapshots, if the lead keeps saying that all are
// present.
constexpr absl::Duration kLongestFarewell = absl::Minutes(5);
constexpr absl::Duration kLongestSilence = absl::Seconds(3);

uint64_t NewBoot() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>(1)(entropy);
}

}  // namespace

Follower::Follower(storage::Volume& volume, const ModelOptions& options, Observer& observer)
    : context_(volume, options, observer), boot_(NewBoot()) {}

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

peer::Greeting Follower::Greet(const peer::GreetRequest& request) {
  peer::Greeting greeting = Introduce(context_.volume.label(), context_.options);
  greeting.set_boot(boot_);
  greeting.set_stopping(stopping_);
  if (request.has_status()) *greeting.mutable_status() = context_.Status();
  const absl::MutexLock lock(&mu_);
  if (request.all_present()) all_present_at_ = absl::Now();
  return greeting;
}

absl::Status Follower::Admit(const peer::Order& order) {
  if (order.boot() != boot_) return Unavailable("it has restarted");
  if (stopping_ && (order.has_step() || order.has_upload())) return Unavailable("it is stopping");
  const uint64_t epoch = EpochOf(order.ticket());
  if (epoch <= context_.volume.label().epoch()) return absl::OkStatus();
  return context_.EditLabel([&](stored::VolumeLabel& next) {
    next.set_epoch(std::max(next.epoch(), epoch));
    next.mutable_membership()->set_cluster(order.cluster());
    next.mutable_membership()->set_shard(context_.options.shard);
    next.mutable_membership()->set_shards(context_.options.shards());
  });
}

absl::StatusOr<peer::Report> Follower::Obey(const peer::Order& order) {
  RETURN_IF_ERROR(Admit(order));
  if (order.has_sweep()) {
    RETURN_IF_ERROR(Sweep(order.sweep()));
    return peer::Report();
  }
  absl::ReleasableMutexLock lock(&mu_);
  std::shared_ptr<ModelPart>& known = parts_[order.anchor().model()];
  if (!known) known = std::make_shared<ModelPart>(context_, order.anchor());
  const std::shared_ptr<ModelPart> part = known;
  lock.Release();
  return part->Obey(order);
}

absl::Status Follower::Sweep(const peer::Order::Sweep& sweep) {
  ASSIGN_OR_RETURN(std::set<uint64_t> doomed, PartStore::ListModels(context_.volume));
  absl::ReleasableMutexLock lock(&mu_);
  for (const auto& [id, part] : parts_) doomed.insert(id);
  doomed.erase(doomed.upper_bound(sweep.last_id()), doomed.end());
  for (const uint64_t id : sweep.models()) doomed.erase(id);
  std::map<uint64_t, std::shared_ptr<ModelPart>> loaded;
  for (const uint64_t id : doomed) loaded.insert(parts_.extract(id));
  lock.Release();

  absl::Status status;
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
    if (std::ranges::none_of(Parts(), &ModelPart::unsaved)) return true;
    const absl::MutexLock lock(&mu_);
    if (absl::Now() > std::min(start + kLongestFarewell, all_present_at_ + kLongestSilence)) {
      return false;
    }
  }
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
