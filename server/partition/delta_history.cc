#include "server/partition/delta_history.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "proto/tensors.h"
#include "tensor/chunks.h"
#include "tensor/differences.h"

namespace stepwell::server {
namespace {

constexpr size_t kMostBases = 8;
// The step that readers hold, and the one that they are being sent. The count of a base's readers
// is only a hint, so these stay whatever it says.
constexpr size_t kFewestBases = 2;
constexpr absl::Duration kBaseLife = absl::Hours(1);

// So that a burst of large steps, as at the start of training, is not taken for the rule.
constexpr int kUselessBasesBeforePause = 3;
constexpr int kLongestPauseLog2 = 6;

// Estimates how many elements of `tensors` have changed since `base`, for each byte that they take
// to send, from evenly spaced samples.
double SampleDensity(const DeltaBase& base, const TensorList& list,
                     std::span<const uint32_t> tensors, std::span<const BufferRef> values,
                     v1::DType wire) {
  constexpr size_t kSamples = 256;
  constexpr size_t kSampleElements = 128;
  uint64_t elements = 0;
  for (const uint32_t tensor : tensors) elements += list.elements(tensor);
  // Odd, so that the samples do not all fall in the same columns of a matrix.
  const uint64_t stride = std::max<uint64_t>(elements / kSamples, kSampleElements) | 1;
  std::vector<uint32_t> changed;
  std::vector<std::byte> old_scratch;
  std::vector<std::byte> new_scratch;
  size_t bytes = 0;
  uint64_t at = 0;
  for (const uint32_t tensor : tensors) {
    const DType held_as = FromProto(list[tensor].dtype());
    const DType sent_as = FromProto(SentAs(list[tensor], wire));
    for (; at < list.elements(tensor); at += stride) {
      const size_t number = list.first_chunk(tensor) + at / kChunkElements;
      const BufferRef before = base.Chunk(number);
      if (!before) continue;
      const auto sample = [&](const Buffer& chunk, std::vector<std::byte>& scratch) {
        const auto rest = chunk.bytes().subspan(at % kChunkElements * ElementBytes(held_as));
        const size_t size = std::min(rest.size(), kSampleElements * ElementBytes(held_as));
        return AsSent(rest.first(size), held_as, sent_as, scratch);
      };
      const std::span<const std::byte> now = sample(*values[number], new_scratch);
      FindDifferences(sample(*before, old_scratch), now, ElementBytes(sent_as), 0, changed);
      bytes += now.size();
    }
    at -= list.elements(tensor);
  }
  return static_cast<double>(changed.size()) / static_cast<double>(std::max<size_t>(bytes, 1));
}

}  // namespace

BufferRef DeltaOffer::For(const DeltaBase::Span& span) const {
  if (too_dense && !base->Has(span.first_chunk, span.chunks)) return nullptr;
  return base->DeltaTo(step, span);
}

DeltaOffer DeltaHistory::Offer(const peer::Claim& claim, uint64_t step, const TensorList& list,
                               std::span<const uint32_t> included, std::vector<BufferRef> values) {
  // A version replaces chunks and never copies them, so its base costs no time.
  const bool published = list.size() > 0 && list[0].role() == v1::ROLE_PUBLISHED;
  const v1::DType wire = published ? v1::DTYPE_F32 : claim.wire();
  DeltaOffer offer{.step = step, .wire = claim.wire()};
  const auto held = Find(claim.held_step(), wire);
  if (held != kept_.end() && claim.held_tensors() > 0 && claim.held_step() != step) {
    unused_bases_ = 0;
    newcomers_paused_until_ = 0;
    --held->readers;
    held->used_at = absl::Now();
    offer.base = held->base;
    offer.covered.assign(std::min<size_t>(claim.held_tensors(), list.size()), true);
    for (const uint32_t tensor : claim.resend()) {
      if (tensor < offer.covered.size()) offer.covered[tensor] = false;
    }
    const double density = SampleDensity(*offer.base, list, included, values, wire);
    offer.too_dense = density > claim.changes_per_byte();
    if (!offer.too_dense) {
      dense_steps_ = 0;
      pause_until_ = 0;
    } else if (!published) {
      NoteTooDense(step, density);
      if (density > held->most_changes_per_byte) kept_.erase(held);
    }
  }
  const bool paused = (step < pause_until_ && claim.changes_per_byte() < density_) ||
                      (step < newcomers_paused_until_ && claim.held_tensors() == 0);
  if (!paused) Keep(claim, step, wire, std::move(values));
  if (!published) DropUnfollowed(step);
  Prune();
  return offer;
}

std::deque<DeltaHistory::Kept>::iterator DeltaHistory::Find(uint64_t step, v1::DType wire) {
  return std::ranges::find_if(
      kept_, [&](const Kept& each) { return each.step == step && each.wire == wire; });
}

void DeltaHistory::Keep(const peer::Claim& claim, uint64_t step, v1::DType wire,
                        std::vector<BufferRef> values) {
  auto kept = Find(step, wire);
  const bool is_new = kept == kept_.end();
  if (is_new) kept = kept_.insert(kept, {.step = step, .wire = wire});
  // It may have been released, or the model may have gained tensors.
  if (is_new || !kept->base->Has(0, values)) kept->base = all_.Add(std::move(values));
  if (is_new || claim.held_tensors() == 0 || claim.held_step() != step) ++kept->readers;
  kept->most_changes_per_byte = std::max(kept->most_changes_per_byte, claim.changes_per_byte());
  kept->used_at = absl::Now();
  kept->is_followed |= claim.held_tensors() > 0;
}

void DeltaHistory::DropUnfollowed(uint64_t step) {
  if (std::ranges::count(kept_, false, &Kept::is_followed) <= std::ptrdiff_t{kFewestBases}) return;
  kept_.erase(std::ranges::find(kept_, false, &Kept::is_followed));
  if (++unused_bases_ < kUselessBasesBeforePause) return;
  newcomers_paused_until_ = step + (uint64_t{1} << kLongestPauseLog2);
}

void DeltaHistory::NoteTooDense(uint64_t step, double changes_per_byte) {
  if (std::exchange(last_dense_step_, step) == step) return;
  density_ = changes_per_byte;
  dense_steps_ = std::min(dense_steps_ + 1, kUselessBasesBeforePause + kLongestPauseLog2);
  if (dense_steps_ < kUselessBasesBeforePause) return;
  pause_until_ = step + (uint64_t{1} << (dense_steps_ - kUselessBasesBeforePause));
}

void DeltaHistory::NoteChange(uint64_t step) {
  for (Kept& each : kept_) {
    if (each.step == step) each.used_at = absl::Now();
  }
  Prune();
}

void DeltaHistory::Clear() {
  for (const Kept& each : std::exchange(kept_, {})) each.base->Release();
}

void DeltaHistory::Prune() {
  if (kept_.empty()) return;
  const absl::Time stale = absl::Now() - kBaseLife;
  const uint64_t recent = kept_[kept_.size() - std::min(kept_.size(), kFewestBases)].step;
  std::erase_if(kept_, [&](const Kept& each) {
    return each.used_at < stale || (each.step < recent && each.readers <= 0);
  });
  while (kept_.size() > (all_.crowded() ? kFewestBases : kMostBases)) kept_.pop_front();
}

}  // namespace stepwell::server
