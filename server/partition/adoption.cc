#include "server/partition/adoption.h"

#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/error_detail.h"
#include "proto/tensors.h"

namespace stepwell::server {
namespace {

absl::Status CopiesDiffer(const std::string& first, const std::string& second) {
  return InvalidArgument(Quoted(first), " and ", Quoted(second), " are tied in this worker, and ",
                         "were imported with different values; untie them, or import a file that ",
                         "has only the right one");
}

// The positions of the parameters and buffers that have one of the names of `named`.
template <typename Named>
std::vector<uint32_t> CopiesOf(const Named& named, const TensorList& tensors) {
  std::vector<uint32_t> copies;
  const auto add = [&](const std::string& name) {
    const std::optional<uint32_t> index = tensors.Find(name);
    if (index && tensors[*index].role() != v1::ROLE_TABLE) copies.push_back(*index);
  };
  add(named.name());
  for (const std::string& alias : named.aliases()) add(alias);
  return copies;
}

// The pairs of tensors that `adoption` ties, in the same order on every shard.
std::vector<std::pair<uint32_t, uint32_t>> TiesOf(const stored::Uploaded& adoption,
                                                  const TensorList& tensors) {
  std::vector<std::pair<uint32_t, uint32_t>> ties;
  for (const v1::Tensor& amended : adoption.amended()) {
    std::vector<uint32_t> copies = CopiesOf(amended, tensors);
    if (const auto owner = tensors.Find(amended.shares())) copies.push_back(*owner);
    for (size_t at = 1; at < copies.size(); ++at) ties.emplace_back(copies.front(), copies[at]);
  }
  return ties;
}

// Gives `visit` each of this shard's chunks of a tensor, with its number in the whole tensor.
absl::Status VisitChunks(DensePartition& dense, uint32_t index,
                         absl::FunctionRef<void(const Buffer&, uint64_t)> visit) {
  const PinnedTensors pinned = dense.PinChanges(UINT64_MAX, dense.tensors()->size(), {&index, 1});
  const Part part = OwnPart((*pinned.list)[index]);
  for (size_t at = 0; at < ChunkCount(part.count); ++at) {
    ASSIGN_OR_RETURN(const BufferRef chunk, pinned.chunks->Next());
    visit(*chunk, part.offset / kChunkElements + at);
  }
  return absl::OkStatus();
}

// A digest of this shard's part of a tensor. The sum over all shards does not depend on where the
// tensor is cut.
absl::StatusOr<uint64_t> DigestOfPart(DensePartition& dense, uint32_t index) {
  uint64_t sum = 0;
  RETURN_IF_ERROR(VisitChunks(dense, index, [&](const Buffer& chunk, uint64_t number) {
    sum += XXH3_64bits_withSeed(chunk.bytes().data(), chunk.size(), number);
  }));
  return sum;
}

absl::Status CheckTrainable(DensePartition& dense, uint32_t index) {
  const v1::Tensor& spec = (*dense.tensors())[index];
  if (spec.role() != v1::ROLE_BUFFER || spec.dtype() != v1::DTYPE_F32) return absl::OkStatus();
  bool finite = true;
  RETURN_IF_ERROR(VisitChunks(dense, index, [&](const Buffer& chunk, uint64_t /*number*/) {
    finite = finite && std::ranges::all_of(chunk.as<const float>(),
                                           [](float value) { return std::isfinite(value); });
  }));
  if (finite) return absl::OkStatus();
  return WithDetail(NonFinite(Quoted(spec.name()), " was imported with values that are not finite ",
                              "in float32, so it cannot be a parameter; make it a buffer"),
                    v1::ErrorDetail::REASON_UNSPECIFIED, spec.name());
}

}  // namespace

absl::Status AddFrozenTies(const google::protobuf::RepeatedPtrField<v1::Attachment>& frozen,
                           const google::protobuf::RepeatedPtrField<v1::Attachment>& held,
                           const TensorList& tensors, stored::Uploaded& adoption) {
  std::map<std::string, std::string> digests;
  for (const v1::Attachment& each : held) digests[each.name()] = each.digest();
  for (const v1::Attachment& each : frozen) {
    for (const std::string& alias : each.aliases()) {
      if (digests.contains(each.name()) && digests.contains(alias) &&
          digests[each.name()] != digests[alias]) {
        return CopiesDiffer(each.name(), alias);
      }
    }
    const std::vector<uint32_t> copies = CopiesOf(each, tensors);
    if (copies.size() < 2) continue;
    v1::Tensor& amended = *adoption.add_amended() = tensors[copies.front()];
    amended.set_name(each.name());
    *amended.mutable_aliases() = each.aliases();
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint64_t>> SurveyAdoption(DensePartition& dense,
                                                     const stored::Uploaded& adoption) {
  const TensorList& tensors = *dense.tensors();
  for (const v1::Tensor& amended : adoption.amended()) {
    if (amended.role() != v1::ROLE_PARAMETER) continue;
    for (const uint32_t index : CopiesOf(amended, tensors)) {
      RETURN_IF_ERROR(CheckTrainable(dense, index));
    }
  }
  std::vector<uint64_t> differences;
  for (const auto& [first, second] : TiesOf(adoption, tensors)) {
    ASSIGN_OR_RETURN(const uint64_t first_digest, DigestOfPart(dense, first));
    ASSIGN_OR_RETURN(const uint64_t second_digest, DigestOfPart(dense, second));
    differences.push_back(first_digest - second_digest);
  }
  return differences;
}

absl::Status CheckTies(const TensorList& tensors, const stored::Uploaded& adoption,
                       std::span<const uint64_t> own, std::span<const peer::Response> followers) {
  const auto ties = TiesOf(adoption, tensors);
  for (size_t tie = 0; tie < ties.size(); ++tie) {
    uint64_t difference = own[tie];
    for (const peer::Response& report : followers) {
      if (std::cmp_not_equal(report.digests_size(), ties.size())) {
        return Unavailable("a shard did not compare the tied weights; run one release on all");
      }
      difference += report.digests(static_cast<int>(tie));
    }
    const v1::Tensor& first = tensors[ties[tie].first];
    const v1::Tensor& second = tensors[ties[tie].second];
    if (difference != 0 || !std::ranges::equal(first.shape(), second.shape())) {
      return CopiesDiffer(first.name(), second.name());
    }
  }
  return absl::OkStatus();
}

}  // namespace stepwell::server
