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

// A standby's side of one primary's shipments: it writes them to the volume. Once that has caught
// up, it is at each moment as a crash could have left the primary's. Whom they may come from is for
// its caller to judge. Thread-safe; calls block.
class Receiver {
 public:
  // Takes in one shipment. For one thread; it must not outlive the receiver.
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
    // Moves past the pieces that are full, and stores the frame or the record after its last.
    absl::Status Settle();
    absl::Status StoreFrame();

    Receiver& receiver_;
    std::shared_ptr<StandbyFolder> folder_;
    peer::Answer answer_;

    // What is arriving: the size of each piece of a frame or a record, and how far it has got.
    std::vector<uint64_t> sizes_;
    size_t piece_ = 0;
    uint64_t filled_ = 0;
    std::unique_ptr<storage::RecordCopy> record_;
    uint64_t term_ = 0;
    std::string entry_;
    std::vector<BufferRef> chunks_;

    std::shared_ptr<storage::Log> log_;  // That of its frames,
    uint64_t added_ = 0;                 // and the position of the last.
  };

  // Both must outlive it.
  Receiver(Context& context, Comparisons& comparisons);
  ~Receiver() { Close(/*promoted=*/false); }

  // That of the model which is furthest behind. Does not block.
  absl::Duration lag() const;

  // Lets go of the volume, and with `promoted` leaves its replicas in the context. No delivery may
  // be called meanwhile or afterwards.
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
