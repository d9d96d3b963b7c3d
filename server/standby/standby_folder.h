#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/standby/replayer.h"
#include "stepwell/peer/standby.pb.h"

namespace stepwell::server {

// One model's folder on a standby, with its open logs and its replayer. Thread-safe; calls block.
class StandbyFolder {
 public:
  // `comparisons` and `make_room` are passed to the Replayer.
  StandbyFolder(Context& context, uint64_t model, Comparisons& comparisons,
                std::function<bool()> make_room);

  uint64_t id() const { return folder_->id(); }
  storage::RecordStore& records() const { return folder_->records(); }
  Replayer& replayer() { return replayer_; }
  // Null until DescribeLog or BeginLog has opened that log.
  std::shared_ptr<storage::Log> log(uint64_t timeline) const ABSL_LOCKS_EXCLUDED(mu_);

  // Each of these carries out one kind of parcel, as standby.proto describes. Match is for a
  // Folder.
  absl::Status ListRecords(peer::Answer& answer);
  absl::Status DescribeLog(uint64_t timeline, peer::Answer& answer);
  absl::Status BeginLog(uint64_t timeline, uint64_t after);
  absl::Status Match(const peer::Folder& listing);
  absl::Status Remove();

  // Closes every log, so that others may open them.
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
