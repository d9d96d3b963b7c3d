#include "proto/delta.h"

#include <xxhash.h>
#include <zstd.h>

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "base/check.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "tensor/differences.h"

namespace stepwell {
namespace {

// Four bits with this value say that the rest of a gap or a step comes later.
constexpr uint32_t kLong = 15;

absl::Status MalformedChanges(const char* why) {
  return InvalidArgument("a list of changes is malformed: ", why);
}

template <typename T>
T LoadUnaligned(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <typename T>
void AppendUnaligned(std::string& out, T value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof(T));
}

// Calls `use` with a zero of the unsigned type that has `width`.
template <typename Use>
void WithUnsigned(size_t width, Use use) {
  if (width == 1) use(uint8_t{});
  if (width == 2) use(uint16_t{});
  if (width == 4) use(uint32_t{});
  if (width == 8) use(uint64_t{});
}

template <typename T>
uint64_t StepBetween(T before, T after) {
  const auto difference = static_cast<std::make_signed_t<T>>(after - before);
  const auto doubled = static_cast<T>(static_cast<T>(difference) << 1);
  return static_cast<T>(difference < 0 ? ~doubled : doubled) - uint64_t{1};
}

// What a step adds to an element, with wrapping.
uint64_t AmountOf(uint64_t step) { return step % 2 == 1 ? step / 2 + 1 : ~(step / 2); }

// One frame, with a block for each run, so that each gets an entropy code of its own.
void Compress(std::span<const std::string> runs, std::string& out) {
  thread_local const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(),
                                                                                  ZSTD_freeCCtx);
  size_t size = 0;
  size_t bound = 0;
  for (const std::string& run : runs) {
    size += run.size();
    bound += ZSTD_compressBound(run.size());
  }
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel, 1);
  ZSTD_CCtx_setPledgedSrcSize(context.get(), size);
  const size_t start = out.size();
  out.resize(start + bound);
  ZSTD_outBuffer output{out.data(), out.size(), start};
  for (const std::string& run : runs) {
    ZSTD_inBuffer input{run.data(), run.size(), 0};
    const ZSTD_EndDirective end = &run == &runs.back() ? ZSTD_e_end : ZSTD_e_flush;
    STEPWELL_CHECK(ZSTD_compressStream2(context.get(), &output, &input, end) == 0);
  }
  out.resize(output.pos);
}

absl::StatusOr<std::vector<uint8_t>> Decompress(std::span<const std::byte> frame, size_t most) {
  // The values for an unknown size and for an error are larger than any limit.
  const uint64_t size = ZSTD_getFrameContentSize(frame.data(), frame.size());
  if (size > most || ZSTD_findFrameCompressedSize(frame.data(), frame.size()) != frame.size()) {
    return MalformedChanges("it is not one zstd frame that states a possible size");
  }
  std::vector<uint8_t> bytes(size);
  if (ZSTD_decompress(bytes.data(), bytes.size(), frame.data(), frame.size()) != size) {
    return MalformedChanges("its zstd frame is damaged");
  }
  return bytes;
}

}  // namespace

void Changes::AppendTo(std::string& out, size_t width) const {
  AppendUnaligned(out, static_cast<uint32_t>(positions.size()));
  if (positions.empty()) return;
  std::vector<std::string> runs(3 + width);
  std::string& low_bytes = runs[0];
  std::string& codes = runs[1];
  std::string& long_gaps = runs[2];
  const std::span<std::string> long_steps = std::span(runs).subspan(3);
  low_bytes.resize(positions.size());
  codes.resize(positions.size());
  uint32_t next = 0;
  for (size_t index = 0; index < positions.size(); next = positions[index++] + 1) {
    const uint32_t gap = positions[index] - next;
    const uint64_t step = steps[index];
    low_bytes[index] = static_cast<char>(gap);
    codes[index] =
        static_cast<char>(std::min(gap >> 8, kLong) << 4 | std::min<uint64_t>(step, kLong));
    if (gap >> 8 >= kLong) AppendUnaligned(long_gaps, static_cast<uint16_t>((gap >> 8) - kLong));
    for (size_t byte = 0; step >= kLong && byte < width; ++byte) {
      long_steps[byte].push_back(static_cast<char>((step - kLong) >> 8 * byte));
    }
  }
  Compress(runs, out);
}

absl::StatusOr<Changes> Changes::Parse(std::span<const std::byte> bytes, size_t width,
                                       size_t count) {
  if (bytes.size() < sizeof(uint32_t)) return MalformedChanges("it is cut short");
  const size_t size = LoadUnaligned<uint32_t>(bytes.data());
  bytes = bytes.subspan(sizeof(uint32_t));
  if (size > count) return MalformedChanges("it has more than there are elements");
  if (size == 0 && bytes.empty()) return Changes();
  ASSIGN_OR_RETURN(const std::vector<uint8_t> runs,
                   Decompress(bytes, size * (2 + sizeof(uint16_t) + width)));
  if (size == 0 || runs.size() < 2 * size) return MalformedChanges("it has the wrong size");

  const std::span<const uint8_t> codes = std::span(runs).subspan(size, size);
  const size_t long_gaps = std::ranges::count(codes, kLong, [](uint8_t code) { return code >> 4; });
  const size_t long_steps =
      std::ranges::count(codes, kLong, [](uint8_t code) { return code & 15; });
  size_t next_gap = 2 * size;
  size_t next_step = next_gap + long_gaps * sizeof(uint16_t);
  if (runs.size() != next_step + long_steps * width) {
    return MalformedChanges("it has the wrong size");
  }
  Changes changes{std::vector<uint32_t>(size), std::vector<uint64_t>(size)};
  size_t position = 0;
  for (size_t index = 0; index < size; ++index, ++position) {
    size_t high = codes[index] >> 4;
    if (high == kLong) {
      high += LoadUnaligned<uint16_t>(&runs[next_gap]);
      next_gap += sizeof(uint16_t);
    }
    position += high << 8 | runs[index];
    if (position >= count) return MalformedChanges("one is past the last element");
    changes.positions[index] = position;
    uint64_t& step = changes.steps[index] = codes[index] & 15;
    if (step != kLong) continue;
    for (size_t byte = 0; byte < width; ++byte) {
      step += uint64_t{runs[next_step + byte * long_steps]} << 8 * byte;
    }
    ++next_step;
  }
  return changes;
}

struct DeltaEncoder::Hash {
  XXH3_state_t state;
};

DeltaEncoder::DeltaEncoder(size_t width) : width_(width), hash_(std::make_unique<Hash>()) {
  XXH3_64bits_reset(&hash_->state);
}

DeltaEncoder::~DeltaEncoder() = default;

void DeltaEncoder::Add(std::span<const std::byte> before, std::span<const std::byte> after) {
  if (before.data() != after.data()) {
    FindDifferences(before, after, width_, count_, changes_.positions);
  }
  WithUnsigned(width_, [&]<typename T>(T /*zero*/) {
    for (const uint32_t position : std::span(changes_.positions).subspan(changes_.steps.size())) {
      const size_t at = (position - count_) * sizeof(T);
      changes_.steps.push_back(
          StepBetween(LoadUnaligned<T>(&before[at]), LoadUnaligned<T>(&after[at])));
    }
  });
  XXH3_64bits_update(&hash_->state, after.data(), after.size());
  count_ += after.size() / width_;
  STEPWELL_CHECK(count_ * width_ <= kSpanBytes);
}

std::optional<std::string> DeltaEncoder::Finish() const {
  std::string delta;
  AppendUnaligned(delta, XXH3_64bits_digest(&hash_->state));
  changes_.AppendTo(delta, width_);
  if (delta.size() >= count_ * width_) return std::nullopt;
  return delta;
}

absl::StatusOr<Delta> Delta::Parse(std::span<const std::byte> bytes, size_t width, uint64_t count) {
  if (count > kSpanBytes / width || bytes.size() >= count * width) {
    return InvalidArgument("a delta must cover at most 1 MiB, and be smaller than what it covers");
  }
  if (bytes.size() < sizeof(checksum_)) return InvalidArgument("a delta is cut short");
  Delta delta;
  delta.width_ = width;
  delta.checksum_ = LoadUnaligned<uint64_t>(bytes.data());
  ASSIGN_OR_RETURN(delta.changes_, Changes::Parse(bytes.subspan(sizeof(checksum_)), width, count));
  return delta;
}

bool Delta::Touches(size_t first, size_t count) const {
  const auto next = std::ranges::lower_bound(changes_.positions, first);
  return next != changes_.positions.end() && *next < first + count;
}

bool Delta::ApplyTo(std::span<const std::span<std::byte>> pieces) const {
  Step(pieces, /*forwards=*/true);
  XXH3_state_t hash{};
  XXH3_64bits_reset(&hash);
  for (const std::span<std::byte> piece : pieces) {
    XXH3_64bits_update(&hash, piece.data(), piece.size());
  }
  if (XXH3_64bits_digest(&hash) == checksum_) return true;
  Step(pieces, /*forwards=*/false);
  return false;
}

void Delta::Step(std::span<const std::span<std::byte>> pieces, bool forwards) const {
  WithUnsigned(width_, [&]<typename T>(T /*zero*/) {
    const std::vector<uint32_t>& positions = changes_.positions;
    size_t index = 0;
    size_t first = 0;
    for (const std::span<std::byte> piece : pieces) {
      const size_t end = first + piece.size() / sizeof(T);
      for (; index < positions.size() && positions[index] < end; ++index) {
        std::byte* const element = &piece[(positions[index] - first) * sizeof(T)];
        const uint64_t amount = AmountOf(changes_.steps[index]);
        const auto value =
            static_cast<T>(LoadUnaligned<T>(element) + (forwards ? amount : -amount));
        std::memcpy(element, &value, sizeof(T));
      }
      first = end;
    }
  });
}

}  // namespace stepwell
