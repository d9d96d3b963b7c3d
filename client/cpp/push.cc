#include "client/cpp/push.h"

#include <optional>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/messages.h"
#include "proto/tensors.h"

namespace stepwell {
inline namespace client {
namespace {

// The position of the tensor that `sent` is for.
absl::StatusOr<uint32_t> Match(const NamedValues& sent, v1::Role role, const Replica& replica) {
  const std::optional<uint32_t> index = replica.Find(sent.name);
  if (!index) {
    return InvalidArgument("the model has no tensor ", Quoted(sent.name),
                           "; check the name, or add the tensor first");
  }
  const v1::Tensor& tensor = replica.tensor(*index);
  if (tensor.role() != role) {
    return InvalidArgument(Describe(tensor), role == v1::ROLE_PARAMETER
                                                 ? " takes no gradient; send it among the buffers"
                                                 : " is not a buffer; send its gradient");
  }
  if (DTypeOf(sent.values) != FromProto(tensor.dtype())) {
    return InvalidArgument(Describe(tensor), " was sent the wrong type; send ",
                           tensor.dtype() == v1::DTYPE_I64 ? "int64_t" : "float", " values");
  }
  if (CountOf(sent.values) != ElementCount(tensor)) {
    return InvalidArgument(Describe(tensor), " has shape ", DescribeShape(tensor), " but was sent ",
                           CountOf(sent.values), " values; send ", ElementCount(tensor));
  }
  return *index;
}

absl::StatusOr<v1::Push> NewHeader(const StepOptions& options,
                                   const v1::Hyperparameters& hyperparameters) {
  v1::Push header;
  header.set_weight(options.weight);
  if (options.cursor) header.set_cursor(*options.cursor);
  if (options.lr || !options.groups.empty()) {
    ASSIGN_OR_RETURN(*header.mutable_hyperparameters(), Override(hyperparameters, options));
  }
  for (const auto& [name, value] : options.scalars) {
    RETURN_IF_ERROR(CheckName("scalar", name));
    (*header.mutable_scalars())[name] = value;
  }
  return header;
}

}  // namespace

void Push::OwnValues() {
  if (!copies.empty()) return;
  for (Outgoing& tensor : tensors) copies.emplace_back(tensor.values);
}

absl::StatusOr<Push> NewPush(const std::vector<NamedValues>& gradients, const StepOptions& options,
                             const Replica& replica, const v1::Hyperparameters& hyperparameters,
                             Wire wire) {
  Push push;
  ASSIGN_OR_RETURN(push.header, NewHeader(options, hyperparameters));
  push.tensors.reserve(gradients.size() + options.buffers.size());
  std::vector<bool> seen(replica.shapes().size());
  for (const auto& [list, role] :
       {std::pair(&gradients, v1::ROLE_PARAMETER), std::pair(&options.buffers, v1::ROLE_BUFFER)}) {
    for (const NamedValues& sent : *list) {
      ASSIGN_OR_RETURN(const uint32_t index, Match(sent, role, replica));
      if (seen[index]) {
        return InvalidArgument(Describe(replica.tensor(index)), " is listed twice; send it once");
      }
      seen[index] = true;
      push.tensors.push_back({.index = index,
                              .values = sent.values,
                              .wire = role == v1::ROLE_PARAMETER ? GradientType(wire)
                                                                 : replica.tensor(index).dtype()});
    }
  }
  return push;
}

}  // namespace client
}  // namespace stepwell
