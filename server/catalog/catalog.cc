#include "server/catalog/catalog.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/error_detail.h"
#include "proto/tensors.h"
#include "server/commit/membership.h"
#include "server/job/attachments.h"
#include "server/job/hyperparameters.h"
#include "server/job/job_message.h"
#include "server/job/requests.h"
#include "server/partition/limits.h"
#include "server/partition/new_version.h"
#include "server/partition/placement.h"
#include "server/partition/table_spec.h"
#include "server/replica/warm_replicas.h"
#include "server/tables/shortages.h"

namespace stepwell::server {
namespace {

// How often the lead greets its followers, which is how it notices one that has gone.
constexpr absl::Duration kWatchPause = absl::Milliseconds(100);

// Checks early for what would make a creation fail, so that every worker hears of it at once, and
// not only the one that sends the values.
absl::Status CheckCreation(const v1::Hyperparameters& hyperparameters, const TensorList& tensors,
                           Context& context) {
  if (hyperparameters.has_optimizer()) {
    ASSIGN_OR_RETURN(const auto adaptor, OptimizerAdaptor::Create(hyperparameters, tensors));
    RETURN_IF_ERROR(adaptor.CheckState(tensors));
  }

  std::vector specs(tensors.all().begin(), tensors.all().end());
  Place(specs, TensorList(), hyperparameters, context.options.shards());
  ASSIGN_OR_RETURN(const TensorListRef own, TensorList::Create(std::move(specs)));
  const size_t slots = Replica::SlotsPerParameter(hyperparameters);
  const uint64_t needed = DensePartition::Footprint(*own, slots);
  if (const MemoryBudget& budget = context.workspace.budget; needed > budget.limit()) {
    return NoMemoryForModel(needed, budget.limit() - budget.reserved(), budget.limit());
  }
  uint64_t bytes = 0;
  for (const v1::Tensor& tensor : own->all()) {
    const bool working_copy = IsOnDisk(tensor) && tensor.role() != v1::ROLE_STATE;
    bytes += ByteCount(tensor) * (working_copy ? 2 + slots : 1);
  }
  return context.disk.CheckRoom(bytes, "the new model");
}

// Gives every shard its part of the values that `receive` brings. `header` has the model's id.
// Blocks.
absl::StatusOr<Recovered> Populate(Cluster& cluster,
                                   const std::shared_ptr<storage::ModelFolder>& folder,
                                   stored::ModelHeader header, const TensorListRef& tensors,
                                   const Attachments& attachments, ReceiveValues receive) {
  Context& context = cluster.context();
  ASSIGN_OR_RETURN(BlobWriter contents, BlobStore(context, folder).NewWriter({}, 0, attachments));
  Distribute(contents.attachments(), header);
  auto replica = std::make_unique<Replica>(context, folder, std::move(header));
  Coordinator coordinator(replica->TakeRounds());
  auto committer = std::make_unique<Committer>(cluster, std::move(replica));

  std::vector<uint32_t> all(tensors->size());
  std::iota(all.begin(), all.end(), 0);
  RETURN_IF_ERROR(committer->ReserveUpload(*tensors, all).status());
  StagedValues values(tensors, StagedValues::Purpose::kUpload, context.workspace, &contents);
  RETURN_IF_ERROR(receive(values));
  RETURN_IF_ERROR(contents.Commit());
  RETURN_IF_ERROR(committer->CommitUpload(values, all));
  RETURN_IF_ERROR(committer->CommitRows(values.rows(), /*logged=*/false));
  return Recovered{std::move(committer), std::move(coordinator)};
}

}  // namespace

Catalog::Catalog(std::shared_ptr<Context> context, PeerLink* link)
    : shared_context_(std::move(context)),
      cluster_(context_, link),
      watch_(context_.scheduler, Scheduler::Lane::kWatch, [this] { Watch(); }),
      sweep_(context_.scheduler, Scheduler::Lane::kRecovery, [this] { SweepFollowers(); }) {}

Catalog::~Catalog() {
  sweep_.Stop();
  for (const auto& model : Models()) model->StopAlarms();
  watch_.Stop();
}

absl::StatusOr<std::unique_ptr<Catalog>> Catalog::Start(std::shared_ptr<Context> context,
                                                        PeerLink* link) {
  const ModelOptions& options = context->options;
  RETURN_IF_ERROR(CheckVolumeFits(context->volume, options));
  auto catalog = absl::WrapUnique(new Catalog(std::move(context), link));
  RETURN_IF_ERROR(catalog->ReadEntries());
  if (!options.alone()) catalog->watch_.RingWithin(absl::ZeroDuration());
  for (const auto& model : catalog->Models()) model->InspectSoon();
  return catalog;
}

absl::Status Catalog::ReadEntries() {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> ids, context_.volume.ListModels());
  for (const uint64_t id : ids) {
    auto folder = context_.volume.Folder(id);
    absl::StatusOr<stored::CatalogEntry> entry = folder->ReadEntry();
    if (entry.ok()) {
      Insert(NewModel(folder, *std::move(entry)));
    } else if (absl::IsNotFound(entry.status()) && folder->IsUnlisted()) {
      RETURN_IF_ERROR(folder->RemoveAll());  // A crash interrupted its creation or its deletion.
    } else {
      Insert(NewModel(folder, RebuildEntry(context_, *folder),
                      StateLost("its catalog entry cannot be read (", entry.status().message(),
                                "); a restart will try to read it again")));
    }
  }
  return absl::OkStatus();
}

std::shared_ptr<Model> Catalog::NewModel(std::shared_ptr<storage::ModelFolder> folder,
                                         stored::CatalogEntry entry, absl::Status damage) {
  // Idle models give up disk too, for the working copies of their tensors.
  const auto make_room = [this](const absl::Status& shortfall, const Model& needy) {
    return FreeMemory(IsShortOfMemory(shortfall) ? shortfall : absl::OkStatus(), needy.name());
  };
  return std::make_shared<Model>(cluster_, std::move(folder), std::move(entry), make_room,
                                 std::move(damage));
}

void Catalog::WakeWaiters() {
  lobby_.WakeWaiters();
  for (const auto& model : Models()) model->WakeWaiters();
  const absl::MutexLock lock(&mu_);
  created_.SignalAll();
}

absl::Status Catalog::Stop() {
  sweep_.Stop();
  absl::Status status;
  for (const auto& model : Models()) {
    const absl::Status saved = model->Stop();
    // Followers stop without waiting for a snapshot when their logs have everything.
    if (context_.journaling() && context_.volume.health().ok() && cluster_.followers() > 0)
      continue;
    status.Update(Annotate(saved, "cannot snapshot model ", Quoted(model->name())));
  }
  watch_.Stop();
  return status;
}

void Catalog::Insert(std::shared_ptr<Model> model) {
  const absl::MutexLock lock(&mu_);
  models_[model->name()].swap(model);
  created_.SignalAll();
}

absl::StatusOr<v1::OpenResponse::Opened> Catalog::Open(const v1::OpenRequest& request,
                                                       Waiter& waiter, ReceiveValues receive,
                                                       Lobby::Ask ask) {
  ASSIGN_OR_RETURN(const TensorListRef tensors, CheckOpen(request));
  for (bool resumed = true;; resumed = false) {
    if (const auto model = Find(request.model()); model.ok()) {
      const auto job = (*model)->job();
      absl::StatusOr<v1::OpenResponse::Opened> opened =
          job.ok() ? (*job)->Open(request, *tensors) : job.status();
      if (opened.ok()) opened->set_resumed(resumed);
      if (opened.ok() || !(*model)->deleted()) return opened;
    }
    // The model may be missing only because this server has the wrong volume.
    RETURN_IF_ERROR(cluster_.ConfirmHealth());
    const bool has_values = tensors->size() > 0 || !request.attachments().empty();
    v1::Hyperparameters hyperparameters = request.hyperparameters();
    if (has_values) {
      if (!hyperparameters.has_optimizer() && hyperparameters.groups().empty()) {
        const bool partial = hyperparameters.has_clip() || hyperparameters.has_schedule();
        return InvalidArgument("there is no such model yet",
                               partial ? ", and clip and schedule need an optimizer; give that too"
                                       : "; give an optimizer to create it");
      }
      ASSIGN_OR_RETURN(hyperparameters, FirstHyperparameters(std::move(hyperparameters), *tensors));
      RETURN_IF_ERROR(CheckCreation(hyperparameters, *tensors, context_));
      RETURN_IF_ERROR(CheckNamesAreFree(request.attachments(), *tensors));
    }
    ASSIGN_OR_RETURN(const std::unique_ptr<Lobby::Place> place, lobby_.Enter(request, has_values));
    // The model may have been created since the Find above, and then nobody would end this wait.
    if (Find(request.model()).ok()) continue;
    ASSIGN_OR_RETURN(const bool my_turn, place->AwaitTurn(waiter, ask));
    if (!my_turn) continue;

    stored::ModelHeader header;
    header.set_name(request.model());
    header.set_run_id(request.run_id());
    *header.mutable_hyperparameters() = std::move(hyperparameters);
    *header.mutable_rounds()->mutable_mode() = place->mode();
    const absl::Status status =
        Create(std::move(header), 0, *tensors, request.attachments(), [&](StagedValues& values) {
          RETURN_IF_ERROR(receive(values));
          return place->Confirm();
        });
    if (!absl::IsAlreadyExists(status)) RETURN_IF_ERROR(status);  // It was imported meanwhile.
    place->Created();
  }
}

absl::Status Catalog::Import(const v1::ImportRequest& request, ReceiveValues receive) {
  RETURN_IF_ERROR(CheckName("model", request.model()));
  if (const auto model = Find(request.model());
      model.ok() && request.request_id() != 0 &&
      (*model)->import_request_id() == request.request_id()) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const TensorListRef tensors, TensorList::FromClient(request.tensors()));
  if (tensors->values().empty() && request.attachments().empty()) {
    return InvalidArgument("there are no tensors to import");
  }
  std::set<std::string> workers;
  for (const v1::Job::Worker& worker : request.job().workers()) workers.insert(worker.name());
  RETURN_IF_ERROR(CheckAttachments(request.attachments(), workers));
  RETURN_IF_ERROR(CheckNamesAreFree(request.attachments(), *tensors));
  ASSIGN_OR_RETURN(stored::ModelHeader header, HeaderOf(request.job()));
  header.set_name(request.model());
  RETURN_IF_ERROR(cluster_.ConfirmHealth());
  RETURN_IF_ERROR(CheckCreation(header.hyperparameters(), *tensors, context_));
  RETURN_IF_ERROR(
      Create(std::move(header), request.request_id(), *tensors, request.attachments(), receive));
  lobby_.SendAway(request.model());
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Catalog::Publish(const v1::PublishRequest& request, ReceiveValues receive,
                                          Waiter& waiter) {
  ASSIGN_OR_RETURN(TensorListRef tensors, CheckPublish(request));
  // The other shards are taken to have as much memory as this one.
  const uint64_t share = DensePartition::Footprint(*tensors, 0) / context_.options.shards();
  RETURN_IF_ERROR(CheckVersionFits(share, context_.workspace.budget));
  if (!Find(request.model()).ok()) {
    RETURN_IF_ERROR(cluster_.ConfirmHealth());
    ASSIGN_OR_RETURN(stored::ModelHeader header, HeaderOf(v1::Job()));
    header.set_name(request.model());
    header.set_published(true);
    const absl::Status status = Create(std::move(header), 0, TensorList(), {},
                                       [](StagedValues& /*none*/) { return absl::OkStatus(); });
    if (!absl::IsAlreadyExists(status)) RETURN_IF_ERROR(status);  // Another part came first.
    if (status.ok()) lobby_.SendAway(request.model());
  }
  ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, Find(request.model()));
  return model->Publish(request, std::move(tensors), receive, waiter);
}

absl::StatusOr<uint64_t> Catalog::ReserveName(const std::string& name) {
  const Turnstile::Turn turn(ids_);
  ASSIGN_OR_RETURN(const uint64_t id, NewGeneration(context_.volume));
  const absl::MutexLock lock(&mu_);
  if (const auto model = models_.find(name); model != models_.end() && !model->second->deleted()) {
    return AlreadyExists("there is already such a model; delete it, or choose another name");
  }
  if (!creating_.emplace(name, id).second) return Unavailable("the model is being created");
  return id;
}

absl::Status Catalog::Create(stored::ModelHeader header, uint64_t import_request_id,
                             const TensorList& declared, const Attachments& attachments,
                             ReceiveValues receive) {
  std::vector specs(declared.all().begin(), declared.all().end());
  RETURN_IF_ERROR(LayOutTables(specs, header.hyperparameters()));
  ASSIGN_OR_RETURN(const TensorListRef tensors, TensorList::Create(std::move(specs)));
  stored::CatalogEntry entry;
  entry.set_name(header.name());
  entry.set_unlogged(!context_.journaling());
  entry.set_import_request_id(import_request_id);
  ASSIGN_OR_RETURN(const uint64_t id, ReserveName(entry.name()));
  header.set_id(id);
  header.set_generation(id);
  const auto folder = context_.volume.Folder(id);

  const auto create = [&] {
    RETURN_IF_ERROR(folder->Unlist());
    ASSIGN_OR_RETURN(Recovered fresh,
                     Populate(cluster_, folder, std::move(header), tensors, attachments, receive));
    std::shared_ptr<Model> model = NewModel(folder, entry);
    RETURN_IF_ERROR(model->Create(std::move(fresh)));
    spdlog::info("created model {} with {} parameters", Quoted(entry.name()),
                 tensors->parameter_elements());
    Insert(std::move(model));
    return absl::OkStatus();
  };
  absl::Status status = create();
  // If the commit is in doubt, the volume refuses this removal, so a model that did commit stays.
  if (!status.ok()) folder->RemoveAll().IgnoreError();
  const absl::MutexLock lock(&mu_);
  creating_.erase(entry.name());
  if (!status.ok()) sweep_due_ = true;
  return status;
}

absl::StatusOr<std::shared_ptr<Model>> Catalog::Find(const std::string& name) const {
  absl::ReleasableMutexLock lock(&mu_);
  const auto found = models_.find(name);
  if (found == models_.end() || found->second->deleted()) return NotFound("there is no such model");
  std::shared_ptr<Model> model = found->second;
  lock.Release();
  model->Inspect();
  return model;
}

absl::StatusOr<std::shared_ptr<Model>> Catalog::Find(const v1::Session& session) const {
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

absl::StatusOr<std::shared_ptr<Model>> Catalog::Await(const std::string& name, Waiter& waiter) {
  RETURN_IF_ERROR(CheckName("model", name));
  while (true) {
    if (auto model = Find(name); model.ok()) return model;
    const absl::MutexLock lock(&mu_);
    if (models_.contains(name) && !models_[name]->deleted()) continue;
    RETURN_IF_ERROR(
        waiter.Wait(mu_, created_, [&] { return "a worker to create " + Quoted(name); }));
  }
}

absl::Status Catalog::Delete(const v1::DeleteRequest& request) {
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

absl::Status Catalog::MakeRoom(const absl::Status& failure, const std::string& model) {
  const bool disk = DetailOf(failure).reason() == v1::ErrorDetail::REASON_SHORT_OF_DISK;
  if (!disk && !IsShortOfMemory(failure)) return failure;
  const Turnstile::Turn turn(making_room_);
  if (disk ? FreeDisk(failure) : FreeMemory(failure, model)) made_room_at_ = absl::Now();
  // All the workers of a round fail together, and only the first of them finds room to make.
  if (absl::Now() > made_room_at_ + absl::Milliseconds(500)) return failure;
  return Unavailable(disk ? "a snapshot has freed some disk"
                          : "an idle model was unloaded, or a cache emptied, to free memory");
}

bool Catalog::FreeMemory(const absl::Status& shortfall, const std::string& needy) {
  if (context_.warm->Clear() || context_.workspace.delta_bases.Release()) return true;
  const std::vector<std::shared_ptr<Model>> models = Models();
  // A follower's shortfall is judged by the lead's memory, which holds about as much.
  uint64_t most = 0;
  std::multimap<absl::Time, Model*> idle;
  for (const auto& model : models) {
    const std::optional<absl::Time> since =
        model->name() == needy ? std::nullopt : model->IdleSince();
    if (since) idle.emplace(*since, model.get());
    const ModelOverview overview = model->Survey();
    most += since ? overview.status.memory_bytes() : overview.memory.tables;
    // Tables on disk share some memory that is no one model's.
    if (!overview.status.tables().empty()) most += context_.workspace.budget.reserved();
  }
  if (DetailOf(shortfall).missing_bytes() > most) return false;
  return std::ranges::any_of(idle,
                             [](const auto& entry) { return entry.second->UnloadIfIdle(); }) ||
         (context_.workspace.rows.ClaimCaches() &&
          std::ranges::count_if(models, &Model::GiveUpCaches) > 0);
}

bool Catalog::FreeDisk(const absl::Status& shortfall) {
  const std::vector<std::shared_ptr<Model>> models = Models();
  uint64_t logged = 0;
  for (const auto& model : models) logged += model->FreeableBytes();
  if (logged == 0 || logged < DetailOf(shortfall).missing_bytes()) return false;
  return std::ranges::count_if(models, [](const auto& model) {
           return model->FreeableBytes() > 0 && model->Snapshot().ok();
         }) > 0;
}

v1::GetStatusResponse Catalog::Status(const std::string& model) const {
  v1::GetStatusResponse status;
  for (const auto& each : Models()) {
    if (!model.empty() && each->name() != model) continue;
    each->Inspect();
    *status.add_models() = each->Status();
  }
  status.MergeFrom(context_.Status());
  if (cluster_.followers() > 0) status.add_shards();
  for (const absl::Status& problem : cluster_.problems()) {
    status.add_shards()->set_problem(std::string(problem.message()));
  }
  return status;
}

Overview Catalog::Survey() const {
  Overview overview = context_.Survey();
  for (v1::ShardStatus& shard : cluster_.Survey(overview.server)) {
    *overview.server.add_shards() = std::move(shard);
  }
  CountLeastCopies(context_.options, overview.server);
  for (const auto& model : Models()) overview.models.push_back(model->Survey());
  // A new model is listed a moment before its workers leave the lobby.
  for (ModelOverview& forming : lobby_.Survey()) {
    const auto same = [&](const auto& each) { return each.status.name() == forming.status.name(); };
    if (std::ranges::none_of(overview.models, same)) overview.models.push_back(std::move(forming));
  }
  return overview;
}

std::vector<std::shared_ptr<Model>> Catalog::Models() const {
  const absl::MutexLock lock(&mu_);
  std::vector<std::shared_ptr<Model>> models;
  for (const auto& [name, model] : models_) {
    if (!model->deleted()) models.push_back(model);
  }
  return models;
}

// Tells the followers which models exist, so that they remove the rest. The lead deletes a model,
// or gives up creating one, without them.
void Catalog::SweepFollowers() {
  if (cluster_.followers() == 0) return;
  sweep_due_ = false;
  peer::Request request;
  {
    const Turnstile::Turn turn(ids_);
    const absl::MutexLock lock(&mu_);
    peer::Request::Sweep& sweep = *request.mutable_sweep();
    sweep.set_last_id(context_.volume.label().last_generation());
    for (const auto& [name, model] : models_) sweep.add_models(model->id());
    for (const auto& [name, id] : creating_) sweep.add_models(id);
  }
  if (!cluster_.SendToAll(request).ok()) sweep_due_ = true;
}

void Catalog::Watch() {
  cluster_.Watch();
  const bool well = cluster_.health().ok();
  const uint64_t starts = cluster_.starts();
  const bool restarted = std::exchange(known_starts_, starts) != starts;
  if (restarted) sweep_due_ = true;
  if (well && sweep_due_) sweep_.RingWithin(absl::ZeroDuration());
  if (const bool returned = !std::exchange(were_well_, well);
      well && (returned || restarted || cluster_.wants_snapshots())) {
    for (const auto& model : Models()) model->MaintainSoon();
  }
  watch_.RingWithin(kWatchPause);
}

void Catalog::Tend() {
  if (sweep_due_ && cluster_.health().ok()) SweepFollowers();
  for (const auto& model : Models()) {
    model->Inspect();
    model->Maintain();
  }
}

}  // namespace stepwell::server
