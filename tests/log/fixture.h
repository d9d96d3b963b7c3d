#pragma once

#include <algorithm>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "storage/log/log.h"
#include "tensor/cpu_device.h"
#include "tests/fakes/faulty_file_system.h"
#include "tests/support/status_matchers.h"

namespace stepwell::storage {

using Code = absl::StatusCode;
using Operation = FaultyFileSystem::Operation;
using ::stepwell::testing::FailsWith;

// A frame's entry, as a worker's name, and then its chunks.
using Contents = std::vector<std::string>;

// Contents that differ for each `tag`, with chunks of these sizes.
inline Contents Sample(uint64_t tag, const std::vector<size_t>& sizes = {100}) {
  Contents contents = {std::to_string(tag)};
  for (const size_t size : sizes) {
    std::string& chunk = contents.emplace_back(size, static_cast<char>(tag));
    for (size_t at = 0; at < size; at += 509) chunk[at] = static_cast<char>(at + tag);
  }
  return contents;
}

// Contents as a log takes them. `device` must outlive the log.
struct Parts {
  Parts(const Contents& contents, Device& device) {
    entry.mutable_finished()->set_worker(contents[0]);
    for (size_t i = 1; i < contents.size(); ++i) {
      chunks.push_back(device.Allocate(contents[i].size()));
      contents[i].copy(chunks.back()->as<char>().data(), contents[i].size());
    }
  }

  stored::LogEntry entry;
  std::vector<BufferRef> chunks;
};

inline absl::StatusOr<uint64_t> Append(Log& log, const Contents& contents, uint64_t term = 0) {
  CpuDevice device;
  const Parts parts(contents, device);
  return log.Append(term, parts.entry, parts.chunks);
}

// The size of a full chunk, which is written from where it is.
inline constexpr size_t kFullChunk = 256 << 10;

// A visitor that adds each frame to `frames`.
inline auto CollectInto(std::vector<Contents>& frames) {
  return [&frames](const Log::Frame& frame, Log::LoadChunks load) -> absl::Status {
    CpuDevice device;
    ASSIGN_OR_RETURN(const std::vector<BufferRef> chunks, load(device));
    Contents& contents = frames.emplace_back(Contents{frame.entry.finished().worker()});
    for (const BufferRef& chunk : chunks) {
      contents.emplace_back(chunk->as<char>().data(), chunk->size());
    }
    return absl::OkStatus();
  };
}

inline absl::StatusOr<std::vector<Contents>> ReadAll(Log& log, uint64_t after) {
  std::vector<Contents> frames;
  RETURN_IF_ERROR(log.Read(after, CollectInto(frames)));
  return frames;
}

inline absl::StatusOr<std::vector<Contents>> Recover(FileSystem& files, uint64_t after = 0) {
  ASSIGN_OR_RETURN(const auto log, Log::Open(files, "/log", after));
  return ReadAll(*log, after);
}

// Fails the operation numbered `count` from now, and if `for_good` all later ones too.
inline void FailAt(FaultyFileSystem& disk, int count, const absl::Status& error, bool for_good) {
  disk.SetHook([=](Operation, const FileSystem::Path&) mutable {
    --count;
    return count == -1 || (count < 0 && for_good) ? error : absl::OkStatus();
  });
}

}  // namespace stepwell::storage
