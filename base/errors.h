// Stepwell's errors. Each has a canonical code of its own, so a client in any language can tell
// them apart by the gRPC status alone. The arguments are concatenated, as by absl::StrCat.

#pragma once

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace stepwell {

template <absl::StatusCode kCode>
struct ErrorKind {
  static constexpr absl::StatusCode code = kCode;

  template <typename... Parts>
  absl::Status operator()(const Parts&... parts) const {
    return absl::Status(kCode, absl::StrCat(parts...));
  }
};

inline constexpr ErrorKind<absl::StatusCode::kInvalidArgument> InvalidArgument;
inline constexpr ErrorKind<absl::StatusCode::kOutOfRange> NonFinite;
inline constexpr ErrorKind<absl::StatusCode::kNotFound> NotFound;
inline constexpr ErrorKind<absl::StatusCode::kAlreadyExists> AlreadyExists;
inline constexpr ErrorKind<absl::StatusCode::kUnavailable> Unavailable;
inline constexpr ErrorKind<absl::StatusCode::kDeadlineExceeded> Timeout;
inline constexpr ErrorKind<absl::StatusCode::kResourceExhausted> ResourceExhausted;
inline constexpr ErrorKind<absl::StatusCode::kFailedPrecondition> Fenced;
inline constexpr ErrorKind<absl::StatusCode::kAborted> RolledBack;
inline constexpr ErrorKind<absl::StatusCode::kDataLoss> StateLost;

// `status` with another code and message, and the same details. It must not be OK.
inline absl::Status Restate(const absl::Status& status, absl::StatusCode code,
                            absl::string_view message) {
  absl::Status restated(code, message);
  status.ForEachPayload(
      [&](absl::string_view type, const absl::Cord& detail) { restated.SetPayload(type, detail); });
  return restated;
}

// `status` with "context: " before its message. An OK status stays OK.
template <typename... Parts>
absl::Status Annotate(const absl::Status& status, const Parts&... context) {
  if (status.ok()) return status;
  return Restate(status, status.code(), absl::StrCat(context..., ": ", status.message()));
}

}  // namespace stepwell
