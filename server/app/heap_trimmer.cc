#include "server/app/heap_trimmer.h"

#include <malloc.h>
#include <unistd.h>

#include <fstream>

namespace stepwell::server {
namespace {

void TrimHeapAbove([[maybe_unused]] uint64_t resident_bytes) {
#ifdef __GLIBC__
  uint64_t mapped_pages = 0;
  uint64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  if (resident_pages * getpagesize() > resident_bytes) malloc_trim(0);
#endif
}

}  // namespace

HeapTrimmer::HeapTrimmer(const MemoryPlan& memory)
    : most_resident_bytes_(memory.tensors + memory.allowance - memory.spare_heap() * 3 / 2) {
  alarm_.RingWithin(absl::ZeroDuration());
}

void HeapTrimmer::Trim() {
  TrimHeapAbove(most_resident_bytes_);
  alarm_.RingWithin(absl::Milliseconds(50));  // The kernel tells nobody of a growing heap.
}

}  // namespace stepwell::server
