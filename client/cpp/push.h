#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/outgoing.h"
#include "client/cpp/replica.h"
#include "client/cpp/row_frames.h"
#include "stepwell/model.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// A push, with everything needed to send it or to resend it.
struct Push {
  // Copies the values that the push borrows from the user, so that it can outlive the user's call.
  // Values that point into an uncommitted `replica` stay borrowed: a provisional update has
  // overwritten them, and the next pull restores them in place.
  void OwnValues(const Replica& replica);

  // Whether both ask for the same, bit for bit. Scalars and the order of tensors do not count.
  bool Repeats(const Push& other) const;

  v1::Push header;
  std::vector<Outgoing> tensors;
  std::vector<RowSpan> rows;
  std::vector<ValuesCopy> copies;
};

// The push for a call to Model::Step, short of its sequence number, version and encoding.
// InvalidArgument if the values do not match the model that `replica` shows.
absl::StatusOr<Push> NewPush(const std::vector<NamedValues>& gradients, const StepOptions& options,
                             const Replica& replica, const v1::OpenResponse::Opened& seat,
                             Wire wire);

}  // namespace client
}  // namespace stepwell
