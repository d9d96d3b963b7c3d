#include "server/tables/pinned_rows.h"

#include <utility>

#include "base/status_macros.h"

namespace stepwell::server {
namespace {

class PinnedRows final : public ChunkSource {
 public:
  PinnedRows(std::unique_ptr<ChunkSource> chunks, std::vector<std::shared_ptr<RowPin>> pins)
      : chunks_(std::move(chunks)), pins_(std::move(pins)), in_memory_(pins_), in_store_(pins_) {}
  ~PinnedRows() override {
    for (const std::shared_ptr<RowPin>& pin : pins_) pin->Release();
  }

  absl::StatusOr<BufferRef> Next() override {
    RenewLeases();
    return chunks_->Next();
  }

  absl::StatusOr<BufferRef> NextRows() override {
    for (RenewLeases(); ready_.empty() && !in_store_.empty(); RenewLeases()) {
      RETURN_IF_ERROR(ReadMore());
    }
    if (ready_.empty()) return BufferRef();
    BufferRef rows = ready_.back().buffer();
    ready_.pop_back();
    return rows;
  }

 private:
  void RenewLeases() {
    if (absl::Now() < renewed_ + absl::Milliseconds(100)) return;
    renewed_ = absl::Now();
    for (const std::shared_ptr<RowPin>& pin : pins_) pin->Renew();
  }

  // Memory comes first, and every table's in turn, because there training has to make copies.
  absl::Status ReadMore() {
    const bool memory = !in_memory_.empty();
    std::vector<std::shared_ptr<RowPin>>& pins = memory ? in_memory_ : in_store_;
    turn_ = memory ? (turn_ + 1) % pins.size() : 0;
    RowPin& pin = *pins[turn_];
    ASSIGN_OR_RETURN(const bool more, memory ? pin.ReadMemory(ready_) : pin.ReadStore(ready_));
    if (!more) pins.erase(pins.begin() + static_cast<ptrdiff_t>(turn_));
    return absl::OkStatus();
  }

  const std::unique_ptr<ChunkSource> chunks_;
  const std::vector<std::shared_ptr<RowPin>> pins_;
  std::vector<std::shared_ptr<RowPin>> in_memory_;  // Those with more to read there.
  std::vector<std::shared_ptr<RowPin>> in_store_;
  size_t turn_ = 0;
  std::vector<RowBatch> ready_;
  absl::Time renewed_ = absl::InfinitePast();
};

}  // namespace

std::unique_ptr<ChunkSource> RowsAfter(std::unique_ptr<ChunkSource> chunks,
                                       std::vector<std::shared_ptr<RowPin>> pins) {
  return std::make_unique<PinnedRows>(std::move(chunks), std::move(pins));
}

}  // namespace stepwell::server
