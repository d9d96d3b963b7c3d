#include "proto/error_detail.h"

#include "absl/strings/cord.h"

namespace stepwell {

absl::Status WithDetail(absl::Status status, v1::ErrorDetail::Reason reason,
                        const std::string& tensor) {
  v1::ErrorDetail detail;
  detail.set_reason(reason);
  detail.set_tensor(tensor);
  status.SetPayload(kErrorDetailKey, absl::Cord(detail.SerializeAsString()));
  return status;
}

absl::Status WithMissingBytes(absl::Status status, uint64_t bytes) {
  v1::ErrorDetail detail = DetailOf(status);
  detail.set_missing_bytes(bytes);
  status.SetPayload(kErrorDetailKey, absl::Cord(detail.SerializeAsString()));
  return status;
}

v1::ErrorDetail DetailOf(const absl::Status& status) {
  v1::ErrorDetail detail;
  const auto payload = status.GetPayload(kErrorDetailKey);
  if (payload && !detail.ParseFromString(std::string(*payload))) detail.Clear();
  return detail;
}

}  // namespace stepwell
