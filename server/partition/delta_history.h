#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "absl/time/time.h"
#include "server/partition/delta_base.h"
#include "server/partition/tensor_list.h"
#include "stepwell/peer/peer.pb.h"

namespace stepwell::server {

// The deltas that one reader may be sent in place of values.
struct DeltaOffer {
  // Whether the reader holds that tensor as `base` has it.
  bool Covers(uint32_t tensor) const { return tensor < covered.size() && covered[tensor]; }
  // Null if the span is to be sent whole. May block.
  BufferRef For(const DeltaBase::Span& span) const;

  std::shared_ptr<DeltaBase> base;
  std::vector<bool> covered;
  uint64_t step = 0;               // The step that the reader is being sent.
  v1::DType wire = v1::DTYPE_F32;  // Of parameters, in all the base's deltas.
  // So much has changed that this reader wants a delta only where nothing has.
  bool too_dense = false;
};

// Which steps of one replica are kept as bases. A step is kept only when a reader that takes deltas
// is sent it, so a model that nobody reads has none. Not thread-safe.
class DeltaHistory {
 public:
  explicit DeltaHistory(DeltaBases& all) : all_(all) {}

  // For a reader that holds what `claim` says, and is being sent the `included` tensors of `step`.
  // `values` are the chunks of all of `list`, or null where they are not in memory.
  DeltaOffer Offer(const peer::Claim& claim, uint64_t step, const TensorList& list,
                   std::span<const uint32_t> included, std::vector<BufferRef> values);

  // Call it when the replica changes from `step`. A base starts to age only once its step is no
  // longer the current one.
  void NoteChange(uint64_t step);
  // Releases all bases: at a new revision, whose readers are sent everything again, or when the
  // replica closes. Readers that are being sent deltas get the remaining spans whole.
  void Clear();

 private:
  struct Kept {
    uint64_t step = 0;
    v1::DType wire = v1::DTYPE_F32;
    std::shared_ptr<DeltaBase> base;
    // These two describe the readers that were sent this step, and have not been seen to move on.
    int64_t readers = 0;
    float most_changes_per_byte = 0;
    absl::Time used_at;
    bool is_followed = false;  // One of its readers had read the model before, so may return.
  };

  std::deque<Kept>::iterator Find(uint64_t step, v1::DType wire);
  void Keep(const peer::Claim& claim, uint64_t step, v1::DType wire, std::vector<BufferRef> values);
  // Drops the bases that are unlikely to be asked for.
  void Prune();
  void DropUnfollowed(uint64_t step);
  void NoteTooDense(uint64_t step, double changes_per_byte);

  DeltaBases& all_;
  std::deque<Kept> kept_;  // Oldest first.

  // A base makes the next step copy the chunks that it changes. After several steps that changed
  // too much for a delta, readers that accept fewer changes than `density_` get no base until step
  // `pause_until_`.
  int dense_steps_ = 0;
  uint64_t last_dense_step_ = 0;
  uint64_t pause_until_ = 0;
  double density_ = 0;
  // After several first-time readers have not come back, as evaluations do not, new readers get no
  // base until step `newcomers_paused_until_`.
  int unused_bases_ = 0;
  uint64_t newcomers_paused_until_ = 0;
};

// The type in which a tensor is sent to a client that asks for `wire`.
inline v1::DType SentAs(const v1::Tensor& tensor, v1::DType wire) {
  return tensor.role() == v1::ROLE_PARAMETER ? wire : tensor.dtype();
}

}  // namespace stepwell::server
