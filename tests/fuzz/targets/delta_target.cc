// The decoder of deltas and of lists of changes. Each piece is one delta, and its flags choose the
// width of the elements and how many there are.

#include <zstd.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "base/check.h"
#include "proto/delta.h"
#include "tests/fuzz/targets/target.h"

namespace stepwell::fuzz {
namespace {

// A piece of this kind is a delta as it travels. Any other has the contents of the zstd frame in
// place of the frame, since a mutation of compressed bytes seldom gets past zstd.
constexpr uint8_t kAsSent = 0;
constexpr uint8_t kUncompressed = 1;

constexpr size_t kChecksumBytes = 8;
constexpr size_t kBytesBeforeFrame = kChecksumBytes + sizeof(uint32_t);

size_t ElementWidth(uint8_t flags) { return size_t{1} << (flags % 4); }

std::vector<std::byte> BaseOf(uint8_t flags) {
  return std::vector((flags < 4 ? 300 : 9001) * ElementWidth(flags), std::byte{0x7f});
}

std::string DeltaOf(const Piece& piece) {
  if (piece.kind == kAsSent || piece.bytes.size() <= kBytesBeforeFrame) return piece.bytes;
  const std::string runs = piece.bytes.substr(kBytesBeforeFrame);
  std::string frame(ZSTD_compressBound(runs.size()), '\0');
  frame.resize(ZSTD_compress(frame.data(), frame.size(), runs.data(), runs.size(), 1));
  return piece.bytes.substr(0, kBytesBeforeFrame) + frame;
}

// A list that is accepted is in order and in range, and means the same when it is written again.
void CheckChanges(std::span<const std::byte> list, size_t width, size_t count) {
  const absl::StatusOr<Changes> changes = Changes::Parse(list, width, count);
  if (!Accepted(changes.status())) return;
  const std::vector<uint32_t>& positions = changes->positions;
  STEPWELL_CHECK(std::ranges::adjacent_find(positions, std::greater_equal()) == positions.end());
  STEPWELL_CHECK(positions.empty() || positions.back() < count);
  std::string written;
  changes->AppendTo(written, width);
  const Changes again = Changes::Parse(std::as_bytes(std::span(written)), width, count).value();
  STEPWELL_CHECK(again.positions == positions && again.steps == changes->steps);
}

bool RunDelta(const Piece& piece) {
  const size_t width = ElementWidth(piece.flags);
  const std::vector<std::byte> base = BaseOf(piece.flags);
  const std::string text = DeltaOf(piece);
  const auto sent = std::as_bytes(std::span(text));
  const std::vector bytes(sent.begin(), sent.end());  // With no room after it, for ASan.
  const size_t count = base.size() / width;
  CheckChanges(std::span(bytes).subspan(std::min(kChecksumBytes, bytes.size())), width, count);

  const absl::StatusOr<Delta> delta = Delta::Parse(bytes, width, count);
  if (!Accepted(delta.status())) return false;
  std::vector<std::byte> values = base;
  const std::vector pieces = {std::span(values).first(100 * width),
                              std::span(values).subspan(100 * width)};
  if (delta->ApplyTo(pieces)) return true;
  STEPWELL_CHECK(std::memcmp(values.data(), base.data(), base.size()) == 0);
  return false;
}

bool RunDeltas(const Input& input) {
  return std::ranges::count_if(input, RunDelta) == std::ssize(input);
}

// With short and long steps, and with many elements a long gap.
std::vector<Input> DeltaSeeds() {
  std::vector<Input> seeds;
  for (uint8_t flags = 0; flags < Piece::kFlags; ++flags) {
    const std::vector<std::byte> base = BaseOf(flags);
    std::vector<std::byte> changed = base;
    changed[0] = std::byte{0x80};
    changed[280 * ElementWidth(flags)] = std::byte{0x7e};
    changed.back() = std::byte{0};
    DeltaEncoder encoder(ElementWidth(flags));
    encoder.Add(base, changed);
    const std::string delta = encoder.Finish().value();
    const std::string frame = delta.substr(kBytesBeforeFrame);
    std::string runs(ZSTD_getFrameContentSize(frame.data(), frame.size()), '\0');
    ZSTD_decompress(runs.data(), runs.size(), frame.data(), frame.size());
    seeds.push_back({{kAsSent, flags, delta}});
    seeds.push_back({{kUncompressed, flags, delta.substr(0, kBytesBeforeFrame) + runs}});
  }
  return seeds;
}

}  // namespace

Target DeltaTarget() { return {"delta", RunDeltas, DeltaSeeds}; }

}  // namespace stepwell::fuzz
