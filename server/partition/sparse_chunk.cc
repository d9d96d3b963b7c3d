#include "server/partition/sparse_chunk.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/delta.h"
#include "tensor/chunks.h"
#include "tensor/differences.h"

namespace stepwell::server {
namespace {

constexpr size_t kSparseEntryBytes = sizeof(float) + sizeof(uint16_t);
static_assert(kChunkElements - 1 <= UINT16_MAX);

struct SparseEntries {
  explicit SparseEntries(const Buffer& chunk)
      : values(chunk.as<const float>().first(chunk.size() / kSparseEntryBytes)),
        positions(chunk.as<const uint16_t>().last(values.size())) {}

  std::span<const float> values;
  std::span<const uint16_t> positions;
};

}  // namespace

absl::Status DecodeSparseSlice(std::span<const std::byte> encoded, std::span<float> out) {
  const size_t levels = encoded.empty() ? 0 : static_cast<size_t>(encoded.front());
  const size_t start = 1 + levels * sizeof(float);
  if (encoded.size() < start) return InvalidArgument("it ends among its levels");
  ASSIGN_OR_RETURN(const Changes changes, Changes::Parse(encoded.subspan(start), 1, out.size()));
  std::ranges::fill(out, 0.0F);
  for (size_t index = 0; index < changes.steps.size(); ++index) {
    const uint64_t level = changes.steps[index];
    if (level >= levels) return InvalidArgument("it uses level ", level, " of only ", levels);
    std::memcpy(&out[changes.positions[index]], &encoded[1 + level * sizeof(float)], sizeof(float));
  }
  return absl::OkStatus();
}

std::span<const std::byte> Compacted(std::span<const float> floats,
                                     std::vector<std::byte>& scratch) {
  static constexpr std::array<std::byte, 4096> kZeros{};
  const std::span<const std::byte> dense = std::as_bytes(floats);
  std::vector<uint32_t> positions;
  for (size_t at = 0; at < dense.size(); at += kZeros.size()) {
    const size_t bytes = std::min(kZeros.size(), dense.size() - at);
    FindDifferences(dense.subspan(at, bytes), std::span(kZeros).first(bytes), sizeof(float),
                    at / sizeof(float), positions);
  }
  if (positions.empty()) positions.push_back(0);  // No buffer is empty.
  if (!IsSparse(positions.size() * kSparseEntryBytes, floats.size())) return dense;
  scratch.resize(positions.size() * kSparseEntryBytes);
  std::byte* const after_values = &scratch[positions.size() * sizeof(float)];
  for (size_t index = 0; index < positions.size(); ++index) {
    const auto position = static_cast<uint16_t>(positions[index]);
    std::memcpy(&scratch[index * sizeof(float)], &floats[position], sizeof(float));
    std::memcpy(after_values + index * sizeof(position), &position, sizeof(position));
  }
  return scratch;
}

bool IsSoundSparse(const Buffer& chunk, size_t elements) {
  return IsSparse(chunk.size(), elements) && chunk.size() % kSparseEntryBytes == 0 &&
         std::ranges::all_of(SparseEntries(chunk).positions,
                             [&](size_t position) { return position < elements; });
}

void AddSparse(const Buffer& chunk, float share, std::span<float> sum) {
  const SparseEntries entries(chunk);
  for (size_t index = 0; index < entries.values.size(); ++index) {
    sum[entries.positions[index]] += entries.values[index] * share;
  }
}

void Expand(const Buffer& chunk, std::span<float> out) {
  std::ranges::fill(out, 0.0F);
  AddSparse(chunk, 1, out);
}

}  // namespace stepwell::server
