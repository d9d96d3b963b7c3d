// Copies one record or journal from format 1, reads the copy back, and compares the two.
//
// DataLoss from either function means that the original is damaged. Then the copy has been made so
// that loading it is DataLoss too. Any other failure is the disk's.

#pragma once

#include <cstdint>
#include <string>

#include "storage/migrate/old_volume.h"
#include "storage/volume/model_folder.h"

namespace stepwell::storage {

// The copy is the state numbered `record`. `followers_record` is for its manifest.
absl::Status CopyRecord(OldVolume& old, const std::string& key, ModelFolder& folder,
                        uint64_t record, uint64_t followers_record);

// The copy is the log of timeline 0. A lead's starts after position `after`. A follower's starts at
// its oldest entry, and after `after` only if it has none.
absl::Status CopyJournal(OldVolume& old, ModelFolder& folder, bool lead, uint64_t after);

}  // namespace stepwell::storage
