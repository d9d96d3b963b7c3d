// A chunk is a fixed-size piece of a flattened tensor: the unit of threading, copy-on-write and
// storage. Only a tensor's last chunk may be shorter, and an empty tensor has none.

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "tensor/buffer.h"

namespace stepwell {

// Norms are summed chunk by chunk, so changing this changes results and the storage format. At
// 256 KiB of floats, a chunk stays in the L2 cache between the passes made over it.
inline constexpr size_t kChunkElements = size_t{1} << 16;

constexpr size_t ChunkCount(uint64_t elements) {
  return (elements + kChunkElements - 1) / kChunkElements;
}

// The number of elements in chunk `index` of a tensor.
constexpr size_t ChunkElements(uint64_t elements, size_t index) {
  return std::min<uint64_t>(kChunkElements, elements - index * kChunkElements);
}

// Yields the chunks of a list of tensors that the caller knows, in order, so that a model of any
// size moves through bounded memory. For one thread at a time.
class ChunkSource {
 public:
  virtual ~ChunkSource() = default;

  // The next chunk, which must not be written to while anyone else holds it. May block on I/O.
  // Fails past the last chunk, and is of no further use after a failure.
  virtual absl::StatusOr<BufferRef> Next() = 0;

  // After the chunks come the rows of any tables, in batches that describe themselves. Null once
  // there are no more. Chunks that are still unread are given up.
  virtual absl::StatusOr<BufferRef> NextRows() { return BufferRef(); }
};

}  // namespace stepwell
