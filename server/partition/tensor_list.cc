#include "server/partition/tensor_list.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/known_fields.h"
#include "proto/tensors.h"
#include "server/partition/limits.h"
#include "server/partition/state_spec.h"
#include "server/partition/table_spec.h"
#include "tensor/chunks.h"

namespace stepwell::server {
namespace {

absl::Status CheckShape(const v1::Tensor& tensor) {
  if (tensor.shape().size() > static_cast<int>(kMaxRank)) {
    return InvalidArgument(Describe(tensor), " has more than ", kMaxRank, " dimensions");
  }
  uint64_t elements = 1;
  for (const uint64_t dimension : tensor.shape()) {
    if (dimension > kMaxTensorElements / elements) {
      return InvalidArgument(Describe(tensor), " has shape ", DescribeShape(tensor),
                             ", which is more than ", kMaxTensorElements, " elements");
    }
    elements *= std::max<uint64_t>(dimension, 1);
  }
  return absl::OkStatus();
}

absl::Status CheckTensor(const v1::Tensor& tensor) {
  RETURN_IF_ERROR(CheckName("tensor", tensor.name(), kMaxTensorNameBytes));
  for (const std::string& alias : tensor.aliases()) {
    RETURN_IF_ERROR(CheckName("tensor", alias, kMaxTensorNameBytes));
    if (alias == tensor.name()) return InvalidArgument(Describe(tensor), " is its own alias");
  }
  if (!tensor.id().empty()) RETURN_IF_ERROR(CheckName("parameter's id", tensor.id()));
  if (!tensor.optimizer().empty()) RETURN_IF_ERROR(CheckName("optimizer", tensor.optimizer()));
  if (tensor.scalars().size() > static_cast<int>(kMaxSlots)) {
    return InvalidArgument(Describe(tensor), " has more than ", kMaxSlots, " scalars");
  }
  for (const v1::Scalar& scalar : tensor.scalars()) {
    RETURN_IF_ERROR(CheckName("scalar of optimizer state", scalar.name()));
    if (std::isfinite(scalar.value())) continue;
    return NonFinite("the scalar ", Quoted(scalar.name()), " of ", Describe(tensor),
                     " is not finite");
  }
  if (!tensor.file_dtype().empty()) RETURN_IF_ERROR(CheckName("type", tensor.file_dtype(), 16));
  if (!v1::Role_IsValid(tensor.role())) {
    return InvalidArgument("tensor ", Quoted(tensor.name()), " has an unknown role");
  }
  if (!v1::Device_IsValid(tensor.device())) {
    return InvalidArgument(Describe(tensor), " has an unknown device");
  }
  if (tensor.role() == v1::ROLE_TABLE) {
    RETURN_IF_ERROR(CheckTable(tensor));
  } else if (tensor.has_table()) {
    return InvalidArgument(Describe(tensor), " is a table elsewhere, or has a table's options");
  }
  if (tensor.role() == v1::ROLE_STATE) {
    RETURN_IF_ERROR(CheckName("slot of optimizer state", tensor.slot()));
  } else if (!tensor.slot().empty()) {
    return InvalidArgument(Describe(tensor), " has a slot, which only optimizer state does");
  }
  const bool integer_buffer = tensor.role() == v1::ROLE_BUFFER && tensor.dtype() == v1::DTYPE_I64;
  if (tensor.role() == v1::ROLE_PUBLISHED) {
    if (!IsBits(tensor.dtype()) || tensor.file_dtype().empty()) {
      return InvalidArgument(Describe(tensor), " must be declared as bits, with a file_dtype");
    }
  } else if (tensor.dtype() != v1::DTYPE_F32 && !integer_buffer) {
    return InvalidArgument(Describe(tensor), " must be declared as DTYPE_F32 (or, for a buffer, ",
                           "DTYPE_I64); its slices may still be of any float type");
  }
  RETURN_IF_ERROR(CheckShape(tensor));
  if (tensor.removed() && (tensor.role() != v1::ROLE_BUFFER || ElementCount(tensor) > 0)) {
    return InvalidArgument(Describe(tensor), " is marked as removed, and is not an empty buffer");
  }
  return HasSoundCuts(tensor) ? absl::OkStatus() : InvalidArgument(Describe(tensor), " is miscut");
}

// What stays at the position of a tensor that is removed.
v1::Tensor Placeholder(const v1::Tensor& tensor, uint32_t index) {
  v1::Tensor placeholder;
  placeholder.set_name(absl::StrCat("(removed ", index, ")"));
  placeholder.add_shape(0);
  placeholder.set_role(v1::ROLE_BUFFER);
  placeholder.set_removed(true);
  if (tensor.role() == v1::ROLE_TABLE) placeholder.set_former_name(tensor.name());
  placeholder.mutable_cuts()->Resize(tensor.cuts_size(), 0);
  placeholder.set_shard(tensor.shard());
  return placeholder;
}

}  // namespace

absl::Status NeedsWholeTensor(const std::string& what, const v1::Tensor& parameter) {
  return InvalidArgument(what, " needs ", Describe(parameter), " on one shard, but it was spread ",
                         "over several before that was known; load the weights into a worker, ",
                         "and let it create the model under a new name");
}

absl::StatusOr<TensorListRef> TensorList::Create(std::vector<v1::Tensor> tensors) {
  auto list = std::make_shared<TensorList>();
  list->tensors_ = std::move(tensors);
  RETURN_IF_ERROR(list->Index());
  return list;
}

absl::StatusOr<TensorListRef> TensorList::Create(
    const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors) {
  return Create(std::vector(tensors.begin(), tensors.end()));
}

absl::StatusOr<TensorListRef> TensorList::FromClient(
    const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors) {
  std::vector copies(tensors.begin(), tensors.end());
  for (v1::Tensor& copy : copies) {
    RETURN_IF_ERROR(CheckKnown("a tensor", copy));
    if (copy.role() == v1::ROLE_PUBLISHED) {
      return InvalidArgument(Describe(copy), " is of ROLE_PUBLISHED, which is only for Publish");
    }
    copy.clear_cuts();
    copy.clear_shard();
    if (copy.role() == v1::ROLE_TABLE) copy.mutable_table();
  }
  return Create(std::move(copies));
}

absl::StatusOr<TensorListRef> TensorList::FromPublisher(
    const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors) {
  std::vector<v1::Tensor> specs;
  for (const v1::Tensor& tensor : tensors) {
    RETURN_IF_ERROR(CheckKnown("a tensor", tensor));
    if (tensor.role() != v1::ROLE_PUBLISHED) {
      return InvalidArgument(Describe(tensor), " must be of ROLE_PUBLISHED");
    }
    v1::Tensor& spec = specs.emplace_back();
    spec.set_role(v1::ROLE_PUBLISHED);
    spec.set_name(tensor.name());
    spec.set_dtype(tensor.dtype());
    spec.set_file_dtype(tensor.file_dtype());
    *spec.mutable_shape() = tensor.shape();
    *spec.mutable_aliases() = tensor.aliases();
  }
  return Create(std::move(specs));
}

absl::StatusOr<TensorListRef> TensorList::Amended(
    const google::protobuf::RepeatedPtrField<v1::Tensor>& amendments) const {
  std::vector<v1::Tensor> specs = tensors_;
  for (const v1::Tensor& amendment : amendments) {
    std::optional<uint32_t> index = Find(amendment.name());
    for (const std::string& alias : amendment.aliases()) {
      if (!index) index = Find(alias);
    }
    if (!index) return InvalidArgument("the model has no ", Describe(amendment));
    if (const std::string& old = tensors_[*index].name(); old != amendment.name()) {
      for (v1::Tensor& spec : specs) {  // Its state has its name too.
        if (spec.name() == old) spec.set_name(amendment.name());
      }
    }
    if (amendment.role() == v1::ROLE_TABLE && tensors_[*index].role() != v1::ROLE_TABLE) {
      return InvalidArgument("the model has no ", Describe(amendment));
    }
    specs[*index].set_role(amendment.role());
    *specs[*index].mutable_aliases() = amendment.aliases();
    if (amendment.role() == v1::ROLE_PARAMETER) specs[*index].set_shares(amendment.shares());
    if (!amendment.id().empty()) specs[*index].set_id(amendment.id());
  }
  return Create(std::move(specs));
}

absl::StatusOr<TensorListRef> TensorList::Amended(
    const google::protobuf::RepeatedPtrField<v1::Amendment>& amendments) const {
  std::vector<v1::Tensor> specs = tensors_;
  for (const v1::Amendment& amendment : amendments) {
    const uint32_t index = amendment.index();
    if (index >= specs.size() || specs[index].role() == v1::ROLE_TABLE) {
      return InvalidArgument("there is no parameter or buffer to amend at index ", index);
    }
    v1::Tensor& spec = specs[index];
    if (spec.removed()) continue;  // Another worker came first.
    if (amendment.remove()) {
      spec = Placeholder(spec, index);
      continue;
    }
    spec.set_name(amendment.name());
    *spec.mutable_aliases() = amendment.aliases();
    spec.set_file_dtype(amendment.file_dtype());
  }
  for (const std::vector<uint32_t>& sharers : sharers_) {
    std::string owner;  // The first that is left.
    for (const uint32_t index : sharers) {
      if (specs[index].removed()) continue;
      specs[index].set_shares(owner);
      if (owner.empty()) owner = specs[index].name();
    }
  }
  return Create(std::move(specs));
}

absl::StatusOr<TensorListRef> TensorList::Amended(const TableChanges& changes) const {
  std::vector<v1::Tensor> specs = tensors_;
  for (const v1::TableChange& change : changes) {
    const std::optional<uint32_t> index = Find(change.table());
    if (!index || specs[*index].role() != v1::ROLE_TABLE) {
      return InvalidArgument("there is no table ", Quoted(change.table()), " to change");
    }
    v1::Tensor& spec = specs[*index];
    v1::Table& table = *spec.mutable_table();
    if (change.has_admit_after()) table.set_admit_after(change.admit_after());
    if (change.has_expire_after()) table.set_expire_after(change.expire_after());
    if (change.has_cache_bytes()) table.set_cache_bytes(change.cache_bytes());
    if (change.has_max_rows()) table.set_max_rows(change.max_rows());
    if (change.has_device()) spec.set_device(change.device());
    if (change.drop()) spec = Placeholder(spec, *index);
  }
  return Create(std::move(specs));
}

absl::Status TensorList::IndexSharer(uint32_t index) {
  const v1::Tensor& tensor = tensors_[index];
  const std::optional<uint32_t> owner = Find(tensor.shares());
  if (!owner || tensor.role() != v1::ROLE_PARAMETER || !tensors_[*owner].shares().empty() ||
      !CheckMatches(*owner, tensor).ok() ||
      !std::ranges::equal(tensors_[*owner].cuts(), tensor.cuts())) {
    return InvalidArgument(Describe(tensor), " cannot share the values of ",
                           Quoted(tensor.shares()), "; name a parameter of its shape that is ",
                           "listed before it, and has values of its own");
  }
  const auto owned = [&](const std::vector<uint32_t>& each) { return each.front() == *owner; };
  if (const auto found = std::ranges::find_if(sharers_, owned); found != sharers_.end()) {
    found->push_back(index);
  } else {
    sharers_.push_back({*owner, index});
  }
  return absl::OkStatus();
}

absl::Status TensorList::Index() {
  absl::flat_hash_map<std::string, absl::flat_hash_set<std::string>> slots;
  size_t list_bytes = 0;
  for (const v1::Tensor& tensor : tensors_) {
    RETURN_IF_ERROR(CheckTensor(tensor));
    if (tensor.role() == v1::ROLE_STATE) {
      auto& seen = slots[tensor.name()];
      if (!seen.insert(tensor.slot()).second) {
        return InvalidArgument(Describe(tensor), " is listed twice");
      }
      if (seen.size() > kMaxSlots || slots.size() > kMaxTensors) {
        return InvalidArgument(Describe(tensor), " is past the limit of ", kMaxSlots,
                               " slots for each of ", kMaxTensors, " parameters");
      }
      if (const auto owner = Find(tensor.name())) RETURN_IF_ERROR(CheckMatches(*owner, tensor));
    } else {
      if (!slots.empty()) {
        return InvalidArgument(Describe(tensor), " follows optimizer state; list the state last");
      }
      if (!by_name_.emplace(tensor.name(), by_name_.size()).second) {
        return InvalidArgument("two tensors are called ", Quoted(tensor.name()));
      }
      if (!tensor.shares().empty()) RETURN_IF_ERROR(IndexSharer(elements_.size()));
      list_bytes += tensor.name().size() + sizeof(uint64_t) * tensor.shape().size();
      for (const std::string& alias : tensor.aliases()) list_bytes += alias.size();
      if (by_name_.size() > kMaxTensors || list_bytes > kMaxTensorListBytes) {
        return InvalidArgument("a model holds at most ", kMaxTensors, " tensors, with ",
                               FormatBytes(kMaxTensorListBytes),
                               " of names and shapes; join small ones together");
      }
    }
    if (tensor.role() == v1::ROLE_TABLE) tables_.push_back(elements_.size());
    if (tables_.size() > kMaxTables) {
      return InvalidArgument("a model holds at most ", kMaxTables, " tables");
    }
    elements_.push_back(OwnPart(tensor).count);
    if (tensor.role() == v1::ROLE_PARAMETER || tensor.role() == v1::ROLE_PUBLISHED) {
      parameter_elements_ += ElementCount(tensor);
    }
    first_chunk_.push_back(first_chunk_.back() + ChunkCount(elements_.back()));
  }
  return absl::OkStatus();
}

std::optional<uint32_t> TensorList::Find(const std::string& name) const {
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) return std::nullopt;
  return found->second;
}

absl::Status TensorList::CheckMatches(uint32_t index, const v1::Tensor& tensor) const {
  const v1::Tensor& own = tensors_[index];
  const v1::Role role = tensor.role() == v1::ROLE_STATE ? v1::ROLE_PARAMETER : tensor.role();
  const bool factor = IsFactor(own, tensor.slot());
  if (own.role() == role && own.dtype() == tensor.dtype() &&
      std::ranges::equal(factor ? StateSpec(own, tensor.slot()).shape() : own.shape(),
                         tensor.shape())) {
    if (factor && !IsUncut(own)) return NeedsWholeTensor(Describe(tensor), own);
    if (role == v1::ROLE_TABLE) return CheckSameOptions(own, tensor);
    if (tensor.device() == v1::DEVICE_DISK && own.device() != v1::DEVICE_DISK) {
      return InvalidArgument("the model's ", Describe(own), " is not on disk; leave the device ",
                             "out, or export the model and import it with --device disk");
    }
    return absl::OkStatus();
  }
  const auto describe = [](const v1::Tensor& t) {
    return absl::StrCat(t.dtype() == v1::DTYPE_I64 ? "integer " : "", Describe(t), " of shape ",
                        DescribeShape(t));
  };
  return InvalidArgument(describe(tensor), " does not match the model's ", describe(own),
                         "; match it, or use a new model name");
}

}  // namespace stepwell::server
