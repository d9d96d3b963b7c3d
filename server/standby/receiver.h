#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/standby/standby_folder.h"
#include "stepwell/peer/standby.pb.h"

namespace stepwell::server {

// Writes one primary's shipments to a standby's volume. Once the standby has caught up, its volume
// is always in a state that a crash could have left on the primary. The caller checks who sent a
// shipment. Thread-safe; calls block.
class Receiver {
 public:
  // Receives one shipment. For one thread; it must not outlive the receiver.
  class Delivery {
   public:
    explicit Delivery(Receiver& receiver) : receiver_(receiver) {}

    // standby.proto has each parcel's contract.
    absl::Status Take(const peer::Parcel& parcel);
    absl::StatusOr<peer::Answer> Finish();

   private:
    absl::Status Act(const peer::Parcel& parcel);
    absl::Status BeginFrame(const peer::Parcel::Frame& frame, uint64_t timeline);
    absl::Status BeginRecord(const peer::Parcel::Record& record);
    absl::Status Fill(std::span<const std::byte> bytes);
    // Skips the pieces that are complete. After the last piece, it stores the frame or the record.
    absl::Status FinishPieces();
    absl::Status StoreFrame();

    Receiver& receiver_;
    std::shared_ptr<StandbyFolder> folder_;
    peer::Answer answer_;

    // The frame or record that is arriving. Its pieces are a frame's entry and chunks, or a
    // record's files. `filled_` bytes of piece `piece_` have come.
    std::vector<uint64_t> sizes_;
    size_t piece_ = 0;
    uint64_t filled_ = 0;
    std::unique_ptr<storage::RecordCopy> record_;
    uint64_t term_ = 0;
    std::string entry_;
    std::vector<BufferRef> chunks_;

    std::shared_ptr<storage::Log> log_;  // The log that this shipment's frames go to.
    uint64_t added_ = 0;                 // The position of the last frame in that log.
  };

  // Both arguments must outlive the receiver.
  Receiver(Context& context, Comparisons& comparisons);
  ~Receiver() { Close(/*promoted=*/false); }

  // The replay lag of the model that is furthest behind. Does not block.
  absl::Duration lag() const;

  // Stops replaying and closes the logs. With `promoted`, it leaves the replicas in the context. No
  // Delivery may be used during or after this call.
  void Close(bool promoted);

 private:
  std::shared_ptr<StandbyFolder> FolderOf(uint64_t model) ABSL_LOCKS_EXCLUDED(mu_);
  std::vector<std::shared_ptr<StandbyFolder>> folders() const ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status Remove(StandbyFolder& folder);

  Context& context_;
  Comparisons& comparisons_;
  mutable absl::Mutex mu_;
  std::map<uint64_t, std::shared_ptr<StandbyFolder>> folders_ ABSL_GUARDED_BY(mu_);  // By model.
};

}  // namespace stepwell::server
