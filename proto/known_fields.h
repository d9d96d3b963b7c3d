#pragma once

#include <cstddef>

#include "absl/status/status.h"
#include "base/errors.h"

namespace stepwell {

// InvalidArgument if `options`, at any depth, has a field from a later release. Ignoring it would
// train another way than was asked, and storing it would change what a later release replays.
template <typename Message>
absl::Status CheckKnown(const char* what, Message options) {
  const size_t bytes = options.ByteSizeLong();
  options.DiscardUnknownFields();
  if (options.ByteSizeLong() == bytes) return absl::OkStatus();
  return InvalidArgument(what, " has an option that this server does not know; upgrade it");
}

}  // namespace stepwell
