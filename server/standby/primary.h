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

// One copy's term as its shard's primary: it catches standbys up, has each commit wait for those
// that are in sync, and keeps the arbiter's list of them true.
//
// A standby is awaited before it is recorded as in sync, and its removal is recorded before a
// commit goes on without it. So whoever is recorded has all that was acknowledged. Only such a copy
// can begin a later term, and it then refuses this one, which is how this one learns that it is
// over.
//
// Thread-safe; calls block, unless they say otherwise.
class Primary final : public storage::Mirror {
 public:
  // `group` is as this copy has just stored it. `wake` asks for a Tick soon, and does not block.
  // The references must outlive the primary.
  Primary(Context& context, const CopyOptions& options, GroupRecords& groups, Dial dial,
          const peer::Group& group, std::function<void()> wake);
  ~Primary() override;

  // Takes on the standbys that ask for it in `group`, which has just been read, or notices that the
  // term is over. One thread at a time.
  void Tick(const peer::Group& group);

  absl::Status CopyLabel() override;
  absl::Status CopyFolder(storage::ModelFolder& folder, peer::Tidying tidying) override;
  absl::Status CopyRecord(storage::ModelFolder& folder, const std::string& key) override;
  absl::Status CopyLog(storage::ModelFolder& folder, uint64_t timeline,
                       const std::shared_ptr<storage::Log>& log) override;
  // As that of Copies.
  absl::Status Confirm();

  // The rest do not block.

  uint64_t term() const { return term_; }
  // Whether enough copies have been in sync for it to serve.
  bool has_enough_copies() const { return enough_; }
  // Why the term is over, or OK. From then on nothing more is committed.
  absl::Status ending() const ABSL_LOCKS_EXCLUDED(mu_);
  void End(const std::string& why) ABSL_LOCKS_EXCLUDED(mu_);
  // Adds its standbys, and why one could not join.
  void Describe(v1::ReplicationStatus& status) const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Standby;
  using Standbys = std::vector<std::shared_ptr<Standby>>;

  Standbys standbys() const ABSL_LOCKS_EXCLUDED(mu_);
  // Runs `send` on each standby that is awaited, and drops those for which it fails.
  absl::Status OnEach(absl::FunctionRef<absl::Status(Standby&)> send);

  void Watch(Standby& standby);
  void CatchUp(Standby& standby);
  absl::Status Drop(Standby& standby, const absl::Status& why);
  // Makes the arbiter's record list `kept` as the standbys. It runs in the turn of `record_`.
  absl::Status Record(const Standbys& kept);

  Context& context_;
  const CopyOptions& options_;
  GroupRecords& groups_;
  const Dial dial_;
  const std::function<void()> wake_;
  const uint64_t group_;
  const uint64_t term_;
  const uint64_t id_;
  Scheduler scheduler_;  // The context's threads may all be waiting for a standby.
  std::atomic<bool> enough_;
  Turnstile record_;

  mutable absl::Mutex mu_;
  absl::Status ending_ ABSL_GUARDED_BY(mu_);
  Standbys standbys_ ABSL_GUARDED_BY(mu_);
  Standbys dropped_ ABSL_GUARDED_BY(mu_);          // Until their alarms have been stopped.
  std::set<uint64_t> spent_ ABSL_GUARDED_BY(mu_);  // The ids of all that have been dropped.
  std::string problem_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::server
