#include "server/rpc/traffic.h"

#include <grpcpp/version_info.h>

#include <algorithm>
#include <cstdlib>
#include <iterator>

#include "absl/time/clock.h"
#include "proto/frame_codec.h"
#include "tensor/chunks.h"

namespace stepwell::server {
namespace {

// The memory for tensors under a --memory-limit of 1 GiB.
constexpr uint64_t kAmpleMemory = uint64_t{896} << 20;
constexpr uint64_t kMemoryPerTurn = uint64_t{16} << 20;
constexpr absl::Duration kLongestTurn = absl::Seconds(1);

}  // namespace

void Traffic::PrepareGrpc([[maybe_unused]] uint64_t tensor_memory) {
#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR == 51
  // gRPC's tcp_read_chunks experiment ignores the cap on a connection's read buffer, and keeps a
  // whole frame's worth.
  if (tensor_memory < kAmpleMemory) setenv("GRPC_EXPERIMENTS", "-tcp_read_chunks", /*replace=*/0);
#endif
}

Traffic::Traffic(MemoryBudget& budget)
    : budget_(budget),
      tight_(budget.limit() < kAmpleMemory),
      most_turns_(std::max<size_t>(2, budget.limit() / kMemoryPerTurn)) {}

size_t Traffic::frame_bytes() const {
  return tight_ ? kChunkElements * sizeof(float) : kFrameBytes;
}

// A frame on its way out, and about as much for the window, the socket's buffers and a thread.
uint64_t Traffic::stream_bytes() const { return 2 * frame_bytes(); }

Traffic::Turn::Turn(Traffic& traffic) : traffic_(traffic) {
  if (!traffic.tight_) return;
  const absl::MutexLock lock(&traffic.mu_);
  std::list<absl::Time>& lapses = traffic.lapses_;
  while (lapses.size() >= traffic.most_turns_) {
    const absl::Time free_at = *std::prev(lapses.end(), static_cast<int>(traffic.most_turns_));
    if (absl::Now() >= free_at) break;
    traffic.turn_ended_.WaitWithDeadline(&traffic.mu_, free_at);
  }
  lapse_ = lapses.insert(lapses.end(), absl::Now() + kLongestTurn);
}

Traffic::Turn::~Turn() {
  if (!traffic_.tight_) return;
  const absl::MutexLock lock(&traffic_.mu_);
  traffic_.lapses_.erase(lapse_);
  traffic_.turn_ended_.Signal();
}

}  // namespace stepwell::server
