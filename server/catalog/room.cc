#include "server/catalog/room.h"

#include <algorithm>
#include <map>

#include "proto/error_detail.h"

namespace stepwell::server {

bool FreeMemory(const absl::Status& shortfall, const std::string& needy,
                std::span<const std::shared_ptr<Model>> models, Workspace& workspace) {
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
    if (!overview.status.tables().empty()) most += workspace.budget.reserved();
  }
  if (DetailOf(shortfall).missing_bytes() > most) return false;
  return std::ranges::any_of(idle,
                             [](const auto& entry) { return entry.second->UnloadIfIdle(); }) ||
         (workspace.rows.ClaimCaches() && std::ranges::count_if(models, &Model::GiveUpCaches) > 0);
}

bool FreeDisk(const absl::Status& shortfall, std::span<const std::shared_ptr<Model>> models) {
  uint64_t logged = 0;
  for (const auto& model : models) logged += model->FreeableBytes();
  if (logged == 0 || logged < DetailOf(shortfall).missing_bytes()) return false;
  return std::ranges::count_if(models, [](const auto& model) {
           return model->FreeableBytes() > 0 && model->Snapshot().ok();
         }) > 0;
}

}  // namespace stepwell::server
