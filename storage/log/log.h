#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "stepwell/stored/records.pb.h"
#include "storage/file_system.h"
#include "storage/log/segment.h"
#include "tensor/buffer.h"

namespace stepwell::storage {

// The changes to one model since its last snapshot: checksummed frames at consecutive positions, in
// preallocated files that are recycled. It describes itself, and can be read without RocksDB.
//
// Thread-safe, and every call may block unless it says otherwise. Damage is DataLoss. Other errors
// are typed as FileSystem's are.
class Log {
 public:
  struct Frame {
    uint64_t position = 0;
    uint64_t term = 0;
    stored::LogEntry entry;
    const FrameReader* reader = nullptr;  // Lasts for the visit.
  };
  // Reads and checks a frame's chunks. A visitor calls it once it has freed those of earlier
  // frames, or not at all.
  using LoadChunks = absl::FunctionRef<absl::StatusOr<std::vector<BufferRef>>(Device& device)>;
  using Visitor = absl::FunctionRef<absl::Status(Frame frame, LoadChunks load)>;

  // A reader that follows the log. Truncate keeps the frames that it has yet to visit. It must not
  // outlive the log.
  class Tail {
   public:
    Tail(const Tail&) = delete;
    Tail& operator=(const Tail&) = delete;
    ~Tail();

    // Waits up to `patience` for a new durable frame, then visits all that there are, if any. It
    // stops at the first error, and the next call starts with that frame. One thread at a time.
    absl::Status Read(absl::Duration patience, Visitor visit);
    // Makes any Read that is waiting, and all later ones, return Cancelled. Does not block.
    void Cancel();

   private:
    friend class Log;
    Tail(Log& log, std::multiset<uint64_t>::iterator hold) : log_(log), hold_(hold) {}

    Log& log_;
    std::multiset<uint64_t>::iterator hold_ ABSL_GUARDED_BY(log_.mu_);
    bool cancelled_ ABSL_GUARDED_BY(log_.mu_) = false;
  };

  // Durably makes an empty log in `directory`, whose first frame will be at `after` + 1. It
  // replaces any that is there. `files` must outlive the log.
  static absl::StatusOr<std::unique_ptr<Log>> Create(FileSystem& files,
                                                     const FileSystem::Path& directory,
                                                     uint64_t after = 0);
  // Opens a log that a snapshot includes up to position `after`, so that damage before there does
  // not matter. It drops a last frame that a crash tore, and makes the rest durable. NotFound if
  // there is none. A log that is refused is left as it was. Damage to chunks may show only when
  // they are loaded.
  static absl::StatusOr<std::unique_ptr<Log>> Open(FileSystem& files,
                                                   const FileSystem::Path& directory,
                                                   uint64_t after);

  // Opens a log with all the frames that it still has, whether or not they are needed. One that is
  // opened `read_only` is left as it is, and takes no frames.
  static absl::StatusOr<std::unique_ptr<Log>> OpenWhole(FileSystem& files,
                                                        const FileSystem::Path& directory,
                                                        bool read_only);

  ~Log();

  // The position of the last durable frame. Does not block.
  uint64_t last_position() const { return last_; }
  // The highest position that has been truncated. Does not block.
  uint64_t truncated() const ABSL_LOCKS_EXCLUDED(mu_);
  // The term of the frame at `position`, which is durable and past truncated().
  absl::StatusOr<uint64_t> TermAt(uint64_t position);

  // The size of the frames that are queued. Does not block.
  uint64_t unsynced_bytes() const ABSL_LOCKS_EXCLUDED(mu_);

  // Only one thread at a time may call Add or Append. If `term` is lower than an earlier frame's,
  // the frame gets that earlier term.

  // Takes room on the disk for a frame, queues it for Sync, and returns its position. The chunks
  // must not change until it is durable. After a failure nothing was added.
  absl::StatusOr<uint64_t> Add(uint64_t term, const stored::LogEntry& entry,
                               std::span<const BufferRef> chunks);
  // Add and Sync, except that after ResourceExhausted nothing was added.
  absl::StatusOr<uint64_t> Append(uint64_t term, const stored::LogEntry& entry,
                                  std::span<const BufferRef> chunks);

  // Makes the frames up to `position` durable. All that are queued share one sync. A file system
  // that cannot reserve room may yet say ResourceExhausted, and then they stay queued for the next
  // call. After any other failure they are in doubt, and the log takes no more until it is opened
  // again.
  absl::Status Sync(uint64_t position);

  // Starts to write the first `chunks` of the frame that is expected at `position`, with about
  // `expected_bytes` in all. The work is wasted, harmlessly, unless the next frame begins with
  // these very buffers. They must not change meanwhile. Each call passes all the chunks so far.
  void WriteAhead(uint64_t position, std::span<const BufferRef> chunks, uint64_t expected_bytes);

  // Waits for any write, and never makes another, so that the log may be opened anew. Frames that
  // are queued are dropped as in a crash, and a Sync of one is Cancelled.
  void Close();

  // Visits the durable frames past position `after` in order, and stops at the first error. It may
  // run beside appends. DataLoss if the first of them has been let go.
  absl::Status Read(uint64_t after, Visitor visit);
  // A tail that starts past position `after`. DataLoss as for Read. Does not block.
  absl::StatusOr<std::unique_ptr<Tail>> Follow(uint64_t after);

  // Announces a Truncate through the last frame. Later frames then go to another file, if the
  // current one holds enough to be worth freeing. Does not block.
  void Cut();
  // Discards the frames up to and including position `through`, and keeps some of their files for
  // reuse. It does not hold up an append.
  absl::Status Truncate(uint64_t through);
  // Gives the files that are kept for reuse back to the disk, and returns how many bytes that was.
  // The unused part of the file in use goes too, so this waits for an append that is under way.
  uint64_t DropSpareFiles();
  // As DropSpareFiles, and also overwrites what is left of the truncated frames. Unavailable if the
  // log has frames that are still needed.
  absl::Status Purge();

 private:
  struct Queued {
    uint64_t term;
    std::string entry;
    std::vector<BufferRef> chunks;
    uint64_t bytes;
  };

  Log(FileSystem& files, FileSystem::Path directory, uint64_t after);

  using Segments = std::deque<std::unique_ptr<Segment>>;

  // Returns the log's files, in the order of their frames.
  absl::StatusOr<Segments> LoadSegments();
  absl::Status FindFrames(Segments& segments) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status Resume(Segments segments) ABSL_LOCKS_EXCLUDED(mu_);
  // The last position that neither the owner nor a tail needs.
  uint64_t Unneeded() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  uint64_t RemoveSpares(size_t keep) ABSL_LOCKS_EXCLUDED(mu_);

  // Waits for `writing_` to be clear.
  void AwaitIdle() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Sets `writing_` and unlocks `mu_` while `work` runs. A failure other than ResourceExhausted is
  // kept in `health_`, and the log then refuses all writes.
  absl::Status AsWriter(absl::FunctionRef<absl::Status()> work) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status SyncLocked(uint64_t position) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool HasRoom(uint64_t bytes) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Reserves room for a frame, in another file if one is due. Requires that `writing_` is clear and
  // nothing is queued.
  absl::Status MakeRoom(uint64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // These are for the thread that has set `writing_`.
  absl::Status WriteBatch(std::span<const Queued* const> batch, std::vector<FramePlace>& places);
  absl::StatusOr<bool> RewindIfUnneeded() ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status ChangeFileIfDue() ABSL_LOCKS_EXCLUDED(mu_);

  FileSystem& files_;
  const FileSystem::Path directory_;
  std::atomic<uint64_t> last_;  // Changes only under `mu_`.
  std::atomic<bool> cut_ = false;

  // These two belong to the thread that has set `writing_`.
  std::unique_ptr<Segment> current_;
  uint64_t last_number_ = 0;

  mutable absl::Mutex mu_;  // Never held across I/O.
  bool writing_ ABSL_GUARDED_BY(mu_) = false;
  std::deque<Queued> queue_ ABSL_GUARDED_BY(mu_);  // The frames after `last_`.
  // The bytes that `current_` is known to have free after the queued frames. 0 makes the next Add
  // check whether it is time to change files.
  uint64_t room_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Status health_ ABSL_GUARDED_BY(mu_);
  std::deque<FramePlace> places_ ABSL_GUARDED_BY(mu_);  // Of the frames that end with `last_`.
  std::deque<std::unique_ptr<Segment>> sealed_ ABSL_GUARDED_BY(mu_);
  std::deque<std::unique_ptr<Segment>> spares_ ABSL_GUARDED_BY(mu_);
  uint64_t truncated_ ABSL_GUARDED_BY(mu_);
  std::multiset<uint64_t> holds_ ABSL_GUARDED_BY(mu_);  // The last position that each tail visited.
};

}  // namespace stepwell::storage
