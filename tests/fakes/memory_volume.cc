#include "tests/fakes/memory_volume.h"

#include <limits>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "storage/label.h"
#include "tests/fakes/memory_journal.h"
#include "tests/fakes/memory_row_store.h"

namespace stepwell::storage {
namespace {

class MemoryVolume final : public Volume {
 public:
  explicit MemoryVolume(std::unique_ptr<Recorder> recorder) : recorder_(std::move(recorder)) {}

  Recorder& recorder() override { return *recorder_; }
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
  const std::unique_ptr<Recorder> recorder_;
  MemoryJournal journal_;
  mutable absl::Mutex mu_;
  stored::VolumeLabel label_ ABSL_GUARDED_BY(mu_) = NewLabel();
};

}  // namespace

std::unique_ptr<Volume> NewMemoryVolume(std::unique_ptr<Recorder> recorder) {
  return std::make_unique<MemoryVolume>(std::move(recorder));
}

}  // namespace stepwell::storage
