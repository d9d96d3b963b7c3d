#pragma once

#include <memory>

#include "server/partition/workspace.h"
#include "server/replica/disk_budget.h"
#include "server/replica/observer.h"
#include "server/replica/options.h"
#include "server/replica/overview.h"
#include "server/replica/scheduler.h"
#include "storage/volume/volume.h"

namespace stepwell::server {

class WarmReplicas;

// What all the models of a server share. Thread-safe.
class Context {
 public:
  Context(storage::Volume& volume, const ModelOptions& options, Observer& observer);
  ~Context();

  void Pass(Point point) const {
    if (options.at_point) options.at_point(point);
  }

  // Calls Copies::Confirm, if there is an arbiter. Call it before a read that must be current.
  absl::Status Confirm() const {
    return options.copies != nullptr ? options.copies->Confirm() : absl::OkStatus();
  }

  // The facts about this server, without models or shards.
  v1::GetStatusResponse Status() const;
  Overview Survey() const;

  // Whether steps are logged.
  bool journaling() const { return options.durability == Durability::kJournal; }

  const ModelOptions options;
  storage::Volume& volume;
  Observer& observer;
  Workspace workspace;
  DiskBudget disk;
  Scheduler scheduler;
  const std::unique_ptr<WarmReplicas> warm;

 private:
  void TrimPooledMemory();

  Alarm trim_{scheduler, Scheduler::Lane::kPrompt, [this] { TrimPooledMemory(); }};
};

}  // namespace stepwell::server
