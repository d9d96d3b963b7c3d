// Records and journal entries whose every byte follows from a seed, and checks that they came back.

#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "storage/journal.h"
#include "storage/recorder.h"

namespace stepwell::testing {

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;

// The sizes of an entry's chunks, on either side of what a RocksDB journal keeps inline.
using Sizes = std::vector<size_t>;
inline Sizes Small() { return {40, 4 * kKiB}; }
inline Sizes Large() { return {256 * kKiB, 12, 0, 256 * kKiB, 256 * kKiB, 256 * kKiB, 100}; }

using Positions = std::vector<uint64_t>;

Device& Cpu();

// Ordinary floats. `bytes` is a multiple of 4.
BufferRef RandomChunk(size_t bytes, uint64_t seed);

class ChunkList final : public ChunkSource {
 public:
  explicit ChunkList(std::vector<BufferRef> chunks) : chunks_(std::move(chunks)) {}
  // Fails with Cancelled past the last chunk.
  absl::StatusOr<BufferRef> Next() override;

 private:
  std::vector<BufferRef> chunks_;
  size_t next_ = 0;
};

struct SampleRecord {
  // Adds a tensor with random values.
  void Add(const std::string& name, const std::vector<uint64_t>& shape,
           v1::DType dtype = v1::DTYPE_F32);

  absl::Status Save(storage::Recorder& recorder, const std::string& key,
                    storage::Precision precision = storage::Precision::kFull) const;

  // OK if the record holds exactly this sample, and otherwise Unknown or the error that was met.
  absl::Status Compare(const storage::LoadedRecord& record) const;
  absl::Status Compare(storage::Recorder& recorder, const std::string& key) const;

  stored::Manifest manifest;
  std::vector<BufferRef> chunks;
};

// A record of one float tensor that takes `bytes`.
SampleRecord Sample(uint64_t seed, size_t bytes = 600 * kKiB);

// Appends entries `first` to `last`, each with chunks of `sizes`.
absl::Status AppendSamples(storage::Journal& journal, uint64_t model, uint64_t first, uint64_t last,
                           const Sizes& sizes);

// The positions that a replay visits. Fails with Unknown if an entry is not as it was appended.
absl::StatusOr<Positions> ReplaySamples(storage::Journal& journal, uint64_t model, uint64_t after);

}  // namespace stepwell::testing
