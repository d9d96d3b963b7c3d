#include "server/partition/delta_base.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "base/copy.h"
#include "proto/delta.h"
#include "tensor/casts.h"

namespace stepwell::server {
namespace {

// A reader is sent the latest step, so only those that are still downloading need an earlier one.
constexpr size_t kStepsWithDeltas = 2;

}  // namespace

std::shared_ptr<DeltaBase> DeltaBases::Add(std::vector<BufferRef> chunks) {
  auto base = std::make_shared<DeltaBase>(*this, std::move(chunks));
  const absl::MutexLock lock(&mu_);
  std::erase_if(bases_, [](const std::weak_ptr<DeltaBase>& each) { return each.expired(); });
  bases_.push_back(base);
  return base;
}

bool DeltaBases::Release() {
  const absl::MutexLock lock(&mu_);
  if (bases_.empty()) return false;
  const uint64_t reserved = budget_.reserved();
  for (const std::weak_ptr<DeltaBase>& each : std::exchange(bases_, {})) {
    if (const std::shared_ptr<DeltaBase> base = each.lock()) base->Release();
  }
  return budget_.reserved() < reserved;
}

BufferRef DeltaBase::Chunk(size_t number) const {
  const absl::MutexLock lock(&mu_);
  return number < chunks_.size() ? chunks_[number] : nullptr;
}

bool DeltaBase::Has(size_t first, std::span<const BufferRef> chunks) const {
  const absl::MutexLock lock(&mu_);
  return first + chunks.size() <= chunks_.size() &&
         std::ranges::equal(chunks, std::span(chunks_).subspan(first, chunks.size()));
}

BufferRef DeltaBase::DeltaTo(uint64_t step, const Span& span) {
  absl::ReleasableMutexLock lock(&mu_);
  if (chunks_.empty()) return nullptr;
  std::shared_ptr<Encoded>& slot = deltas_[step][span.first_chunk];
  if (!slot) slot = std::make_shared<Encoded>();
  const std::shared_ptr<Encoded> encoded = slot;
  if (deltas_.size() > kStepsWithDeltas) deltas_.erase(deltas_.begin());
  lock.Release();
  absl::call_once(encoded->made, [&] { encoded->delta = Encode(span); });
  return encoded->delta;
}

BufferRef DeltaBase::Encode(const Span& span) const {
  DeltaEncoder encoder(ElementBytes(span.sent_as));
  std::vector<std::byte> old_scratch;
  std::vector<std::byte> new_scratch;
  for (size_t index = 0; index < span.chunks.size(); ++index) {
    const BufferRef before = Chunk(span.first_chunk + index);
    if (!before) return nullptr;
    encoder.Add(AsSent(before->bytes(), span.held_as, span.sent_as, old_scratch),
                AsSent(span.chunks[index]->bytes(), span.held_as, span.sent_as, new_scratch));
  }
  const std::optional<std::string> bytes = encoder.Finish();
  ++all_.encodings_;
  MemoryBudget::Reservation cost(all_.budget_);
  if (!bytes || !cost.TryGrowIntoSpare(bytes->size())) return nullptr;
  BufferRef delta = all_.device_.Allocate(bytes->size(), {kNetworkStep, "delta"});
  delta->Retire(std::move(cost));
  CopyBlock(std::as_bytes(std::span(*bytes)), delta->bytes().data());
  return delta;
}

void DeltaBase::Release() {
  const absl::MutexLock lock(&mu_);
  chunks_.clear();
  deltas_.clear();
}

std::span<const std::byte> AsSent(std::span<const std::byte> chunk, DType held_as, DType sent_as,
                                  std::vector<std::byte>& scratch) {
  if (held_as == sent_as) return chunk;
  const std::span floats(reinterpret_cast<const float*>(chunk.data()),
                         chunk.size() / sizeof(float));
  scratch.resize(floats.size() * ElementBytes(sent_as));
  EncodeFloats(floats, sent_as, scratch);
  return scratch;
}

}  // namespace stepwell::server
