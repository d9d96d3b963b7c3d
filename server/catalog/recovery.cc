#include "server/catalog/recovery.h"

#include <optional>
#include <ranges>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/replica/warm_replicas.h"

namespace stepwell::server {
namespace {

absl::StatusOr<Recovered> RecoverHere(Cluster& cluster,
                                      const std::shared_ptr<storage::ModelFolder>& folder,
                                      const stored::CatalogEntry& entry,
                                      MemoryBudget::Reservation memory) {
  Context& context = cluster.context();
  std::optional<WarmReplica> start = context.warm->Take(folder->id());
  stored::ModelHeader snapshot;
  if (start && start->replica->header().timeline() == entry.timeline()) {
    ASSIGN_OR_RETURN(const auto record, DescribeRecord(context, *folder, entry.snapshot().lead()));
    start->replica->Rebase(snapshot = record.model());
  } else {
    start.reset();
    ASSIGN_OR_RETURN(auto loaded,
                     Replica::Load(context, folder, entry.snapshot().lead(), std::move(memory)));
    Coordinator rounds(loaded->TakeRounds());
    snapshot = loaded->header();
    start.emplace(WarmReplica{std::move(loaded), std::move(rounds)});
  }
  std::unique_ptr<Replica>& replica = start->replica;
  Coordinator& coordinator = start->coordinator;
  RETURN_IF_ERROR(replica->Replay(
      entry.timeline(), [&](const stored::LogEntry& applied) { coordinator.Apply(applied); }));
  // The lead logs each decision at once, so a change that is still prepared never committed.
  replica->Abort();
  if (replica->header().generation() < entry.timeline()) {
    return StateLost("its log lacks its first entry, which records a restore");
  }
  return Recovered{std::make_unique<Committer>(cluster, std::move(replica),
                                               entry.snapshot().followers(), snapshot.ticket()),
                   std::move(coordinator), snapshot.rounds().step()};
}

}  // namespace

absl::StatusOr<Recovered> Recover(Cluster& cluster,
                                  const std::shared_ptr<storage::ModelFolder>& folder,
                                  const stored::CatalogEntry& entry,
                                  MemoryBudget::Reservation memory) {
  peer::Request request = RequestAbout(folder->id(), entry.name());
  request.mutable_load();
  peer::CommitPoint& point = *request.mutable_point();
  point.set_snapshot(entry.snapshot().followers());
  point.set_timeline(entry.timeline());
  absl::StatusOr<Recovered> recovered;
  // A follower that fails at this says so again when it is next asked for anything.
  cluster
      .SendToAll(request,
                 [&](uint64_t /*ticket*/) {
                   recovered = RecoverHere(cluster, folder, entry, std::move(memory));
                 })
      .IgnoreError();
  return recovered;
}

stored::CatalogEntry RebuildEntry(Context& context, storage::ModelFolder& folder) {
  stored::CatalogEntry entry;
  entry.set_name(absl::StrCat("damaged-", folder.id()));
  const std::vector<uint64_t> records = folder.ListStates().value_or(std::vector<uint64_t>());
  for (const uint64_t record : std::views::reverse(records)) {
    const absl::StatusOr<stored::Manifest> manifest = DescribeRecord(context, folder, record);
    if (!manifest.ok()) continue;
    entry.set_name(manifest->model().name());
    entry.mutable_snapshot()->set_lead(record);
    entry.mutable_snapshot()->set_followers(manifest->followers_record());
    break;
  }
  return entry;
}

}  // namespace stepwell::server
