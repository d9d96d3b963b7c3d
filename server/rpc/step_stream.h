#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/rpc/shared_lane.h"

namespace stepwell::server {

// Where one session's pushes go: to the model on a lead, and to its part on a follower.
class StepTarget {
 public:
  virtual ~StepTarget() = default;

  // An empty push to fill, or null if its values are to be thrown away.
  virtual absl::StatusOr<std::unique_ptr<StagedValues>> BeginPush() = 0;

  // Returns the update that answers the push, or none if it has only been staged.
  virtual absl::StatusOr<std::optional<Reading>> Push(v1::Push push,
                                                      std::unique_ptr<StagedValues> values,
                                                      Waiter& waiter) = 0;

  virtual absl::StatusOr<Reading> Fetch(const std::string& claim) = 0;
  // Waits for the step of a push that was only staged and has `answer_ahead`, and returns this
  // shard's part of it. The wait ends if `check_open` fails.
  virtual absl::StatusOr<Reading> AnswerAhead(absl::FunctionRef<absl::Status()> /*check_open*/) {
    return Reading();
  }
};

// One worker's Step call: pushes in, and updates out.
class StepStream {
 public:
  // Any shared memory is charged to `workspace`.
  StepStream(FrameStream& stream, StepTarget& target, Workspace& workspace)
      : stream_(stream), target_(target), lane_(stream, workspace) {}

  // Serves pushes until the client has no more. `frame` is the stream's first message.
  absl::Status Serve(v1::StepRequest& frame);

 private:
  absl::StatusOr<uint64_t> UsualBytes();
  absl::Status Stage(const v1::StepRequest& frame);
  absl::Status Answer(v1::Push& push);
  absl::Status Send(Reading reading);

  FrameStream& stream_;
  StepTarget& target_;
  SharedLane lane_;
  bool in_push_ = false;
  std::unique_ptr<StagedValues> values_;  // Of the push under way.
  v1::Encoding encoding_;                 // Of the last push.
};

}  // namespace stepwell::server
