// The log's reader. Pieces append frames, and then damage the file or forge parts of it.

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstring>

#include "base/check.h"
#include "base/status_macros.h"
#include "storage/log/log.h"
#include "tensor/cpu_device.h"
#include "tests/fakes/faulty_file_system.h"
#include "tests/fuzz/targets/target.h"

namespace stepwell::fuzz {
namespace {

constexpr const char* kLogFile = "/log/1";
constexpr size_t kMarkBytes = 64;  // Without its checksum. The salt is its second word.

// The first two bytes of a piece of harm say where it goes, and the rest are what goes there.
void Harm(const Piece& piece, std::string& file) {
  uint16_t at = 0;
  uint64_t salt = 0;
  if (piece.bytes.size() < sizeof(at) || file.size() < 2 * storage::kBlockBytes) return;
  std::memcpy(&at, piece.bytes.data(), sizeof(at));
  std::memcpy(&salt, &file[storage::kBlockBytes + sizeof(salt)], sizeof(salt));
  const std::string bytes = piece.bytes.substr(sizeof(at));
  const auto put = [&](size_t offset, std::string_view text) {
    file.resize(std::max(file.size(), offset + text.size()));
    file.replace(offset, text.size(), text);
  };
  if (piece.kind == 1) return put(at, bytes);
  if (piece.kind == 2) return file.resize(at);

  // A mark or a frame's header gets its checksum, which mutation would never get right.
  const size_t start = piece.flags * storage::kBlockBytes;
  const bool is_mark = piece.flags < 2;
  const size_t size = is_mark ? kMarkBytes : sizeof(storage::FrameHeader);
  file.resize(std::max(file.size(), start + size));
  put(start + at % size, bytes);
  const uint64_t sum = XXH3_64bits_withSeed(&file[start], size, is_mark ? 0 : salt);
  put(start + size, {reinterpret_cast<const char*>(&sum), sizeof(sum)});
}

bool RunLog(const Input& input) {
  CpuDevice device;
  storage::FaultyFileSystem disk;
  std::vector<std::string> written;
  auto log = storage::Log::Create(disk, "/log");
  for (const Piece& piece : input) {
    if (piece.kind != 0) continue;
    const BufferRef chunk = device.Allocate(written.emplace_back(piece.bytes).size());
    piece.bytes.copy(chunk->as<char>().data(), chunk->size());
    STEPWELL_CHECK((*log)->Append(piece.flags, {}, std::span(&chunk, 1)).ok());
  }
  std::string file = disk.Contents(kLogFile);
  bool forged = false;
  for (const Piece& piece : input) {
    if (piece.kind != 0) Harm(piece, file);
    forged |= piece.kind > 2;
  }
  disk.SetContents(kLogFile, file);

  uint64_t position = input.empty() ? 0 : input[0].flags / 4;
  log = storage::Log::Open(disk, "/log", position);
  return Accepted(log.status()) &&
         Accepted((*log)->Read(
             position, [&](const storage::Log::Frame& frame, storage::Log::LoadChunks load) {
               STEPWELL_CHECK(frame.position == ++position);
               ASSIGN_OR_RETURN(const std::vector<BufferRef> chunks, load(device));
               STEPWELL_CHECK(forged || std::ranges::equal(chunks.at(0)->as<char>(),
                                                           written.at(position - 1)));
               return absl::OkStatus();
             }));
}

std::vector<Input> LogSeeds() {
  const Piece small = {.bytes = "chunk"};
  const Piece large = {.flags = 4, .bytes = std::string(5000, 'x')};
  const std::string nothing = {'\xff', '\x7f'};
  return {{small, large, {.kind = 1, .bytes = nothing + "tail"}, {.kind = 2, .bytes = nothing}},
          {large, small, {.kind = 3, .bytes = nothing}, {.kind = 3, .flags = 2, .bytes = nothing}}};
}

}  // namespace

Target LogTarget() { return {"log", RunLog, LogSeeds}; }

}  // namespace stepwell::fuzz
