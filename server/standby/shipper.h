#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/replica/turnstile.h"
#include "server/standby/standby_link.h"
#include "storage/volume/model_folder.h"

namespace stepwell::server {

// Makes one standby's volume like the primary's. Each call sends what the standby lacks of one
// part, as that is on the primary's disk, so following a change and catching up from nothing are
// the same.
//
// Thread-safe; calls block. After any failure it is of no further use, since the standby may have
// got any part of what was sent. DataLoss means that the primary's own files are damaged.
class Shipper {
 public:
  // `volume` must outlive it. `copy` is the id that the standby has offered.
  Shipper(storage::Volume& volume, std::unique_ptr<StandbyLink> link, uint64_t term, uint64_t copy);

  // As those of storage::Mirror.
  absl::Status CopyLabel();
  absl::Status CopyFolder(storage::ModelFolder& folder, peer::Tidying tidying);
  absl::Status CopyRecord(storage::ModelFolder& folder, const std::string& key);
  absl::Status CopyLog(storage::ModelFolder& folder, uint64_t timeline,
                       const std::shared_ptr<storage::Log>& log);
  // The label and every folder, on either side.
  absl::Status CopyAll();

  absl::StatusOr<v1::ReplicationStatus::Copy> Ping(absl::Duration patience);

  // These two do not block. The first is the longest that any shipment has not moved.
  absl::Duration stalled_for() const;
  void Cancel() { link_->Cancel(); }

 private:
  class Outgoing;

  // How far the standby has one log.
  struct Progress {
    uint64_t position = 0;
    std::shared_ptr<storage::Log> log;
    std::unique_ptr<storage::Log::Tail> tail;  // Keeps the frames after `position`.
  };

  // What a step needs must not wait for a whole folder, which may take minutes.
  struct Lanes {
    Turnstile folder;
    Turnstile record;
    Turnstile frames;
    std::map<uint64_t, Progress> logs;  // By timeline, for whoever has the turn of `frames`.
  };

  peer::Parcel NewParcel(uint64_t model = 0, uint64_t timeline = 0) const;
  absl::StatusOr<peer::Answer> Send(const peer::Parcel& parcel);
  std::shared_ptr<Lanes> LanesOf(uint64_t model) ABSL_LOCKS_EXCLUDED(mu_);

  // Notes in `listing` how much of each is no longer needed.
  absl::Status CopyLogs(storage::ModelFolder& folder, peer::Folder& listing);
  absl::Status CopyRecords(storage::ModelFolder& folder, peer::Folder& listing);
  absl::Status SendRecord(uint64_t model, storage::HeldRecord& record,
                          const std::map<std::string, std::string>& keys_by_file);
  // The position up to which the standby's log is known to match. It is begun afresh if need be.
  absl::StatusOr<uint64_t> Match(uint64_t model, uint64_t timeline, storage::Log& log);
  absl::Status CopyFrames(uint64_t model, uint64_t timeline, Progress& progress);

  storage::Volume& volume_;
  const std::unique_ptr<StandbyLink> link_;
  const uint64_t term_;
  const uint64_t copy_;
  Turnstile label_;

  mutable absl::Mutex mu_;
  std::list<absl::Time> moved_at_ ABSL_GUARDED_BY(mu_);  // Of each shipment that is under way.
  std::map<uint64_t, std::shared_ptr<Lanes>> lanes_ ABSL_GUARDED_BY(mu_);  // By model.
};

}  // namespace stepwell::server
