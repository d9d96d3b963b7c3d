#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/status_macros.h"
#include "tests/fakes/memory_volume.h"
#include "tests/simulation/fate.h"

namespace stepwell::simulation {

// A volume that outlives its server, and whose journal's writes may fail with the outcome in doubt.
class Disk final : public storage::Volume, private storage::Journal {
 public:
  // Unless `syncs`, the latest entry of the journal is lost in a crash.
  Disk(Fate& fate, bool syncs) : fate_(fate), syncs_(syncs) {}

  void Reopen() {
    health_ = absl::OkStatus();
    lost_ = unsynced_;
  }

  storage::Recorder& recorder() override { return memory_->recorder(); }
  storage::Journal& journal() override { return *this; }
  stored::VolumeLabel label() const override { return memory_->label(); }
  uint64_t FreeBytes() const override { return memory_->FreeBytes(); }
  absl::Status health() const override { return health_; }

  absl::StatusOr<std::unique_ptr<storage::RowStore>> NewRowStore(uint64_t memory_bytes) override {
    return memory_->NewRowStore(memory_bytes);
  }

  absl::Status SaveLabel(const stored::VolumeLabel& label) override {
    RETURN_IF_ERROR(health_);
    return memory_->SaveLabel(label);
  }

 private:
  absl::Status Append(uint64_t model, uint64_t position, const stored::LogEntry& entry,
                      std::span<const BufferRef> chunks) override {
    RETURN_IF_ERROR(health_);
    if (fate_.Strikes("write in doubt")) {
      health_ = Unavailable("a write failed");
      if (fate_.Below(2) == 0) return health_;
    }
    RETURN_IF_ERROR(memory_->journal().Append(model, position, entry, chunks));
    if (!syncs_) unsynced_ = {model, position};
    if (lost_ == unsynced_) lost_ = {};
    return health_;
  }

  absl::Status Replay(uint64_t model, uint64_t after, Device& device, Visitor visit) override {
    return memory_->journal().Replay(model, after, device,
                                     [&](uint64_t position, const auto& entry, Load load) {
                                       if (lost_ == std::pair(model, position))
                                         return absl::OkStatus();
                                       return visit(position, entry, load);
                                     });
  }

  void Cut(uint64_t model) override { memory_->journal().Cut(model); }

  absl::Status Truncate(uint64_t model, uint64_t through) override {
    RETURN_IF_ERROR(health_);
    return memory_->journal().Truncate(model, through);
  }

  absl::StatusOr<std::vector<uint64_t>> Models() override { return memory_->journal().Models(); }

  Fate& fate_;
  const bool syncs_;
  const std::unique_ptr<storage::Volume> memory_ = storage::NewMemoryVolume();
  absl::Status health_;
  std::pair<uint64_t, uint64_t> unsynced_;  // A model and a position, as is `lost_`.
  std::pair<uint64_t, uint64_t> lost_;
};

}  // namespace stepwell::simulation
