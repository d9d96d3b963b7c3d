#pragma once

#include <memory>

#include "storage/volume/volume.h"
#include "tests/fakes/faulty_file_system.h"
#include "tests/fakes/memory_record_store.h"

namespace stepwell::server {

// A data directory on the heap.
struct MemoryVolume {
  storage::FaultyFileSystem files;
  storage::MemoryRecordStores stores;
  const std::unique_ptr<storage::Volume> volume =
      storage::Volume::Open(files, stores, "/data").value();
};

}  // namespace stepwell::server
