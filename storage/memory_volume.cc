#include "storage/memory_volume.h"

#include <limits>

#include "absl/synchronization/mutex.h"
#include "storage/label.h"
#include "storage/memory_journal.h"
#include "storage/memory_recorder.h"
#include "storage/memory_row_store.h"

namespace stepwell::storage {
namespace {

class MemoryVolume final : public Volume {
 public:
  Recorder& recorder() override { return recorder_; }
  Journal& journal() override { return journal_; }

  absl::StatusOr<std::unique_ptr<RowStore>> NewRowStore(uint64_t /*memory_bytes*/) override {
    return NewMemoryRowStore();
  }

  stored::VolumeLabel label() const override {
    const absl::MutexLock lock(&mu_);
    return label_;
  }

  absl::Status SaveLabel(const stored::VolumeLabel& label) override {
    const absl::MutexLock lock(&mu_);
    label_ = label;
    return absl::OkStatus();
  }

  uint64_t FreeBytes() const override { return std::numeric_limits<uint64_t>::max(); }
  absl::Status health() const override { return absl::OkStatus(); }

 private:
  MemoryRecorder recorder_;
  MemoryJournal journal_;
  mutable absl::Mutex mu_;
  stored::VolumeLabel label_ ABSL_GUARDED_BY(mu_) = NewLabel();
};

}  // namespace

std::unique_ptr<Volume> NewMemoryVolume() { return std::make_unique<MemoryVolume>(); }

}  // namespace stepwell::storage
