#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>

#include "storage/volume/volume.h"
#include "tests/fakes/faulty_file_system.h"
#include "tests/fakes/memory_record_store.h"
#include "tests/simulation/fate.h"

namespace stepwell::simulation {

// The disk of one server, which outlives it. Any operation on it may fail, or throw Crash.
class Disk {
 public:
  Disk(Fate& fate, size_t machine);

  // Opens the volume for a server that is starting. It stays open until Close.
  absl::Status Open();
  storage::Volume& volume() { return *volume_; }

  // The server has died. The power may have gone too, which tears or loses what was not synced.
  void Close();

  // May fill the disk, use up its quota, or give the room back, as another program would.
  void Stir();
  void MakeRoom();

  // While this is off, the next power cut undoes what is written to a log, unless a later sync of
  // that file has come first.
  void SetLogSyncs(bool on) { log_syncs_ = on; }

 private:
  using Operation = storage::FaultyFileSystem::Operation;
  using Path = storage::FileSystem::Path;

  absl::Status BeforeOperation(Operation operation, const Path& path);
  absl::Status ChooseFault(Operation operation);

  Fate& fate_;
  const size_t machine_;
  storage::FaultyFileSystem files_;
  storage::MemoryRecordStores records_;
  std::unique_ptr<storage::Volume> volume_;
  bool over_quota_ = false;
  bool log_syncs_ = true;
  std::map<Path, std::string> last_synced_;  // The contents of the files that have missed a sync.
};

}  // namespace stepwell::simulation
