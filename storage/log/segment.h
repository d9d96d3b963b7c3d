#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "storage/file_system.h"
#include "storage/log/frame.h"
#include "storage/log/frame_writer.h"

namespace stepwell::storage {

// One file of a log: two blocks for marks, and then frames. A mark says which frames the file has,
// and how far they are known to be synced. A bad frame up to there is damage, and one past there
// was torn by a crash. The blocks take turns, so that one always holds a mark that is durable.
//
// For one thread at a time. After ResourceExhausted nothing has changed.
class Segment {
 public:
  // Does no I/O. The file is named `number`.
  Segment(FileSystem& files, const FileSystem::Path& directory, uint64_t number)
      : files_(files), path_(directory / std::to_string(number)), number_(number) {}

  // The positions of its first and last frames. first() is 0 if the file has no mark.
  uint64_t first() const { return mark_.first; }
  uint64_t last() const { return mark_.last; }
  uint64_t term() const { return mark_.term; }
  // Whether the log goes on in another file.
  bool sealed() const { return mark_.sealed != 0; }
  uint64_t used_bytes() const { return mark_.end; }
  uint64_t file_bytes() const { return size_; }

  // Durably makes the file, which has no mark yet.
  absl::Status Create();
  // Reads the marks of a file that exists, and keeps no descriptor.
  absl::Status Load();
  // After Load: finds the frames past position `after`, and adds their places. It changes nothing,
  // and reads the chunks only of frames that no mark vouches for.
  absl::Status Scan(uint64_t after, std::deque<FramePlace>& places);
  // After Scan: makes the frames that it found durable, and draws a new writer, so that no bytes
  // past them can count as a frame.
  absl::Status Resume();

  // Durably empties the file, for frames past position `after`. It keeps its blocks.
  absl::Status Begin(uint64_t after, uint64_t term);
  // Grows the file, if it must, so that frames of that size fit after its last.
  absl::Status Reserve(uint64_t frame_bytes);
  // Writes chunks that may begin the next frame, for which `expected_bytes` have been reserved.
  void WriteAhead(std::span<const BufferRef> chunks, uint64_t expected_bytes);
  // Writes the next frame, and grows the file if it must.
  absl::StatusOr<FramePlace> Add(uint64_t term, const std::string& entry,
                                 std::span<const BufferRef> chunks);
  // Makes the frames durable, with one sync.
  absl::Status Commit();
  // Durably notes that the log goes on in another file, and gives up the descriptor.
  absl::Status Seal();

  // Gives back the blocks past `bytes` that hold no frames, and returns how many bytes that was.
  uint64_t Shrink(uint64_t bytes);
  // Durably zeroes the blocks past the last frame, which may hold frames from before the last
  // Begin.
  absl::Status Wipe();
  absl::Status Remove() { return files_.Remove(path_); }

 private:
  struct Mark {
    uint64_t sequence = 0;  // The mark with the higher one counts. Its parity is its block.
    uint64_t salt = 0;
    uint64_t writer = 0;  // Frames past `last` count only if they have this writer.
    uint64_t first = 0;
    uint64_t last = 0;
    uint64_t term = 0;  // The term of frame `last`.
    uint64_t end = 0;   // The offset past it.
    uint64_t sealed = 0;
    uint64_t checksum = 0;

    uint64_t Sum() const;
  };

  absl::Status Attach();
  absl::Status WriteMark(Mark mark);
  absl::Status Sync();
  // Returns `frame_` if what it has written ahead is the start of `chunks`, and otherwise starts it
  // afresh.
  FrameWriter& WriterFor(std::span<const BufferRef> chunks, uint64_t expected_bytes);

  FileSystem& files_;
  const FileSystem::Path path_;
  const uint64_t number_;
  std::unique_ptr<File> file_;
  std::optional<FrameWriter> frame_;  // The next one, if it has been begun.
  uint64_t size_ = 0;
  Mark mark_;  // Ahead of the file's between Add and Commit.
  bool mark_unsynced_ = false;
  uint64_t attempts_ = 0;
};

}  // namespace stepwell::storage
