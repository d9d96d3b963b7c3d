#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>
#include <new>

namespace stepwell {

// For a large container that is read at random, where most accesses would otherwise miss the TLB.
template <typename T>
class HugePageAllocator {
 public:
  using value_type = T;

  HugePageAllocator() = default;
  template <typename U>
  // NOLINTNEXTLINE(google-explicit-constructor): containers convert their allocators.
  HugePageAllocator(const HugePageAllocator<U>& /*other*/) {}

  T* allocate(size_t count) {
    const size_t bytes = count * sizeof(T);
    if (bytes < kPageBytes) return std::allocator<T>().allocate(count);
    void* const memory = ::operator new(bytes, std::align_val_t{kPageBytes});
    madvise(memory, bytes / kPageBytes * kPageBytes, MADV_HUGEPAGE);
    return static_cast<T*>(memory);
  }

  void deallocate(T* memory, size_t count) {
    if (count * sizeof(T) < kPageBytes) return std::allocator<T>().deallocate(memory, count);
    ::operator delete(memory, std::align_val_t{kPageBytes});
  }

  bool operator==(const HugePageAllocator&) const = default;

 private:
  static constexpr size_t kPageBytes = size_t{2} << 20;
};

}  // namespace stepwell
