#include "server/job/requests.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/known_fields.h"
#include "server/job/attachments.h"
#include "server/partition/limits.h"
#include "server/rounds/mode.h"

namespace stepwell::server {
namespace {

// Each override goes through all the groups, under the model's lock.
absl::Status CheckOverrides(const v1::Push& push) {
  size_t names = 0;
  for (const v1::Group& each : push.hyperparameters().groups()) {
    names += std::max(each.params_size(), 1);
  }
  for (const v1::Override& each : push.overrides()) names += each.params_size();
  if (std::cmp_greater(push.overrides_size(), kMaxOverrides) || names > 2 * kMaxTensors) {
    return InvalidArgument("a push has at most ", kMaxOverrides,
                           " overrides, and its overrides and groups list at most ",
                           2 * kMaxTensors, " names; join those that have the same options");
  }
  for (const v1::Override& each : push.overrides()) {
    RETURN_IF_ERROR(CheckKnown("the optimizer", each));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TensorListRef> CheckOpen(const v1::OpenRequest& request) {
  RETURN_IF_ERROR(CheckName("model", request.model()));
  RETURN_IF_ERROR(CheckName("worker", request.worker()));
  if (!request.run_id().empty()) RETURN_IF_ERROR(CheckName("run", request.run_id()));
  RETURN_IF_ERROR(CheckMode(request.mode()));
  RETURN_IF_ERROR(CheckKnown("the optimizer", request.hyperparameters()));
  RETURN_IF_ERROR(CheckAttachments(request.attachments(), {}));
  return TensorList::FromClient(request.tensors());
}

absl::Status CheckMode(const v1::Mode& mode) {
  constexpr double kShortestLease = 0.1;
  constexpr double kLongestWait = 7 * 24 * 3600;
  constexpr double kLargestExponent = 16;
  const auto within = [](const char* option, double value, double least, double most) {
    if (value >= least && value <= most) return absl::OkStatus();
    return InvalidArgument(option, " must be from ", least, " to ", most, ", not ", value);
  };
  RETURN_IF_ERROR(CheckKnown("the mode", mode));
  const v1::Mode filled = WithDefaults(mode);
  if (const v1::Mode::Elastic& elastic = filled.elastic(); filled.has_elastic()) {
    RETURN_IF_ERROR(within("Elastic's min_workers", elastic.min_workers(), 1, kMaxWorkers));
    RETURN_IF_ERROR(within("Elastic's grace", elastic.grace(), 0, kLongestWait));
    return within("Elastic's lease", elastic.lease(), kShortestLease, kLongestWait);
  }
  if (const v1::Mode::Async& async = filled.asynchronous(); filled.has_asynchronous()) {
    RETURN_IF_ERROR(within("Async's pushes_per_step", async.pushes_per_step(), 1, kMaxWorkers));
    RETURN_IF_ERROR(
        within("Async's staleness_exponent", async.staleness_exponent(), 0, kLargestExponent));
    return within("Async's lease", async.lease(), kShortestLease, kLongestWait);
  }
  const uint32_t workers = filled.sync().workers();
  if (workers > 0 && workers <= kMaxWorkers) return absl::OkStatus();
  return InvalidArgument("Sync takes 1 to ", kMaxWorkers, " workers, not ", workers);
}

absl::Status CheckCursor(const std::string& cursor) {
  if (cursor.size() <= kMaxCursorBytes) return absl::OkStatus();
  return InvalidArgument("the cursor has ", cursor.size(), " bytes, and the limit is ",
                         FormatBytes(kMaxCursorBytes), "; keep a position in it, not the data");
}

absl::Status CheckPush(const v1::Push& push, bool has_gradients) {
  if (push.skip() && (has_gradients || (!push.scalars().empty() && !push.veto()))) {
    return InvalidArgument(
        "a skip carries no gradients or scalars; send a push, or leave them out");
  }
  if (!push.skip() && (push.veto() || push.between_steps())) {
    return InvalidArgument("only a skip can veto a round, or come between steps");
  }
  if (!push.overrides().empty()) RETURN_IF_ERROR(CheckOverrides(push));
  for (const v1::Amendment& each : push.amendments()) {
    RETURN_IF_ERROR(CheckKnown("an amendment", each));
  }
  // The upper limit keeps a round's total finite.
  if (push.has_weight() &&
      !(push.weight() > 0 && push.weight() <= std::numeric_limits<float>::max())) {
    return InvalidArgument("a push's weight must be positive and finite, not ", push.weight(),
                           "; to count for nothing, skip the round");
  }
  if (push.has_hyperparameters()) {
    RETURN_IF_ERROR(CheckKnown("the optimizer", push.hyperparameters()));
  }
  RETURN_IF_ERROR(CheckCursor(push.cursor()));
  if (push.scalars().size() > kMaxScalars) {
    return InvalidArgument("a push has at most ", kMaxScalars, " scalars, not ",
                           push.scalars().size());
  }
  for (const auto& [name, value] : push.scalars()) RETURN_IF_ERROR(CheckName("scalar", name));
  return CheckEncoding(push.encoding());
}

absl::Status CheckEncoding(const v1::Encoding& encoding) {
  const v1::DType wire = encoding.wire();
  if (wire == v1::DTYPE_F32 || wire == v1::DTYPE_BF16 || wire == v1::DTYPE_F16) {
    return absl::OkStatus();
  }
  return InvalidArgument("the wire type must be DTYPE_F32, DTYPE_BF16 or DTYPE_F16, not type ",
                         wire);
}

}  // namespace stepwell::server
