#include "server/model/registry.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/model/membership.h"
#include "server/shard/limits.h"
#include "server/tables/short_of_memory.h"

namespace stepwell::server {

Registry::Registry(storage::Volume& volume, const ModelOptions& options, Observer& observer,
                   ShardLink* link)
    : context_(volume, options, observer), cluster_(context_, link) {}

absl::StatusOr<std::unique_ptr<Registry>> Registry::Recover(storage::Volume& volume,
                                                            const ModelOptions& options,
                                                            Observer& observer, ShardLink* link) {
  RETURN_IF_ERROR(CheckVolumeFits(volume, options));
  auto registry = absl::WrapUnique(new Registry(volume, options, observer, link));
  RETURN_IF_ERROR(registry->RecoverModels());
  if (options.manual) return registry;

  Registry* const self = registry.get();
  // A snapshot can wait for a core, and a step cannot.
  self->tending_.emplace(absl::Milliseconds(50), Ticker::kYielding, [self] { self->Tend(); });
  if (!options.alone()) {
    self->watching_.emplace(absl::Milliseconds(100), Ticker::kPrompt, [self] { self->Watch(); });
  }
  return registry;
}

absl::Status Registry::RecoverModels() {
  const bool steps_were_lost = context_.volume.label().unjournaled();
  ASSIGN_OR_RETURN(const std::vector<uint64_t> ids, ModelStore::ListAndSweep(cluster_));
  for (const uint64_t id : ids) {
    const auto recover = [&] {
      return ModelState::Recover(cluster_, id,
                                 MemoryBudget::Reservation(context_.workspace.budget));
    };
    // The models need not all fit at once, in memory or as working copies on the disk.
    absl::StatusOr<std::unique_ptr<ModelState>> recovered = recover();
    while (IsShortOfMemory(recovered.status()) &&
           std::ranges::any_of(Models(), &Model::UnloadUnused)) {
      recovered = recover();
    }
    if (absl::IsResourceExhausted(recovered.status()) &&
        std::ranges::count_if(Models(), &Model::UnloadUnused) > 0) {
      recovered = recover();
    }
    ASSIGN_OR_RETURN(std::unique_ptr<ModelState> state, std::move(recovered));
    if (steps_were_lost) RETURN_IF_ERROR(state->CommitRollback());
    spdlog::info("{} model {} at step {}", steps_were_lost ? "rolled back" : "recovered",
                 Quoted(state->header().name()), state->roster().step());
    Insert(std::move(state));
  }
  return context_.SetUnjournaled(!context_.journaling());
}

absl::Status Registry::Stop() {
  tending_.reset();
  absl::Status status;
  for (const auto& model : Models()) {
    const absl::Status saved = model->Snapshot();
    // Followers stop without waiting for a snapshot when their journals have everything.
    if (context_.journaling() && context_.volume.health().ok() && cluster_.followers() > 0)
      continue;
    status.Update(Annotate(saved, "cannot snapshot model ", Quoted(model->name())));
  }
  watching_.reset();
  RETURN_IF_ERROR(status);
  return context_.SetUnjournaled(false);
}

void Registry::Insert(std::unique_ptr<ModelState> state) {
  auto model = std::make_shared<Model>(cluster_, std::move(state));
  const absl::MutexLock lock(&mu_);
  models_[model->name()] = model;
  created_.SignalAll();
}

absl::StatusOr<std::shared_ptr<Model>> Registry::Find(const std::string& name) const {
  const absl::MutexLock lock(&mu_);
  const auto found = models_.find(name);
  if (found == models_.end() || found->second->deleted()) return NotFound("there is no such model");
  return found->second;
}

absl::StatusOr<std::shared_ptr<Model>> Registry::Find(const v1::Session& session) const {
  if (session.volume() == 0) {
    return InvalidArgument("the call has no session; send back the one that Open returned");
  }
  const stored::VolumeLabel label = context_.volume.label();
  if (session.volume() != label.id() || session.generation() > label.last_generation()) {
    return StateLost("the server's data directory is not the one that this job wrote: it is new, ",
                     "older or another's; put back the right one, or open the model again");
  }
  auto model = Find(session.model());
  return model.ok() ? model : NotFound("the model was deleted");
}

absl::StatusOr<std::shared_ptr<Model>> Registry::Await(const std::string& name, Waiter& waiter) {
  RETURN_IF_ERROR(CheckName("model", name));
  const absl::MutexLock lock(&mu_);
  while (!models_.contains(name) || models_[name]->deleted()) {
    RETURN_IF_ERROR(
        waiter.Wait(mu_, created_, [&] { return "a worker to create " + Quoted(name); }));
  }
  return models_[name];
}

void Registry::AnswerHeartbeats() {
  for (const auto& model : Models()) model->presence().AnswerAll();
}

absl::Status Registry::Delete(const v1::DeleteRequest& request) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, Find(request.model()));
  if (request.generation() != 0 && request.generation() < model->id()) {
    return NotFound("the model was deleted, and another now has its name");
  }
  if (Presence& presence = model->presence(); !request.force()) {
    if (const auto worker = presence.FindAlive(presence.OfOtherProcesses(request.process()))) {
      return AlreadyExists("another process is training it, as worker ", Quoted(*worker),
                           "; stop that, or delete it with force");
    }
  }
  RETURN_IF_ERROR(model->Delete());
  {
    const absl::MutexLock lock(&mu_);
    std::erase_if(models_, [&](const auto& entry) { return entry.second == model; });
  }
  cluster_.EndEpoch();
  SweepFollowers();
  return absl::OkStatus();
}

absl::Status Registry::MakeRoom(const absl::Status& failure, const std::string& model) {
  if (!IsShortOfMemory(failure)) return failure;
  const absl::MutexLock lock(&room_mu_);
  std::multimap<absl::Time, std::shared_ptr<Model>> idle;
  for (const auto& each : Models()) {
    const std::optional<absl::Time> since = each->IdleSince();
    if (since && each->name() != model) idle.emplace(*since, each);
  }
  if (std::ranges::any_of(idle, [](const auto& entry) { return entry.second->UnloadIfIdle(); }) ||
      (context_.workspace.rows.ClaimCaches() &&
       std::ranges::count_if(Models(), &Model::GiveUpCaches) > 0)) {
    made_room_at_ = absl::Now();
  }
  // All the workers of a round fail together, and only the first of them finds room to make.
  if (absl::Now() > made_room_at_ + absl::Milliseconds(500)) return failure;
  return Unavailable("an idle model or a cache has left memory, to make room");
}

v1::GetStatusResponse Registry::Status(const std::string& model) const {
  v1::GetStatusResponse status = context_.Status();
  for (const auto& each : Models()) {
    if (model.empty() || each->name() == model) *status.add_models() = each->Status();
  }
  if (cluster_.followers() > 0) status.add_shards();
  for (const absl::Status& problem : cluster_.problems()) {
    status.add_shards()->set_problem(std::string(problem.message()));
  }
  return status;
}

Overview Registry::Survey() const {
  Overview overview = context_.Survey();
  for (v1::ShardStatus& shard : cluster_.Survey(overview.server)) {
    *overview.server.add_shards() = std::move(shard);
  }
  for (const auto& model : Models()) overview.models.push_back(model->Survey());
  // A new model is listed a moment before its workers leave the lobby.
  for (ModelOverview& forming : lobby_.Survey()) {
    const auto same = [&](const auto& each) { return each.status.name() == forming.status.name(); };
    if (std::ranges::none_of(overview.models, same)) overview.models.push_back(std::move(forming));
  }
  return overview;
}

std::vector<std::shared_ptr<Model>> Registry::Models() const {
  const absl::MutexLock lock(&mu_);
  std::vector<std::shared_ptr<Model>> models;
  for (const auto& [name, model] : models_) {
    if (!model->deleted()) models.push_back(model);
  }
  return models;
}

// The lead alone commits a delete, or gives up a creation. This is how the followers hear.
void Registry::SweepFollowers() {
  if (cluster_.followers() == 0) return;
  sweep_due_ = false;
  peer::Order order;
  {
    const absl::MutexLock ids_lock(&ids_mu_);
    const absl::MutexLock lock(&mu_);
    peer::Order::Sweep& sweep = *order.mutable_sweep();
    sweep.set_last_id(context_.volume.label().last_generation());
    for (const auto& [name, model] : models_) sweep.add_models(model->id());
    for (const auto& [name, id] : creating_) sweep.add_models(id);
  }
  if (!cluster_.SendToAll(order).ok()) sweep_due_ = true;
}

void Registry::Tend() {
  const uint64_t starts = cluster_.starts();
  if (std::exchange(swept_starts_, starts) != starts) sweep_due_ = true;
  if (sweep_due_ && cluster_.health().ok()) SweepFollowers();
  for (const auto& model : Models()) model->Maintain();
  context_.TrimIfDue();
}

}  // namespace stepwell::server
