#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/replica/turnstile.h"
#include "server/standby/standby_link.h"
#include "storage/volume/model_folder.h"

namespace stepwell::server {

// Makes one standby's volume match the primary's. Each call reads one part from the primary's disk
// and sends what the standby lacks of it, so the same code follows changes and catches up from
// nothing.
//
// Thread-safe; calls block. After any failure the shipper must be discarded, since the standby may
// have received any part of what was sent. DataLoss means that the primary's own files are damaged.
class Shipper {
 public:
  // `volume` must outlive it. `copy` is the id that the standby has offered.
  Shipper(storage::Volume& volume, std::unique_ptr<StandbyLink> link, uint64_t term, uint64_t copy);

  // storage::Mirror describes these four.
  absl::Status CopyLabel();
  absl::Status CopyFolder(storage::ModelFolder& folder, peer::Tidying tidying);
  absl::Status CopyRecord(storage::ModelFolder& folder, const std::string& key);
  absl::Status CopyLog(storage::ModelFolder& folder, uint64_t timeline,
                       const std::shared_ptr<storage::Log>& log);
  // Copies the label and every model's folder, and removes the folders that only the standby has.
  absl::Status CopyAll();

  absl::StatusOr<v1::ReplicationStatus::Copy> Ping(absl::Duration patience);

  // The longest time for which a shipment in progress has not moved. Does not block.
  absl::Duration stalled_for() const;
  // Makes every call fail from now on. Does not block.
  void Cancel() { link_->Cancel(); }

 private:
  class Outgoing;

  // How much of one log the standby has.
  struct Progress {
    uint64_t position = 0;
    std::shared_ptr<storage::Log> log;
    std::unique_ptr<storage::Log::Tail> tail;  // Keeps the frames after `position`.
  };

  // Separate turns, so that a step's frames and blobs do not wait for a copy of the whole folder,
  // which may take minutes.
  struct Lanes {
    Turnstile folder;
    Turnstile record;
    Turnstile frames;
    std::map<uint64_t, Progress> logs;  // By timeline, for whoever has the turn of `frames`.
  };

  peer::Parcel NewParcel(uint64_t model = 0, uint64_t timeline = 0) const;
  absl::StatusOr<peer::Answer> Send(const peer::Parcel& parcel);
  std::shared_ptr<Lanes> LanesOf(uint64_t model) ABSL_LOCKS_EXCLUDED(mu_);

  // Also notes in `listing` how far each log has been truncated.
  absl::Status CopyLogs(storage::ModelFolder& folder, peer::Folder& listing);
  // Sends the records that the standby lacks, and adds the key of every record to `kept`.
  absl::Status CopyRecords(storage::ModelFolder& folder, std::set<std::string>& kept);
  // `keys_by_file` names, by a file's id, a record on the standby that already has that file.
  absl::Status SendRecord(uint64_t model, storage::HeldRecord& record,
                          const std::map<std::string, std::string>& keys_by_file);
  // Returns the position up to which the standby's log matches `log`. If the two have diverged, it
  // has the standby begin an empty log.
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
