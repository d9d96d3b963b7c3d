// Records whose every byte follows from a seed, and checks that they came back.

#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "storage/recorder.h"

namespace stepwell::testing {

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;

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

}  // namespace stepwell::testing
