#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "stepwell/stored/records.pb.h"
#include "storage/file_system.h"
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
    uint64_t epoch = 0;
    stored::LogEntry entry;
  };
  // Reads and checks a frame's chunks. A visitor calls it once it has freed those of earlier
  // frames, or not at all.
  using LoadChunks = absl::FunctionRef<absl::StatusOr<std::vector<BufferRef>>(Device& device)>;
  using Visitor = absl::FunctionRef<absl::Status(Frame frame, LoadChunks load)>;

  // Durably makes an empty log in `directory`, whose first frame will be at `after` + 1. It
  // replaces any that is there. `files` must outlive the log.
  static absl::StatusOr<std::unique_ptr<Log>> Create(FileSystem& files,
                                                     const FileSystem::Path& directory,
                                                     uint64_t after = 0);
  // Opens a log that a snapshot includes up to position `after`, so that damage before there does
  // not matter. It drops a last frame that a crash tore, and makes the rest durable. NotFound if
  // there is none. A log that is refused is left as it was.
  static absl::StatusOr<std::unique_ptr<Log>> Open(FileSystem& files,
                                                   const FileSystem::Path& directory,
                                                   uint64_t after);

  ~Log();

  // That of the last durable frame. Does not block.
  uint64_t last_position() const;

  // Adds a frame with one sync, which appends on other threads may share, and returns its position.
  // After ResourceExhausted nothing was added. After any other failure the frame is in doubt, and
  // the log takes no more until it is opened again. An epoch lower than an earlier one is stored as
  // that one.
  absl::StatusOr<uint64_t> Append(uint64_t epoch, const stored::LogEntry& entry,
                                  std::span<const BufferRef> chunks);

  // Visits the durable frames past position `after` in order, and stops at the first error. It may
  // run beside appends.
  absl::Status Read(uint64_t after, Visitor visit);

  // Says that a Truncate through the last frame is to come, so that later frames go to another file
  // if that frees enough. Does not block.
  void Cut();
  // Lets the frames up to and including position `through` go. Some of their files are kept for
  // reuse. It does not hold up an append.
  absl::Status Truncate(uint64_t through);
  // Gives the files that are kept for reuse back to the disk, and returns how many bytes that was.
  uint64_t DropSpareFiles();
};

}  // namespace stepwell::storage
