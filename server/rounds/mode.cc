#include "server/rounds/mode.h"

#include "absl/strings/str_cat.h"

namespace stepwell::server {

absl::Duration LeaseOf(const v1::Mode& mode) {
  if (!HasLeases(mode)) return absl::InfiniteDuration();
  return absl::Seconds(mode.has_elastic() ? mode.elastic().lease() : mode.asynchronous().lease());
}

v1::Mode WithDefaults(v1::Mode mode) {
  constexpr double kDefaultLease = 10;
  if (mode.has_elastic()) {
    if (mode.elastic().lease() == 0) mode.mutable_elastic()->set_lease(kDefaultLease);
  } else if (mode.has_asynchronous()) {
    v1::Mode::Async& options = *mode.mutable_asynchronous();
    if (options.lease() == 0) options.set_lease(kDefaultLease);
    if (options.pushes_per_step() == 0) options.set_pushes_per_step(1);
  } else if (!mode.has_sync()) {
    mode.mutable_sync()->set_workers(1);
  }
  return mode;
}

std::string DescribeMode(const v1::Mode& mode) {
  if (mode.has_elastic()) return "Elastic";
  return mode.has_asynchronous() ? "Async" : absl::StrCat("Sync(", mode.sync().workers(), ")");
}

}  // namespace stepwell::server
