#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/job/versions.h"
#include "server/job/waiter.h"
#include "server/replica/turnstile.h"

namespace stepwell::server {

// Where the parts of a model's next version wait for each other. The call that brings the last one
// commits them all. Nothing here is stored: after a crash, each client sends its part again.
// Thread-safe.
class Gathering {
 public:
  // As FindVersion.
  using Find = absl::FunctionRef<absl::StatusOr<std::optional<uint64_t>>()>;
  using Commit = absl::FunctionRef<absl::StatusOr<uint64_t>(std::span<const VersionPart>)>;

  // Blocks until the version is committed, and returns its number. If the wait is given up, the
  // part is withdrawn. `find` is called when no commit is under way, so that a retry joins no later
  // version.
  absl::StatusOr<uint64_t> Join(VersionPart part, Waiter& waiter, Find find, Commit commit);

  // What the parts that are here wait for, such as "part 1 of 2 to be published". Empty if there
  // are none. Does not wait for a commit.
  std::string DescribeAwaited() ABSL_LOCKS_EXCLUDED(mu_);

  // Ends every wait with `why`.
  void Dismiss(const absl::Status& why);
  // Wakes the waiting calls, so that they check whether they are still open.
  void WakeWaiters() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Member {
    VersionPart part;
    Waiter* waiter = nullptr;
    std::optional<absl::StatusOr<uint64_t>> result;  // Guarded by `mu_`.
  };

  // These three run in a turn.

  // Withdraws the parts whose clients have gone. A call notices that only at its next report.
  void DropAbandoned() ABSL_LOCKS_EXCLUDED(mu_);
  // Adds `member`. Returns all the parts if it completes the version, and otherwise none.
  absl::StatusOr<std::vector<VersionPart>> Enter(Member& member) ABSL_LOCKS_EXCLUDED(mu_);
  void AnswerAll(const absl::StatusOr<uint64_t>& result) ABSL_LOCKS_EXCLUDED(mu_);

  absl::Status Await(const Member& member) ABSL_LOCKS_EXCLUDED(mu_);
  std::string DescribeMissing(uint32_t parts) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Turnstile turnstile_;  // Members come and go only in a turn.
  absl::Mutex mu_;
  absl::CondVar answered_;
  std::map<uint32_t, Member*> members_ ABSL_GUARDED_BY(mu_);  // By part.
};

}  // namespace stepwell::server
