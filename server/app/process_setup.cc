#include "server/app/process_setup.h"

#include <malloc.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "base/locks.h"
#include "server/rpc/traffic.h"

namespace stepwell::server {
namespace {

// A closed socket or a file size limit then fails one write, where it would end the process.
void IgnoreWriteSignals() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

void MakeNewFilesPrivate() { umask(S_IRWXG | S_IRWXO); }

// The usual soft limit, 1024, is soon reached by workers' sockets and RocksDB's files.
void RaiseDescriptorLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// By default glibc gives each frame's megabyte back to the kernel, and the next frame faults it in
// again. Every arena may keep up to the trim threshold, so their number bounds what is kept.
void KeepFramesOnTheHeap([[maybe_unused]] uint64_t spare_bytes) {
#ifdef __GLIBC__
  constexpr int kArenas = 2;
  constexpr int kLargestHeapBlock = 4 << 20;
  mallopt(M_ARENA_MAX, kArenas);
  mallopt(M_MMAP_THRESHOLD, kLargestHeapBlock);
  mallopt(M_TRIM_THRESHOLD, static_cast<int>(spare_bytes / kArenas));
#endif
}

// From Linux 6.17 a process's sleeping threads are hashed into a few buckets for each core. A
// server has a thread for each worker, and so each wake-up would search through dozens.
void WidenFutexHash() {
  constexpr int kFutexHash = 78;  // PR_FUTEX_HASH, which older headers lack.
  constexpr uint64_t kSetSlots = 1;
  prctl(kFutexHash, kSetSlots, uint64_t{4096}, uint64_t{0}, uint64_t{0});
}

void TrimHeapAbove([[maybe_unused]] uint64_t resident_bytes) {
#ifdef __GLIBC__
  uint64_t mapped_pages = 0;
  uint64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  if (resident_pages * getpagesize() > resident_bytes) malloc_trim(0);
#endif
}

}  // namespace

void SetUpProcess(const MemoryPlan& memory) {
  TurnOffDeadlockDetection();
  IgnoreWriteSignals();
  MakeNewFilesPrivate();
  RaiseDescriptorLimit();
  WidenFutexHash();
  KeepFramesOnTheHeap(memory.spare_heap());
  Traffic::PrepareGrpc(memory.tensors);
}

HeapTrimmer::HeapTrimmer(const MemoryPlan& memory)
    : most_resident_bytes_(memory.tensors + memory.allowance - memory.spare_heap() * 3 / 2) {
  alarm_.RingWithin(absl::ZeroDuration());
}

void HeapTrimmer::Trim() {
  TrimHeapAbove(most_resident_bytes_);
  alarm_.RingWithin(absl::Milliseconds(50));  // The kernel tells nobody of a growing heap.
}

}  // namespace stepwell::server
