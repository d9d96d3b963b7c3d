#pragma once

#include <memory>

#include "storage/volume.h"
#include "tests/fakes/memory_recorder.h"

namespace stepwell::storage {

// A volume on the heap: always healthy, never full, and gone with the object.
std::unique_ptr<Volume> NewMemoryVolume(
    std::unique_ptr<Recorder> recorder = std::make_unique<MemoryRecorder>());

}  // namespace stepwell::storage
