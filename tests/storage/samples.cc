#include "tests/storage/samples.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "base/status_macros.h"
#include "proto/tensors.h"
#include "tensor/cpu_device.h"

namespace stepwell::testing {
namespace {

bool SameBytes(const BufferRef& left, const BufferRef& right) {
  return left->size() == right->size() &&
         (left->size() == 0 ||
          std::memcmp(left->bytes().data(), right->bytes().data(), left->size()) == 0);
}

}  // namespace

Device& Cpu() {
  static CpuDevice device;
  return device;
}

BufferRef RandomChunk(size_t bytes, uint64_t seed) {
  BufferRef chunk = Cpu().Allocate(bytes);
  // A short run of prime length, repeated: unoptimized tests go through many megabytes.
  constexpr size_t kRun = 61;
  std::minstd_rand random(seed + 1);
  std::uniform_real_distribution<float> uniform(-1, 1);
  const std::span<float> floats = chunk->as<float>();
  for (size_t i = 0; i < std::min(kRun, floats.size()); ++i) floats[i] = uniform(random);
  for (size_t done = kRun; done < floats.size(); done *= 2) {
    std::copy_n(floats.data(), std::min(done, floats.size() - done), &floats[done]);
  }
  return chunk;
}

absl::StatusOr<BufferRef> ChunkList::Next() {
  if (next_ == chunks_.size()) return absl::CancelledError("the source ran dry");
  return chunks_[next_++];
}

void SampleRecord::Add(const std::string& name, const std::vector<uint64_t>& shape,
                       v1::DType dtype) {
  v1::Tensor& tensor = *manifest.add_tensors();
  tensor.set_name(name);
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Add(shape.begin(), shape.end());
  const uint64_t elements = ElementCount(tensor);
  for (size_t index = 0; index < ChunkCount(elements); ++index) {
    chunks.push_back(RandomChunk(ChunkElements(elements, index) * ElementBytes(FromProto(dtype)),
                                 manifest.request_id() * 1009 + chunks.size()));
  }
}

absl::Status SampleRecord::Save(storage::Recorder& recorder, const std::string& key,
                                storage::Precision precision) const {
  ChunkList source(chunks);
  return recorder.Record(key, manifest, source, precision);
}

absl::Status SampleRecord::Compare(const storage::LoadedRecord& record) const {
  stored::Manifest loaded = record.manifest;
  loaded.clear_metadata();
  if (loaded.SerializeAsString() != manifest.SerializeAsString()) {
    return absl::UnknownError("the manifest differs");
  }
  for (const BufferRef& expected : chunks) {
    ASSIGN_OR_RETURN(const BufferRef chunk, record.chunks->Next());
    if (!SameBytes(chunk, expected)) return absl::UnknownError("a chunk differs");
  }
  return absl::OkStatus();
}

absl::Status SampleRecord::Compare(storage::Recorder& recorder, const std::string& key) const {
  ASSIGN_OR_RETURN(const storage::LoadedRecord record, recorder.Load(key, Cpu()));
  return Compare(record);
}

SampleRecord Sample(uint64_t seed, size_t bytes) {
  SampleRecord record;
  record.manifest.set_request_id(seed);
  record.Add("w", {bytes / sizeof(float)});
  return record;
}

}  // namespace stepwell::testing
