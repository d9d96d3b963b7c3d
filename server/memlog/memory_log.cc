#include "server/memlog/memory_log.h"

#include <string>
#include <utility>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "tensor/buffer.h"

namespace stepwell::server {
namespace {

using formats::MemoryEvent;

constexpr const char* kAllocator = "cpu";
constexpr absl::Duration kWriteEvery = absl::Milliseconds(50);

std::string MakerOf(const Origin& origin) {
  std::string maker(origin.operation);
  if (!origin.tensor.empty()) maker.append("/").append(origin.tensor);
  return maker;
}

uint64_t AddressOf(const Buffer& buffer) {
  return reinterpret_cast<uintptr_t>(buffer.bytes().data());
}

// A chunk is a run of a tensor's elements, so its shape has one dimension.
void DescribeChunk(const Buffer& buffer, const Origin& origin, int64_t id,
                   tensorflow::TensorDescription& tensor) {
  const bool integers = origin.dtype == DType::kI64;  // Nothing else but floats is held.
  const auto bytes = static_cast<int64_t>(buffer.size());
  tensor.set_dtype(integers ? tensorflow::DT_INT64 : tensorflow::DT_FLOAT);
  tensor.mutable_shape()->add_dim()->set_size(bytes / (integers ? 8 : 4));
  tensorflow::AllocationDescription& allocation = *tensor.mutable_allocation_description();
  allocation.set_requested_bytes(bytes);
  allocation.set_allocated_bytes(bytes);
  allocation.set_allocator_name(kAllocator);
  allocation.set_allocation_id(id);
  allocation.set_ptr(AddressOf(buffer));
}

}  // namespace

size_t MemoryEventQueue::Weigh(const formats::MemoryEvent& event) {
  constexpr size_t kObjectBytes = 448;  // The messages and strings of an event with a tensor.
  return kObjectBytes + event.ByteSizeLong();
}

void MemoryEventQueue::Push(const MemoryEventRef& event, size_t weight) {
  const absl::MutexLock lock(&mu_);
  // After one drop even an event that fits is dropped, so that the count marks a single gap.
  if (dropped_ > 0 || weight_ + weight > capacity_) {
    ++dropped_;
    last_drop_micros_ = event->time_micros();
    return;
  }
  events_.push_back(event);
  weight_ += weight;
}

std::vector<MemoryEventRef> MemoryEventQueue::Take(absl::Duration patience) {
  const absl::MutexLock lock(&mu_);
  mu_.AwaitWithTimeout(absl::Condition(this, &MemoryEventQueue::Filling), patience);
  if (dropped_ > 0) {
    auto gap = std::make_shared<formats::MemoryEvent>();
    gap->set_dropped(std::exchange(dropped_, 0));
    gap->set_time_micros(last_drop_micros_);
    events_.push_back(std::move(gap));
  }
  weight_ = 0;
  return std::exchange(events_, {});
}

// A raw buffer's free names whoever retired it, or else whoever allocated it.
class MemoryLog::BufferTrace final : public Trace {
 public:
  BufferTrace(MemoryLog& log, const Origin& origin)
      : log_(log),
        id_(++log.last_allocation_),
        raw_(!origin.dtype),
        step_id_(origin.step_id),
        operation_(raw_ ? MakerOf(origin) : "") {}

  ~BufferTrace() override { EmitFree(/*deferred=*/false); }

  void Retired(const Origin& origin) override {
    if (!raw_) return;
    step_id_ = origin.step_id;
    operation_ = MakerOf(origin);
    EmitFree(/*deferred=*/true);
  }

  int64_t allocation_id() const override { return id_; }

 private:
  void EmitFree(bool deferred) const {
    if (!log_.listening()) return;
    MemoryEvent event;
    if (raw_) {
      tensorflow::MemoryLogRawDeallocation& freed = *event.mutable_raw_deallocation();
      freed.set_step_id(step_id_);
      freed.set_operation(operation_);
      freed.set_allocation_id(id_);
      freed.set_allocator_name(kAllocator);
      freed.set_deferred(deferred);
    } else {
      event.mutable_tensor_deallocation()->set_allocation_id(id_);
      event.mutable_tensor_deallocation()->set_allocator_name(kAllocator);
    }
    log_.Emit(std::move(event));
  }

  MemoryLog& log_;
  const int64_t id_;
  const bool raw_;
  int64_t step_id_;
  std::string operation_;
};

void MemoryLog::WriteTo(std::unique_ptr<MemoryLogFile> file) {
  const absl::MutexLock lock(&mu_);
  writer_ = std::jthread([file = std::move(file), queue = AddQueue()](const std::stop_token& stop) {
    while (!stop.stop_requested()) file->Append(queue->Take(kWriteEvery));
    file->Append(queue->Take(absl::ZeroDuration()));
  });
}

absl::StatusOr<MemoryLog::Watch> MemoryLog::StartWatch() {
  const absl::MutexLock lock(&mu_);
  if (queues_.size() >= kMostWatchers + (writer_.joinable() ? 1 : 0)) {
    return ResourceExhausted("the memory log already has ", kMostWatchers,
                             " watchers; end one of them");
  }
  return AddQueue();
}

MemoryLog::Watch MemoryLog::AddQueue() {
  const auto remove = [this](MemoryEventQueue* queue) {
    const std::unique_ptr<MemoryEventQueue> owned(queue);  // Freed after the lock is released.
    const absl::MutexLock lock(&mu_);
    std::erase(queues_, queue);
    SetListening(!queues_.empty());
  };
  Watch queue(new MemoryEventQueue(queue_bytes_), remove);
  queues_.push_back(queue.get());
  SetListening(true);
  return queue;
}

int64_t MemoryLog::BeginStep(std::string_view handle) {
  const int64_t id = ++last_step_;
  MemoryEvent event;
  event.mutable_step()->set_step_id(id);
  event.mutable_step()->set_handle(std::string(handle));
  Emit(std::move(event));
  return id;
}

std::unique_ptr<MemoryObserver::Trace> MemoryLog::Allocated(const Buffer& buffer,
                                                            const Origin& origin) {
  auto trace = std::make_unique<BufferTrace>(*this, origin);
  MemoryEvent event;
  if (origin.dtype) {
    tensorflow::MemoryLogTensorAllocation& made = *event.mutable_tensor_allocation();
    made.set_step_id(origin.step_id);
    made.set_kernel_name(MakerOf(origin));
    DescribeChunk(buffer, origin, trace->allocation_id(), *made.mutable_tensor());
  } else {
    tensorflow::MemoryLogRawAllocation& made = *event.mutable_raw_allocation();
    made.set_step_id(origin.step_id);
    made.set_operation(MakerOf(origin));
    made.set_num_bytes(static_cast<int64_t>(buffer.size()));
    made.set_ptr(AddressOf(buffer));
    made.set_allocation_id(trace->allocation_id());
    made.set_allocator_name(kAllocator);
  }
  Emit(std::move(event));
  return trace;
}

void MemoryLog::Output(const Buffer& buffer, const Origin& origin, int index) {
  MemoryEvent event;
  tensorflow::MemoryLogTensorOutput& output = *event.mutable_tensor_output();
  output.set_step_id(origin.step_id);
  output.set_kernel_name(MakerOf(origin));
  output.set_index(index);
  DescribeChunk(buffer, origin, buffer.allocation_id(), *output.mutable_tensor());
  Emit(std::move(event));
}

void MemoryLog::Emit(MemoryEvent event) {
  const size_t weight = MemoryEventQueue::Weigh(event);
  const auto stamped = std::make_shared<MemoryEvent>(std::move(event));
  const absl::MutexLock lock(&mu_);
  stamped->set_time_micros(absl::ToUnixMicros(absl::Now()));
  const MemoryEventRef shared = stamped;
  for (MemoryEventQueue* queue : queues_) queue->Push(shared, weight);
}

}  // namespace stepwell::server
