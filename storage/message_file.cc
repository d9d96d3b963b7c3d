// A message file is two copies, each in blocks of its own: a checksum of the rest, the message's
// size, and the message.

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstring>

#include "base/errors.h"
#include "base/status_macros.h"
#include "storage/file_system.h"

namespace stepwell::storage {
namespace {

constexpr size_t kWord = sizeof(uint64_t);

bool ParseCopy(std::string_view copy, google::protobuf::MessageLite& message) {
  if (copy.size() < 2 * kWord) return false;
  uint64_t checksum = 0;
  uint64_t size = 0;
  std::memcpy(&checksum, &copy[0], kWord);
  std::memcpy(&size, &copy[kWord], kWord);
  return size <= copy.size() - 2 * kWord && checksum == XXH3_64bits(&copy[kWord], kWord + size) &&
         message.ParseFromArray(copy.data() + 2 * kWord, static_cast<int>(size));
}

}  // namespace

absl::Status WriteMessageFile(FileSystem& files, const FileSystem::Path& path,
                              const google::protobuf::MessageLite& message) {
  std::string copy = std::string(2 * kWord, '\0') + message.SerializeAsString();
  const uint64_t size = copy.size() - 2 * kWord;
  std::memcpy(&copy[kWord], &size, kWord);
  const uint64_t checksum = XXH3_64bits(&copy[kWord], kWord + size);
  std::memcpy(&copy[0], &checksum, kWord);
  copy.resize(RoundUpToBlocks(copy.size()));
  const std::string both = copy + copy;

  const FileSystem::Path draft = path.string() + ".new";
  absl::Status status = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto file, files.Open(draft, FileSystem::Mode::kCreate));
    RETURN_IF_ERROR(file->Write(0, std::as_bytes(std::span(both))));
    RETURN_IF_ERROR(file->Sync());
    return files.Rename(draft, path);
  }();
  if (status.ok()) return files.SyncDirectory(path.parent_path());
  files.Remove(draft).IgnoreError();  // The next write replaces it.
  return status;
}

absl::Status ReadMessageFile(FileSystem& files, const FileSystem::Path& path,
                             google::protobuf::MessageLite& message) {
  ASSIGN_OR_RETURN(const auto file, files.Open(path, FileSystem::Mode::kRead));
  ASSIGN_OR_RETURN(const uint64_t size, file->Size());
  if (size > INT32_MAX) return StateLost(path.string(), " is too long");
  std::string both(size, '\0');
  RETURN_IF_ERROR(file->Read(0, std::as_writable_bytes(std::span(both))));
  if (ParseCopy(both, message) || ParseCopy(std::string_view(both).substr(size / 2), message)) {
    return absl::OkStatus();
  }
  return StateLost(path.string(), " is damaged");
}

}  // namespace stepwell::storage
