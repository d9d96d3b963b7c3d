#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "server/replica/context.h"
#include "server/standby/copy_options.h"
#include "server/standby/group_records.h"
#include "server/standby/shipper.h"

namespace stepwell::server {

// One copy's term as the primary of its shard. It catches standbys up, makes each commit wait for
// those that are in sync, and keeps the arbiter's list of them correct.
//
// Commits start to wait for a standby before it is recorded as in sync, and its removal is recorded
// before a commit goes on without it. So every recorded copy has every acknowledged change. Only a
// recorded copy can begin a later term. It then refuses this primary's shipments, which is how this
// primary learns that its term is over.
//
// Thread-safe; calls block, unless they say otherwise.
class Primary final : public storage::Mirror {
 public:
  // `group` is the record that this copy has just stored. `wake` asks for a Tick soon, and must not
  // block. The references must outlive the primary.
  Primary(Context& context, const CopyOptions& options, GroupRecords& groups, Dial dial,
          const peer::Group& group, std::function<void()> wake);
  ~Primary() override;

  // Starts to catch up the standbys that have asked for it in `group`, which was just read from the
  // arbiter. Ends the term if `group` has another. One thread at a time.
  void Tick(const peer::Group& group);

  absl::Status CopyLabel() override;
  absl::Status CopyFolder(storage::ModelFolder& folder, peer::Tidying tidying) override;
  absl::Status CopyRecord(storage::ModelFolder& folder, const std::string& key) override;
  absl::Status CopyLog(storage::ModelFolder& folder, uint64_t timeline,
                       const std::shared_ptr<storage::Log>& log) override;
  // Implements Copies::Confirm, by pinging each standby that could have taken over.
  absl::Status Confirm();

  // The rest do not block.

  uint64_t term() const { return term_; }
  // Whether --min-copies copies have been in sync, so that the primary may serve.
  bool has_enough_copies() const { return enough_; }
  // Why the term is over, or OK while it lasts. Nothing is committed once it is over.
  absl::Status ending() const ABSL_LOCKS_EXCLUDED(mu_);
  void End(const std::string& why) ABSL_LOCKS_EXCLUDED(mu_);
  // Adds the standbys to `status`, and any problem with them.
  void Describe(v1::ReplicationStatus& status) const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Standby;
  using Standbys = std::vector<std::shared_ptr<Standby>>;

  Standbys standbys() const ABSL_LOCKS_EXCLUDED(mu_);
  // Runs `send` on each standby that is awaited, and drops those for which it fails.
  absl::Status OnEach(absl::FunctionRef<absl::Status(Standby&)> send);

  // Pings the standby, and drops it if it is silent or stalled.
  void Watch(Standby& standby);
  // Makes one pass over the volume or, once the standby has everything, records it as in sync.
  void CatchUp(Standby& standby);
  // Gives up on the standby. Fails, and ends the term, if commits may not go on without it.
  absl::Status Drop(Standby& standby, const absl::Status& why);
  // Stores those of `kept` that have caught up as the standbys in sync. Needs the turn of
  // `record_`.
  absl::Status Record(const Standbys& kept);

  Context& context_;
  const CopyOptions& options_;
  GroupRecords& groups_;
  const Dial dial_;
  const std::function<void()> wake_;
  const uint64_t group_;
  const uint64_t term_;
  const uint64_t id_;
  Scheduler scheduler_;  // Its own, as the context's threads may all be waiting for a standby.
  std::atomic<bool> enough_;
  Turnstile record_;

  mutable absl::Mutex mu_;
  absl::Status ending_ ABSL_GUARDED_BY(mu_);
  Standbys standbys_ ABSL_GUARDED_BY(mu_);
  Standbys dropped_ ABSL_GUARDED_BY(mu_);                // Kept until their alarms are stopped.
  std::set<uint64_t> dropped_ids_ ABSL_GUARDED_BY(mu_);  // Of every standby dropped in this term.
  std::string problem_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::server
