#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "stepwell/v1/tensor.pb.h"

namespace stepwell::server {

class TensorList;
using TensorListRef = std::shared_ptr<const TensorList>;
using TableChanges = google::protobuf::RepeatedPtrField<v1::TableChange>;

// Descriptions of tensors, checked and indexed: parameters, buffers and tables, then any optimizer
// state. Immutable, so that a push can be staged against a model's list while the model moves on.
class TensorList {
 public:
  // InvalidArgument, naming the tensor, if one is malformed, repeated or past a limit.
  static absl::StatusOr<TensorListRef> Create(std::vector<v1::Tensor> tensors);
  static absl::StatusOr<TensorListRef> Create(
      const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors);
  // As Create, for whole tensors, without the fields that only a server may set.
  static absl::StatusOr<TensorListRef> FromClient(
      const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors);
  // The same for published tensors, which FromClient refuses.
  static absl::StatusOr<TensorListRef> FromPublisher(
      const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors);

  // This list, in which each of `amendments` has given the tensor of its name its role, its
  // aliases, what it shares and any id. A tensor that is here only under one of those aliases is
  // renamed.
  absl::StatusOr<TensorListRef> Amended(
      const google::protobuf::RepeatedPtrField<v1::Tensor>& amendments) const;

  // This list, with tensors renamed or removed. InvalidArgument if an amendment does not fit it.
  absl::StatusOr<TensorListRef> Amended(
      const google::protobuf::RepeatedPtrField<v1::Amendment>& amendments) const;

  // This list, with tables changed or dropped. InvalidArgument if a change does not fit it.
  absl::StatusOr<TensorListRef> Amended(const TableChanges& changes) const;

  size_t size() const { return tensors_.size(); }
  const v1::Tensor& operator[](size_t index) const { return tensors_[index]; }
  std::span<const v1::Tensor> all() const { return tensors_; }

  // The parameters, buffers and tables, which come first.
  std::span<const v1::Tensor> values() const { return all().first(by_name_.size()); }
  std::span<const v1::Tensor> state() const { return all().subspan(by_name_.size()); }

  // The positions of the tables, rising.
  const std::vector<uint32_t>& tables() const { return tables_; }

  // The positions of each set of parameters that share their values, rising.
  const std::vector<std::vector<uint32_t>>& sharers() const { return sharers_; }

  // The position of a parameter, buffer or table.
  std::optional<uint32_t> Find(const std::string& name) const;

  // The number of elements in this server's part of a tensor. Its chunks are numbered from that
  // part's start.
  uint64_t elements(size_t index) const { return elements_[index]; }
  // The number of elements in all parameters or published tensors, over all shards.
  uint64_t parameter_elements() const { return parameter_elements_; }

  // The chunks of all the tensors are numbered in one run. `index` may be size(), for the total.
  size_t first_chunk(size_t index) const { return first_chunk_[index]; }

  // Success if `tensor` is the parameter or buffer at `index`, or optimizer state that fits it.
  absl::Status CheckMatches(uint32_t index, const v1::Tensor& tensor) const;

 private:
  absl::Status Index();
  absl::Status IndexSharer(uint32_t index);

  std::vector<v1::Tensor> tensors_;
  std::vector<uint64_t> elements_;
  std::vector<uint32_t> tables_;
  std::vector<std::vector<uint32_t>> sharers_;
  uint64_t parameter_elements_ = 0;
  std::vector<size_t> first_chunk_ = {0};
  absl::flat_hash_map<std::string, uint32_t> by_name_;
};

// The refusal of `what`, which cannot be used with a parameter that is cut.
absl::Status NeedsWholeTensor(const std::string& what, const v1::Tensor& parameter);

}  // namespace stepwell::server
