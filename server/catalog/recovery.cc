#include "server/catalog/recovery.h"

#include <ranges>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::server {
namespace {

absl::StatusOr<Recovered> RecoverHere(Cluster& cluster,
                                      const std::shared_ptr<storage::ModelFolder>& folder,
                                      const stored::CatalogEntry& entry,
                                      MemoryBudget::Reservation memory) {
  ASSIGN_OR_RETURN(auto replica, Replica::Load(cluster.context(), folder, entry.snapshot().lead(),
                                               std::move(memory)));
  const uint64_t recorded = replica->header().ticket();
  Coordinator coordinator(replica->TakeRounds());
  const uint64_t snapshot_step = coordinator.roster().step();
  RETURN_IF_ERROR(replica->Replay(
      entry.timeline(), [&](const stored::LogEntry& applied) { coordinator.Apply(applied); }));
  replica->Abort();  // The lead logs each decision at once, so what is still prepared had none.
  if (replica->header().generation() < entry.timeline()) {
    return StateLost("its log lacks the restore that began it");
  }
  return Recovered{std::make_unique<Committer>(cluster, std::move(replica),
                                               entry.snapshot().followers(), recorded),
                   std::move(coordinator), snapshot_step};
}

}  // namespace

absl::StatusOr<Recovered> Recover(Cluster& cluster,
                                  const std::shared_ptr<storage::ModelFolder>& folder,
                                  const stored::CatalogEntry& entry,
                                  MemoryBudget::Reservation memory) {
  peer::Request request;
  request.mutable_load();
  peer::CommitPoint& point = *request.mutable_point();
  point.set_model(folder->id());
  point.set_name(entry.name());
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
