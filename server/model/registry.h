#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/model/observer.h"
#include "server/model/options.h"
#include "stepwell/v1/service.pb.h"
#include "storage/volume.h"

namespace stepwell::server {

// The models of one server. Thread-safe.
class Registry {
 public:
  // Recovers every model on `volume` and starts taking snapshots and checkpoints in the background.
  // `volume` and `observer` must outlive the registry. Blocks.
  static absl::StatusOr<std::unique_ptr<Registry>> Recover(storage::Volume& volume,
                                                           const ModelOptions& options,
                                                           Observer& observer);

  // Without Stop first, this is as a crash: nothing more is written.
  ~Registry();

  // Snapshots every model that has changed, and marks the volume as cleanly stopped. No other call
  // may be under way, and only Status may follow. Blocks.
  absl::Status Stop();

  // Never waits for a step.
  v1::GetStatusResponse Status() const;
};

}  // namespace stepwell::server
