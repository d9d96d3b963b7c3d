#pragma once

#include <memory>

#include "storage/volume.h"

namespace stepwell::storage {

// A volume on the heap: always healthy, never full, and gone with the object.
std::unique_ptr<Volume> NewMemoryVolume();

}  // namespace stepwell::storage
