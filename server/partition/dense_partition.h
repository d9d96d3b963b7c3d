#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/random_id.h"
#include "server/partition/adaptor.h"
#include "server/partition/delta_history.h"
#include "server/partition/model_memory.h"
#include "server/partition/narrowed_chunks.h"
#include "server/partition/pins.h"
#include "server/partition/tensor_list.h"
#include "server/partition/workspace.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

class TableSet;

inline std::span<const uint32_t> AsSpan(
    const google::protobuf::RepeatedField<uint32_t>& positions) {
  return {positions.data(), static_cast<size_t>(positions.size())};
}

// Some tensors of one step, held still while they are read.
struct PinnedTensors {
  std::shared_ptr<const void> source;  // What `chunks` must not outlive, if anything.
  TensorListRef list;
  std::vector<uint32_t> included;            // Positions in `list`, rising.
  std::unique_ptr<ChunkSource> chunks;       // Of the included tensors.
  bool with_rows = false;                    // Whether the reader wants the rows that follow them.
  std::shared_ptr<NarrowedChunks> narrowed;  // Shared by the readers of that step. May be null.
  DeltaOffer deltas;
};

// The dense tensors of one model on one server, with their optimizer state. It lists the model's
// tables too, and counts their steps.
//
// Every change comes in two halves. The first can fail, and leaves nothing that a reader could see;
// the second cannot fail. The caller commits in between, which is what makes a change atomic.
// Not thread-safe.
class DensePartition {
 public:
  // `name` stands for the model in the memory log.
  DensePartition(Workspace& workspace, absl::Duration pin_lease, std::string name = "model");
  ~DensePartition();

  // The memory to reserve for `tensors`: their values, one gradient, and at least `slots` slots of
  // optimizer state for each parameter. A tensor on disk needs only its gradient, and a published
  // tensor only its values. Tables reserve their memory as they grow.
  static uint64_t Footprint(const TensorList& tensors, size_t slots);

  // The fewest slots that any of its parameters has been promised.
  size_t PromisedSlots() const;

  const TensorListRef& tensors() const { return list_; }
  // How many steps have updated a tensor or a table.
  uint64_t steps(uint32_t index) const { return tensors_[index].steps; }
  ModelMemory memory() const;
  // The size of the values, which is also the most that a step logs.
  uint64_t value_bytes() const { return value_bytes_; }
  // At least the size of the values and the optimizer state.
  uint64_t state_bytes() const { return footprint_ + disk_bytes_ - gradient_bytes_; }

  // Makes its share of the memory budget at least `bytes`, until ReleaseSurplus.
  absl::Status ReserveAtLeast(uint64_t bytes);
  // Gives back what was reserved for a change that is not coming.
  void ReleaseSurplus();
  // Takes room on the disk for those of `upload`'s `chunks` that Install will move there.
  absl::Status ReserveDisk(const TensorList& upload, std::span<const BufferRef> chunks);

  // These pass the memory reservation from a partition that is about to be destroyed to its
  // replacement, so that nobody else can take it in between.
  MemoryBudget::Reservation TakeReservation() { return std::move(memory_); }
  void AdoptReservation(MemoryBudget::Reservation memory) { memory_ = std::move(memory); }

  // Checks that `upload` can be installed, and reserves its footprint. It has only new tensors, and
  // state for those or for parameters that are here.
  absl::Status PrepareInstall(const TensorList& upload, size_t slots);
  // Adds the tensors, and replaces the state of each parameter that `upload` has state for.
  void Install(const TensorList& upload, std::vector<BufferRef> chunks, size_t slots,
               uint64_t step);
  // Call it after installing all of `record`. Its tensors then need not be written again until they
  // change.
  void KeepVersions(const stored::Manifest& record);

  // Comes before PrepareStep, and opens the model's step `number` in the memory log, unless that is
  // open already.
  void BeginStep(uint64_t number, size_t tensors);
  // Switches to `list`, which TensorList::Amended made from the current one, and frees the tensors
  // that it removes. A table in `amendments` also takes its count of steps from there.
  void Amend(TensorListRef list,
             const google::protobuf::RepeatedPtrField<v1::Tensor>& amendments = {});

  // Gets `tensors` ready to be stepped, and `set` to be replaced. It creates missing optimizer
  // state, and copies the chunks that readers have pinned, or reserves memory for ApplyStep to copy
  // them. If the copies do not fit, it revokes clients' pins, and then waits for the server's own.
  absl::Status PrepareStep(std::span<const uint32_t> tensors, const OptimizerAdaptor& adaptor,
                           std::span<const uint32_t> set = {});
  // Applies a step right after PrepareStep: first the values that it sets, and then its gradients.
  // Returns false if a new value is not finite.
  [[nodiscard]] bool ApplyStep(const stored::Stepped& step, std::vector<BufferRef> folded,
                               const OptimizerAdaptor& adaptor);

  // Reserves `bytes` beside the present values, for the next version and its list of `new_tensors`.
  // Short of memory, it ends readers' holds on older versions as PrepareStep does.
  absl::Status ReserveForVersion(uint64_t bytes, size_t new_tensors);
  // Takes a published model's next list, and all its chunks.
  void Replace(TensorListRef list, std::vector<BufferRef> values, uint64_t step);

  // The chunks of all the values, which are null for a tensor on disk. Holding one pins it.
  std::vector<BufferRef> Values() const;
  // What a client lacks if it has the first `known_tensors` as they were at `step`, but for those
  // in `resend`.
  PinnedTensors PinChanges(uint64_t step, size_t known_tensors,
                           std::span<const uint32_t> resend = {});
  // Pins all values and optimizer state. The list also has the counts of steps and, if `tables` is
  // given, the tables' cutoffs.
  PinnedTensors PinWithState(Holder holder, const TableSet* tables = nullptr);
  // The version of each tensor in the list that PinWithState gives. See stored::Manifest.
  std::vector<uint64_t> Versions() const;

 private:
  struct Tensor {
    std::vector<Chunk> chunks;
    uint64_t steps = 0;       // How many steps have updated it.
    uint64_t changed_at = 0;  // The model's step when it last changed.
    uint64_t version = 0;
    // The slots that are part of the model. Every shard lists them alike, even with no chunks.
    std::vector<std::string> slots;
    size_t reserved_slots = 0;
    v1::Optimizer::KindCase optimizer = v1::Optimizer::KIND_NOT_SET;  // Set by its first step.
    optim::Scalars scalars;

    // These copy `steps`, `optimizer` and `scalars` from and to `spec`.
    void ReadProgress(const v1::Tensor& spec);
    void WriteProgress(v1::Tensor& spec) const;
  };

  void NoteChange(Tensor& tensor, uint64_t step);
  void NoteSlots(uint32_t index, const optim::SlotSpecs& used);
  // Checks that a parameter can be stepped, and reserves its state. Returns the memory that the
  // step takes while it runs.
  absl::StatusOr<uint64_t> AdmitStep(uint32_t index, const OptimizerAdaptor& adaptor);
  absl::Status ReserveSlots(uint32_t index, const optim::SlotSpecs& needed);
  absl::StatusOr<TensorListRef> Extended(const TensorList& upload) const;
  // Works out the footprint and the sizes afresh.
  void Measure();
  // The parameters that share their values with the one at `index`, itself included. Empty if none
  // does.
  std::span<const uint32_t> SharersOf(uint32_t index) const;
  void CopyToSharers(uint32_t index);
  // Notes any damage to a chunk on disk. Call it before the chunk is changed or copied, which would
  // give the damage a valid checksum.
  void CheckIntact(const Chunk& chunk);
  bool Unshare(uint32_t index, Chunk& chunk, bool within_budget);
  void ReplaceWithCopy(uint32_t index, BufferRef& buffer, MemoryBudget::Reservation cost);
  bool StepChunk(const stored::Stepped& step, int position, Chunk& chunk, const Buffer& gradient,
                 const OptimizerAdaptor& adaptor);
  bool StepWhole(const stored::Stepped& step, int position, std::span<const BufferRef> gradient,
                 const OptimizerAdaptor& adaptor);

  // These tell the memory log, if it is listening.
  void LogOutputs(uint32_t index, std::string_view operation) const;
  static void RetireIfPinned(const BufferRef& buffer, const Origin& origin);

  Workspace& workspace_;
  const absl::Duration pin_lease_;
  const std::string name_;
  uint64_t open_step_ = 0;            // The model's number for the step that is open.
  int64_t step_id_ = kUnknownStep;    // The memory log's id for that step.
  MemoryBudget::Reservation memory_;  // At least `footprint_`.
  MemoryBudget::Reservation copies_;  // For the pinned chunks that ApplyStep is to copy.
  DiskDevice::Reservation install_room_;
  uint64_t footprint_ = 0;
  uint64_t value_bytes_ = 0;
  uint64_t gradient_bytes_ = 0;
  uint64_t disk_bytes_ = 0;  // Of values and state, which `footprint_` leaves out.
  uint64_t disk_value_bytes_ = 0;
  TensorListRef list_ = std::make_shared<TensorList>();
  std::vector<Tensor> tensors_;
  uint64_t last_version_ = RandomId();  // So that no other process or timeline repeats one.
  Pins pins_;
};

// The total size of `chunks`, in bytes.
uint64_t SizeOfChunks(std::span<const BufferRef> chunks);

// Whether a tensor's values and state are on the disk device. Small ones are not worth it.
bool IsOnDisk(const v1::Tensor& tensor);
Device& DeviceOf(const v1::Tensor& tensor, Workspace& workspace);
// How many chunks of `tensors` are on the disk device.
size_t ChunksOnDisk(const TensorList& tensors);
// Returns `chunk` if it is on the device of `tensor`, and otherwise a copy on that device.
BufferRef ToDeviceOf(const v1::Tensor& tensor, BufferRef chunk, Workspace& workspace);

// The gradient of the tensor or table that is at `position` among those of `step`, clipped. If that
// changes it, it is a copy in `scratch`, since the log may still be reading the original.
std::span<const float> Clipped(std::span<const float> gradient, const stored::Stepped& step,
                               int position, std::vector<float>& scratch);

// The refusal of a model that needs more memory than is `available`, out of `limit`.
absl::Status NoMemoryForModel(uint64_t needed, uint64_t available, uint64_t limit);
// The same for a published model's next version.
absl::Status NoMemoryForVersion(uint64_t needed, uint64_t available);

}  // namespace stepwell::server
