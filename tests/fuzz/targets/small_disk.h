#pragma once

#include <memory>

#include "base/check.h"
#include "server/partition/limits.h"
#include "storage/volume/volume.h"
#include "tests/fakes/faulty_file_system.h"
#include "tests/fakes/memory_record_store.h"

namespace stepwell::fuzz {

// A disk on the heap with little room, and with the same ids in every run.
class SmallDisk {
 public:
  explicit SmallDisk(uint64_t id = 1) {
    files_.SetCapacity(server::kDiskMargin + (uint64_t{16} << 20));
    CutPower();
    const auto fix = [id](stored::VolumeLabel& label) {
      label.set_id(id);
      label.set_last_generation(uint64_t{1} << 60);  // Later than the clock.
    };
    STEPWELL_CHECK(volume_->EditLabel(fix).ok());
  }

  storage::Volume& volume() { return *volume_; }

  // Loses what was not synced, and opens a new volume. Nothing may still be using the old one.
  void CutPower() {
    files_.CutPower();
    volume_ = storage::Volume::Open(files_, records_, "/data").value();
  }

 private:
  storage::FaultyFileSystem files_;
  storage::MemoryRecordStores records_;
  std::unique_ptr<storage::Volume> volume_;
};

}  // namespace stepwell::fuzz
