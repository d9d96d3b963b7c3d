#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/payload.h"
#include "server/partition/blob.h"
#include "server/partition/scratch_file.h"
#include "server/partition/staged_rows.h"
#include "server/partition/tensor_list.h"
#include "server/partition/workspace.h"

namespace stepwell::server {

using Slices = google::protobuf::RepeatedPtrField<v1::Slice>;

// The values that one client is sending: copied out of its frames, widened to float32 and checked,
// where they can do no harm until a commit takes them. What the memory budget has no room for goes
// to a scratch file, so that no sender ever waits for another's memory.
//
// One thread fills it. After Finish, different chunks may be read or taken concurrently.
class StagedValues {
 public:
  enum class Purpose {
    kPush,     // Gradients, rows' too, and buffers, for any of the tensors.
    kSet,      // The values that a push sets.
    kUpload,   // Initial values and optimizer state, for all of them, and any rows.
    kRows,     // Rows to write, and nothing else.
    kPublish,  // All of them, as they are or as deltas.
  };

  // The contents of any attachments go to `contents`, which must outlive the filling.
  StagedValues(TensorListRef tensors, Purpose purpose, Workspace& workspace,
               BlobWriter* contents = nullptr);

  // After each frame that adds to them, `watcher` is shown the gradients that have arrived, from
  // the model's first chunk up to the first gap.
  void WatchGradients(std::function<void(std::span<const BufferRef>)> watcher) {
    watcher_ = std::move(watcher);
  }

  // Takes in one frame. May block on the scratch file. An error names the tensor and the remedy,
  // and leaves this object fit only to be destroyed.
  absl::Status Add(const Slices& slices, Payload& data);

  // Fails if a tensor is incomplete.
  absl::Status Finish() const;

  // Not OK if the scratch file failed, so that values were dropped. Add does not fail for that,
  // because these may turn out to be a retry, which has to be answered and not refused.
  const absl::Status& kept() const;

  const TensorList& tensors() const { return *tensors_; }
  bool empty() const { return empty_; }
  bool has_gradients() const { return has_gradients_; }
  bool Has(uint32_t tensor) const { return tensor < sent_.size() && sent_[tensor].has_value(); }

  // The values that a push sets, which are kept apart from its gradients. Null if there are none.
  StagedValues* sets() const { return sets_.get(); }
  bool Sets(uint32_t tensor) const { return sets_ && sets_->Has(tensor); }
  bool SetsAParameter() const;
  // The tensors for which a push has a value, to set or to merge.
  std::vector<uint32_t> Valued() const;

  // What was sent for tables. Has is always false for a table.
  StagedRows& rows() { return rows_; }
  const StagedRows& rows() const { return rows_; }

  // A digest of which tensors were sent or set, so that shards can check that they were sent the
  // same ones. It leaves out those that the `current` list has removed, since one shard may already
  // have known of the removal.
  uint64_t Digest(const TensorList& current) const;

  // Hands over a chunk of a tensor that was sent. Each may be taken once, and only if kept() is OK.
  absl::StatusOr<BufferRef> Take(uint32_t tensor, size_t chunk);
  // The size of the buffer that Take returns.
  size_t BytesOf(uint32_t tensor, size_t chunk) const { return At(tensor, chunk).bytes; }
  // Whether the chunk is a sparse chunk of a gradient or, for a publisher, the delta of the span
  // that starts there. The other chunks of such a span must not be taken.
  bool IsEncoded(uint32_t tensor, size_t chunk) const { return At(tensor, chunk).encoded; }
  // For a caller that is about to reserve the memory of what it will take.
  void ReleaseReservation() { memory_.ShrinkTo(0); }

  // A float chunk's sum of squares, if staging computed it.
  std::optional<double> SumOfSquares(uint32_t tensor, size_t chunk) const;

 private:
  struct Chunk {
    BufferRef buffer;  // Null if it is in the scratch file.
    uint64_t file_offset = 0;
    size_t bytes = 0;
    bool encoded = false;
    std::optional<double> sum_of_squares;
  };

  const Chunk& At(uint32_t tensor, size_t chunk) const {
    return chunks_[tensors_->first_chunk(tensor) + chunk];
  }
  absl::Status AddSlice(const v1::Slice& slice, Payload& data);
  absl::StatusOr<uint32_t> Resolve(const v1::Slice& slice) const;
  absl::Status Append(uint32_t tensor, uint64_t count, v1::DType dtype, Payload& data);
  absl::Status AppendToChunk(uint32_t tensor, size_t count, v1::DType dtype, Payload& data);
  absl::Status AppendEncoded(uint32_t tensor, const v1::Slice& slice, Payload& data);
  absl::Status CheckEncoded(uint32_t tensor, const v1::Slice& slice) const;
  void Place(uint32_t tensor, Chunk& chunk, size_t bytes);
  Origin OriginOf(uint32_t tensor) const;
  absl::StatusOr<double> Check(uint32_t tensor, uint64_t first,
                               std::span<const float> values) const;
  size_t ChunkBytes(uint32_t tensor, size_t chunk) const;

  const TensorListRef tensors_;
  const Purpose purpose_;
  Workspace& workspace_;
  BlobWriter* const contents_;
  MemoryBudget::Reservation memory_;
  std::vector<std::optional<uint64_t>> sent_;  // Elements so far, for each tensor that has begun.
  std::vector<Chunk> chunks_;
  std::function<void(std::span<const BufferRef>)> watcher_;
  std::vector<BufferRef> watched_;
  StagedRows rows_;
  std::unique_ptr<StagedValues> sets_;
  bool empty_ = true;
  bool has_gradients_ = false;
  std::unique_ptr<ScratchFile> file_;
  uint64_t file_bytes_ = 0;
  absl::Status kept_;
};

}  // namespace stepwell::server
