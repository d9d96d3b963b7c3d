// Facts about a v1::Mode.

#pragma once

#include <string>

#include "absl/time/time.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

inline bool IsSet(const v1::Mode& mode) { return mode.kind_case() != v1::Mode::KIND_NOT_SET; }

// Whether workers come and go, and count for as long as their leases last.
inline bool HasLeases(const v1::Mode& mode) {
  return mode.has_elastic() || mode.has_asynchronous();
}

// How long a worker counts after it was last heard from. Infinite in Sync.
absl::Duration LeaseOf(const v1::Mode& mode);

// `mode` with its defaults filled in, as it is stored.
v1::Mode WithDefaults(v1::Mode mode);

// For messages: "Sync(4)", "Elastic", "Async".
std::string DescribeMode(const v1::Mode& mode);

}  // namespace stepwell::server
