#include "tests/simulation/disk.h"

#include <exception>
#include <functional>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/partition/limits.h"

namespace stepwell::simulation {

Disk::Disk(Fate& fate, size_t machine)
    : fate_(fate), machine_(machine), files_(fate.Below(SIZE_MAX)) {
  files_.SetHook(std::bind_front(&Disk::BeforeOperation, this));
  records_.SetWriteHook([this](uint64_t /*bytes*/) { return ChooseFault(Operation::kWrite); });
}

absl::Status Disk::Open() {
  ASSIGN_OR_RETURN(volume_, storage::Volume::Open(files_, records_, "/data"));
  return absl::OkStatus();
}

void Disk::Close() {
  volume_.reset();
  log_syncs_ = true;
  if (fate_.Below(3) == 0) return files_.Crash();
  fate_.Note("power cut");
  files_.CutPower();
  for (const auto& [path, contents] : std::exchange(last_synced_, {})) {
    files_.SetContents(path, contents);
  }
}

void Disk::Stir() {
  if (!fate_.disks_fill) return;
  if (fate_.Below(4) == 0) MakeRoom();
  // The server notices this, since less is free than its margin.
  if (fate_.Strikes("disk filled", 2)) {
    files_.SetCapacity(files_.used_bytes() + server::kDiskMargin * 3 / 4);
  }
  // The server cannot notice this until a write fails.
  if (fate_.Strikes("quota used up", 2)) over_quota_ = true;
}

void Disk::MakeRoom() {
  files_.SetCapacity(uint64_t{1} << 50);
  over_quota_ = false;
}

absl::Status Disk::BeforeOperation(Operation operation, const Path& path) {
  spdlog::debug("machine {}: operation {} on {}", machine_, static_cast<int>(operation),
                path.native());
  // Reads of a catalog entry never fail here. The entry would count as damaged, which only an
  // operator can repair.
  const bool reads_entry =
      operation < Operation::kCreate &&
      (path.filename() == "entry" || path.parent_path().filename() == "models");
  if (!reads_entry) RETURN_IF_ERROR(ChooseFault(operation));
  if (operation == Operation::kRemove) {
    records_.Forget(path);
    last_synced_.clear();
  } else if (operation == Operation::kSync && log_syncs_) {
    last_synced_.erase(path);
  } else if (operation == Operation::kWrite && !log_syncs_ && !last_synced_.contains(path) &&
             path.parent_path().parent_path().filename() == "logs" &&
             !path.parent_path().has_extension()) {
    last_synced_[path] = files_.Contents(path);
  }
  return absl::OkStatus();
}

absl::Status Disk::ChooseFault(Operation operation) {
  if (std::uncaught_exceptions() > 0) return Unavailable("the server has died");
  if (operation < Operation::kCreate) {
    const bool fails = fate_.Below(16) == 0 && fate_.Strikes("read failed");
    return fails ? Unavailable("a read failed") : absl::OkStatus();
  }
  // A change takes many operations, so each is at less risk than a message.
  if (fate_.Below(4) == 0 && fate_.Strikes("write in doubt")) return Unavailable("a write failed");
  if (fate_.Below(4) == 0 && fate_.Strikes("killed in mid-write")) throw Crash{machine_};
  // Where a file system copies on write, even an overwrite needs room.
  const bool needs_room = operation != Operation::kSync && operation != Operation::kRemove &&
                          operation != Operation::kSyncDirectory;
  if (!over_quota_ || !needs_room || fate_.Below(2) == 0) return absl::OkStatus();
  fate_.Note("write refused");
  return ResourceExhausted("the quota is used up");
}

}  // namespace stepwell::simulation
