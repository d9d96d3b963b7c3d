#pragma once

#include <string>
#include <vector>

#include "storage/migrate/old_volume.h"
#include "storage/volume/volume.h"

namespace stepwell::storage {

// Checks for room, and then gives each model of `old` a folder in `volume`, which has none. Returns
// a line for each record or journal that is damaged.
absl::StatusOr<std::vector<std::string>> CopyModels(OldVolume& old, Volume& volume);

}  // namespace stepwell::storage
