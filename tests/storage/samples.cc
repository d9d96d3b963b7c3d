#include "tests/storage/samples.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "absl/strings/str_cat.h"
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

// The entry lists the sizes of its chunks, so that a replay knows what to expect.
stored::JournalEntry SampleEntry(uint64_t model, uint64_t position, const Sizes& sizes) {
  stored::JournalEntry entry;
  v1::Tensor& tensor = *entry.mutable_uploaded()->add_tensors();
  tensor.set_name(absl::StrCat(model, "/", position));
  for (const size_t size : sizes) tensor.add_shape(size);
  return entry;
}

std::vector<BufferRef> SampleChunks(uint64_t model, uint64_t position, const Sizes& sizes) {
  std::vector<BufferRef> chunks;
  for (const size_t size : sizes) {
    chunks.push_back(RandomChunk(size, (model * 1009 + position) * 1009 + chunks.size()));
  }
  return chunks;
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

absl::Status AppendSamples(storage::Journal& journal, uint64_t model, uint64_t first, uint64_t last,
                           const Sizes& sizes) {
  for (uint64_t position = first; position <= last; ++position) {
    RETURN_IF_ERROR(journal.Append(model, position, SampleEntry(model, position, sizes),
                                   SampleChunks(model, position, sizes)));
  }
  return absl::OkStatus();
}

absl::StatusOr<Positions> ReplaySamples(storage::Journal& journal, uint64_t model, uint64_t after) {
  Positions positions;
  const auto check = [&](uint64_t position, const stored::JournalEntry& entry,
                         storage::Journal::Load load) {
    ASSIGN_OR_RETURN(const std::vector<BufferRef> chunks, load());
    Sizes sizes;
    for (const BufferRef& chunk : chunks) sizes.push_back(chunk->size());
    if (entry.SerializeAsString() != SampleEntry(model, position, sizes).SerializeAsString() ||
        !std::ranges::equal(chunks, SampleChunks(model, position, sizes), SameBytes)) {
      return absl::UnknownError(absl::StrCat("entry ", position, " differs"));
    }
    positions.push_back(position);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(journal.Replay(model, after, Cpu(), check));
  return positions;
}

}  // namespace stepwell::testing
