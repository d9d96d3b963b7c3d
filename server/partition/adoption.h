// An imported model knows only the names and shapes of its tensors, and the first worker to open it
// says which are parameters and which are tied. These check that against the values.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/partition/dense_partition.h"
#include "stepwell/peer/peer.pb.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// Adds to `adoption` the ties among what a worker holds as `frozen` attachments, where `tensors`
// has several copies. InvalidArgument if the copies are among the `held` attachments, and differ.
absl::Status AddFrozenTies(const google::protobuf::RepeatedPtrField<v1::Attachment>& frozen,
                           const google::protobuf::RepeatedPtrField<v1::Attachment>& held,
                           const TensorList& tensors, stored::Uploaded& adoption);

// Reads this shard's part of what `adoption` amends. OutOfRange, naming it, if a buffer that is not
// finite would become a parameter. Returns a number for each pair of tensors that would be tied.
absl::StatusOr<std::vector<uint64_t>> SurveyAdoption(DensePartition& dense,
                                                     const stored::Uploaded& adoption);

// InvalidArgument, naming them, if two tensors that would be tied differ. It takes what
// SurveyAdoption returned on the lead, and the followers' votes of the same.
absl::Status CheckTies(const TensorList& tensors, const stored::Uploaded& adoption,
                       std::span<const uint64_t> own, std::span<const peer::Response> followers);

}  // namespace stepwell::server
