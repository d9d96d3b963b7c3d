#include "client/cpp/push.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/messages.h"
#include "client/cpp/row_checks.h"
#include "google/protobuf/util/message_differencer.h"
#include "proto/tensors.h"

namespace stepwell {
inline namespace client {
namespace {

// The lists of tensors in a call to Model::Step.
enum class Use : uint8_t { kGradient, kMerge, kSet };

// The position of the tensor that `sent` is for.
absl::StatusOr<uint32_t> Match(const NamedValues& sent, Use use, const Replica& replica) {
  const std::optional<uint32_t> index = replica.Find(sent.name);
  if (!index) {
    return InvalidArgument("the model has no tensor ", Quoted(sent.name),
                           "; check the name, or add the tensor first");
  }
  const v1::Tensor& tensor = replica.tensor(*index);
  if (IsTableSpec(tensor)) {
    return InvalidArgument("table ", Quoted(sent.name),
                           use == Use::kSet ? " cannot be set in a step; use LoadRows"
                                            : " takes Rows{ids, grads}, as a gradient");
  }
  if (use == Use::kGradient && tensor.role() != v1::ROLE_PARAMETER) {
    return InvalidArgument(Describe(tensor), " takes no gradient; send it among the buffers");
  }
  if (use == Use::kMerge && tensor.role() != v1::ROLE_BUFFER) {
    return InvalidArgument(Describe(tensor), " is not a buffer; send its gradient");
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

absl::StatusOr<RowSpan> MatchRows(const NamedValues& sent, Use use, const Replica& replica) {
  const auto* const grads = std::get_if<std::span<const float>>(&sent.values);
  if (use != Use::kGradient || grads == nullptr) {
    return InvalidArgument("the rows of ", Quoted(sent.name), " must be floats, and be sent among ",
                           "the gradients");
  }
  const std::optional<uint32_t> index = replica.Find(sent.name);
  RETURN_IF_ERROR(CheckIsTable(sent.name, index ? &replica.tensor(*index) : nullptr));
  const Rows given = {*sent.values.ids, *grads, sent.values.offsets, sent.values.weights};
  ASSIGN_OR_RETURN(RowSpan rows, RowsOfGradients(replica.tensor(*index), given));
  rows.index = *index;
  return rows;
}

template <typename T>
void OwnSpan(std::span<const T>& elements, std::vector<ValuesCopy>& copies) {
  Values values = elements;
  copies.emplace_back(values);
  elements = std::get<std::span<const T>>(values);
}

absl::Status AddToPush(const std::vector<NamedValues>& list, Use use, const Replica& replica,
                       Wire wire, Push& push) {
  std::vector<bool> seen(replica.size());
  for (const NamedValues& sent : list) {
    if (sent.values.ids) {
      ASSIGN_OR_RETURN(push.rows.emplace_back(), MatchRows(sent, use, replica));
      push.rows.back().wire = ParameterType(wire);
      continue;
    }
    ASSIGN_OR_RETURN(const uint32_t index, Match(sent, use, replica));
    const v1::Tensor& tensor = replica.tensor(index);
    if (seen[index]) return InvalidArgument(Describe(tensor), " is listed twice; send it once");
    seen[index] = true;
    push.tensors.push_back({.index = index,
                            .values = sent.values,
                            .wire = use == Use::kGradient ? GradientType(wire) : tensor.dtype(),
                            .sets = use == Use::kSet});
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Push> NewHeader(const StepOptions& options,
                                   const v1::OpenResponse::Opened& seat) {
  v1::Push header;
  header.set_weight(options.weight);
  if (options.cursor) header.set_cursor(*options.cursor);
  ASSIGN_OR_RETURN(std::vector<v1::Override> overrides, OverridesOf(options));
  for (v1::Override& each : overrides) *header.add_overrides() = std::move(each);
  // The server then refuses a round whose workers opened the model with different options.
  if (!overrides.empty() && seat.mode().has_sync()) {
    *header.mutable_hyperparameters() = seat.hyperparameters();
    header.mutable_hyperparameters()->clear_schedule();
  }
  for (const auto& [name, value] : options.scalars) {
    RETURN_IF_ERROR(CheckName("scalar", name));
    (*header.mutable_scalars())[name] = value;
  }
  return header;
}

// `header` without the fields in which a repeat of the push may differ.
v1::Push IntentOf(v1::Push header) {
  header.clear_sequence();
  header.clear_encoding();
  header.clear_known_contributors();
  header.clear_scalars();
  header.clear_hyperparameters();
  return header;
}

std::span<const std::byte> BytesOf(const Values& values) {
  return std::visit([](auto elements) { return std::as_bytes(elements); }, values);
}

bool SameBits(const Values& a, const Values& b) {
  return std::ranges::equal(BytesOf(a), BytesOf(b));
}

}  // namespace

bool Push::Repeats(const Push& other) const {
  const auto same_tensor = [](const Outgoing& a, const Outgoing& b) {
    return a.index == b.index && a.sets == b.sets && SameBits(a.values, b.values);
  };
  const auto same_rows = [](const RowSpan& a, const RowSpan& b) {
    return a.index == b.index && a.name == b.name && SameBits(a.ids, b.ids) &&
           SameBits(a.floats, b.floats) && SameBits(a.offsets, b.offsets) &&
           SameBits(a.weights, b.weights);
  };
  return google::protobuf::util::MessageDifferencer::Equals(IntentOf(header),
                                                            IntentOf(other.header)) &&
         std::ranges::is_permutation(tensors, other.tensors, same_tensor) &&
         std::ranges::is_permutation(rows, other.rows, same_rows);
}

void Push::OwnValues(const Replica& replica) {
  if (!copies.empty()) return;
  for (Outgoing& tensor : tensors) {
    if (replica.uncommitted() && replica.Holds(BytesOf(tensor.values).data())) continue;
    copies.emplace_back(tensor.values);
  }
  for (RowSpan& table : rows) {
    OwnSpan(table.ids, copies);
    OwnSpan(table.floats, copies);
    OwnSpan(table.offsets, copies);
    OwnSpan(table.weights, copies);
  }
}

absl::StatusOr<Push> NewPush(const std::vector<NamedValues>& gradients, const StepOptions& options,
                             const Replica& replica, const v1::OpenResponse::Opened& seat,
                             Wire wire) {
  Push push;
  ASSIGN_OR_RETURN(push.header, NewHeader(options, seat));
  push.tensors.reserve(gradients.size() + options.buffers.size() + options.values.size());
  RETURN_IF_ERROR(AddToPush(gradients, Use::kGradient, replica, wire, push));
  RETURN_IF_ERROR(AddToPush(options.buffers, Use::kMerge, replica, wire, push));
  RETURN_IF_ERROR(AddToPush(options.values, Use::kSet, replica, wire, push));
  return push;
}

}  // namespace client
}  // namespace stepwell
