#include "server/partition/pins.h"

#include <algorithm>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "server/partition/disk_device.h"

namespace stepwell::server {

class Pins::Pin {
 public:
  Pin(std::vector<BufferRef> chunks, Holder holder) : holder_(holder), unread_(std::move(chunks)) {
    std::ranges::reverse(unread_);
  }

  Holder holder() const { return holder_; }

  absl::StatusOr<BufferRef> Take() {
    const absl::MutexLock lock(&mu_);
    if (unread_.empty()) {
      return Unavailable("this read fell too far behind the training, and the step that it held ",
                         "was released; read again");
    }
    last_read_ = absl::Now();
    BufferRef chunk = std::move(unread_.back());
    unread_.pop_back();
    return chunk;
  }

  void ReleaseIfIdleSince(absl::Time cutoff) {
    const absl::MutexLock lock(&mu_);
    if (last_read_ < cutoff) unread_.clear();
  }

  bool released() const {
    const absl::MutexLock lock(&mu_);
    return unread_.empty();
  }

  void AwaitRelease() {
    const absl::MutexLock lock(&mu_);
    mu_.Await(absl::Condition(
        +[](std::vector<BufferRef>* v) { return v->empty(); }, &unread_));
  }

 private:
  const Holder holder_;
  mutable absl::Mutex mu_;
  std::vector<BufferRef> unread_ ABSL_GUARDED_BY(mu_);  // The next is last.
  absl::Time last_read_ ABSL_GUARDED_BY(mu_) = absl::Now();
};

class Pins::Reader final : public ChunkSource {
 public:
  Reader(std::shared_ptr<Pin> pin, Device& memory, std::shared_ptr<std::atomic<bool>> damaged)
      : pin_(std::move(pin)), memory_(memory), damaged_(std::move(damaged)) {}
  ~Reader() override { pin_->ReleaseIfIdleSince(absl::InfiniteFuture()); }

  absl::StatusOr<BufferRef> Next() override {
    ASSIGN_OR_RETURN(const BufferRef chunk, pin_->Take());
    if (!DiskDevice::IsIntact(*chunk)) *damaged_ = true;
    if (*damaged_) {
      return StateLost("the disk has damaged the working copy of a tensor; restart the server, ",
                       "which builds it again from the snapshot and the log");
    }
    return &chunk->device() == &memory_ ? chunk : memory_.Copy(*chunk);
  }

 private:
  const std::shared_ptr<Pin> pin_;
  Device& memory_;
  const std::shared_ptr<std::atomic<bool>> damaged_;
};

std::unique_ptr<ChunkSource> Pins::Add(std::vector<BufferRef> chunks, Holder holder) {
  if (pins_.size() >= sweep_at_) {
    std::erase_if(pins_, [](const std::shared_ptr<Pin>& pin) { return pin->released(); });
    sweep_at_ = 2 * pins_.size();
  }
  pins_.push_back(std::make_shared<Pin>(std::move(chunks), holder));
  return std::make_unique<Reader>(pins_.back(), memory_, damaged_);
}

void Pins::RevokeIdleSince(absl::Time cutoff) {
  for (const std::shared_ptr<Pin>& pin : pins_) {
    if (pin->holder() == Holder::kClient) pin->ReleaseIfIdleSince(cutoff);
  }
}

void Pins::AwaitServer() {
  for (const std::shared_ptr<Pin>& pin : pins_) {
    if (pin->holder() == Holder::kServer) pin->AwaitRelease();
  }
}

}  // namespace stepwell::server
