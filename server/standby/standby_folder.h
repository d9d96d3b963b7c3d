#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/standby/replayer.h"
#include "stepwell/peer/standby.pb.h"

namespace stepwell::server {

// One model's folder on a standby, with its open logs and its replayer. The calls carry out the
// parcels of their names. Thread-safe; they block.
class StandbyFolder {
 public:
  // The last two are for the replayer.
  StandbyFolder(Context& context, uint64_t model, Comparisons& comparisons,
                std::function<bool()> make_room);

  uint64_t id() const { return folder_->id(); }
  storage::RecordStore& records() const { return folder_->records(); }
  Replayer& replayer() { return replayer_; }
  // Null unless it has been described or begun.
  std::shared_ptr<storage::Log> log(uint64_t timeline) const ABSL_LOCKS_EXCLUDED(mu_);

  absl::Status ListRecords(peer::Answer& answer);
  absl::Status DescribeLog(uint64_t timeline, peer::Answer& answer);
  absl::Status BeginLog(uint64_t timeline, uint64_t after);
  absl::Status Match(const peer::Folder& listing);
  absl::Status Remove();

  // After this they may be opened anew.
  void CloseLogs() { CloseLogsBefore(UINT64_MAX); }

 private:
  void Keep(uint64_t timeline, const std::shared_ptr<storage::Log>& log) ABSL_LOCKS_EXCLUDED(mu_);
  void CloseLogsBefore(uint64_t timeline) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status MatchNames(const peer::Folder& listing);
  absl::Status FreeUnlisted(const peer::Folder& listing);

  Context& context_;
  const std::shared_ptr<storage::ModelFolder> folder_;
  mutable absl::Mutex mu_;
  std::map<uint64_t, std::shared_ptr<storage::Log>> logs_ ABSL_GUARDED_BY(mu_);  // By timeline.
  Replayer replayer_;
};

}  // namespace stepwell::server
