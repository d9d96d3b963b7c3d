#include "storage/log/frame.h"

#include <sys/mman.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <future>

#include "base/check.h"
#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::storage {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kSumBytes = sizeof(uint64_t);
constexpr uint64_t kHugePageBytes = uint64_t{2} << 20;
constexpr uint64_t kStripeBytes = uint64_t{4} << 20;

// The size of a frame without its padding.
uint64_t UnpaddedBytes(uint64_t entry_bytes, uint64_t chunks, uint64_t chunk_bytes) {
  return sizeof(FrameHeader) + entry_bytes + chunk_bytes + chunks * sizeof(uint64_t) +
         (chunks + 4) * kSumBytes;
}

using AlignedMemory = std::unique_ptr<std::byte, void (*)(void*)>;

// Huge pages are contiguous, so the disk takes a stripe of them in far fewer requests.
AlignedMemory AllocateAligned(uint64_t bytes) {
  const bool huge = bytes >= kHugePageBytes;
  void* memory = nullptr;
  STEPWELL_CHECK(posix_memalign(&memory, huge ? kHugePageBytes : kBlockBytes, bytes) == 0);
  if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), &std::free};
}

// Gathers a frame's pieces into aligned stripes. One is written while the next is filled.
class StripeWriter {
 public:
  StripeWriter(File& file, uint64_t offset, uint64_t bytes)
      : file_(file),
        offset_(offset),
        left_(bytes),
        memory_(AllocateAligned(std::min(bytes, 2 * kStripeBytes))) {}

  // Adds a piece and its checksum, and returns that.
  uint64_t AddPiece(std::span<const std::byte> piece, uint64_t seed) {
    const uint64_t sum = XXH3_64bits_withSeed(piece.data(), piece.size(), seed);
    Add(piece);
    Add(std::as_bytes(std::span(&sum, 1)));
    return sum;
  }

  // Those that are still to be added.
  uint64_t left() const { return left_; }
  const absl::Status& status() const { return status_; }

 private:
  void Add(std::span<const std::byte> bytes) {
    while (!bytes.empty() && status_.ok()) {
      std::byte* const stripe = memory_.get() + half_ * kStripeBytes;
      const size_t taken = std::min(bytes.size(), kStripeBytes - filled_);
      std::memcpy(stripe + filled_, bytes.data(), taken);
      bytes = bytes.subspan(taken);
      filled_ += taken;
      left_ -= taken;
      if (filled_ == kStripeBytes || left_ == 0) Flush({stripe, filled_});
    }
  }

  void Flush(std::span<const std::byte> stripe) {
    if (under_way_.valid()) status_ = under_way_.get();
    if (!status_.ok()) return;
    const auto write = [this, stripe, offset = offset_] { return file_.Write(offset, stripe); };
    if (left_ == 0) {
      status_ = write();
    } else {
      under_way_ = std::async(write);
    }
    offset_ += std::exchange(filled_, 0);
    half_ ^= 1;
  }

  File& file_;
  uint64_t offset_;
  uint64_t left_;
  const AlignedMemory memory_;
  size_t half_ = 0;
  size_t filled_ = 0;
  absl::Status status_;
  std::future<absl::Status> under_way_;
};

}  // namespace

FrameHeader MeasureFrame(const std::string& entry, std::span<const BufferRef> chunks) {
  uint64_t chunk_bytes = 0;
  for (const BufferRef& chunk : chunks) chunk_bytes += chunk->size();
  return {.bytes = RoundUpToBlocks(UnpaddedBytes(entry.size(), chunks.size(), chunk_bytes)),
          .entry_bytes = entry.size(),
          .chunks = chunks.size()};
}

absl::Status WriteFrame(File& file, const FramePlace& place, const FrameHeader& header,
                        const std::string& entry, std::span<const BufferRef> chunks) {
  static constexpr std::array<std::byte, kBlockBytes> kPadding{};
  std::vector<uint64_t> sizes;
  for (const BufferRef& chunk : chunks) sizes.push_back(chunk->size());

  StripeWriter out(file, place.offset, header.bytes);
  uint64_t seed = out.AddPiece(std::as_bytes(std::span(&header, 1)), place.salt);
  out.AddPiece(std::as_bytes(std::span(sizes)), seed++);
  out.AddPiece(std::as_bytes(std::span(entry)), seed++);
  for (const BufferRef& chunk : chunks) {
    out.AddPiece(chunk->bytes(), seed++);
    RETURN_IF_ERROR(out.status());
  }
  if (out.status().ok()) out.AddPiece(std::span(kPadding).first(out.left() - kSumBytes), seed);
  return out.status();
}

absl::StatusOr<FrameReader> FrameReader::Open(File& file, const FramePlace& place) {
  FrameReader reader(file);
  FrameHeader& header = reader.header_;
  Cursor& at = reader.rest_ = {place.offset, place.salt};
  ASSIGN_OR_RETURN(at.seed, reader.ReadPiece(at, std::as_writable_bytes(std::span(&header, 1))));

  // Nothing is allocated for a size that the file cannot hold.
  ASSIGN_OR_RETURN(const uint64_t size, file.Size());
  if (header.bytes > size - place.offset) return StateLost("the file ends early");
  const auto wrong_sizes = [] { return StateLost("its sizes do not add up"); };
  if (header.entry_bytes > header.bytes || header.chunks > header.bytes / (2 * kSumBytes)) {
    return wrong_sizes();
  }
  reader.sizes_.resize(header.chunks);
  reader.entry_.resize(header.entry_bytes);
  RETURN_IF_ERROR(reader.ReadPiece(at, std::as_writable_bytes(std::span(reader.sizes_))).status());
  RETURN_IF_ERROR(reader.ReadPiece(at, std::as_writable_bytes(std::span(reader.entry_))).status());
  uint64_t chunk_bytes = 0;
  for (const uint64_t each : reader.sizes_) {
    if (each > header.bytes - chunk_bytes) return wrong_sizes();
    chunk_bytes += each;
  }
  const uint64_t unpadded = UnpaddedBytes(header.entry_bytes, header.chunks, chunk_bytes);
  if (RoundUpToBlocks(unpadded) != header.bytes) return wrong_sizes();
  reader.padding_ = header.bytes - unpadded;
  return reader;
}

absl::StatusOr<uint64_t> FrameReader::ReadPiece(Cursor& at, std::span<std::byte> out) const {
  uint64_t sum = 0;
  RETURN_IF_ERROR(file_->Read(at.offset, out));
  RETURN_IF_ERROR(file_->Read(at.offset + out.size(), std::as_writable_bytes(std::span(&sum, 1))));
  if (sum != XXH3_64bits_withSeed(out.data(), out.size(), at.seed++)) {
    return StateLost("wrong checksum at byte ", at.offset);
  }
  at.offset += out.size() + kSumBytes;
  return sum;
}

absl::Status FrameReader::ReadRest(const auto& allocate) const {
  Cursor at = rest_;
  for (const uint64_t size : sizes_) RETURN_IF_ERROR(ReadPiece(at, allocate(size)).status());
  std::array<std::byte, kBlockBytes> padding;
  return ReadPiece(at, std::span(padding).first(padding_)).status();
}

absl::StatusOr<std::vector<BufferRef>> FrameReader::LoadChunks(Device& device) const {
  std::vector<BufferRef> chunks;
  RETURN_IF_ERROR(
      ReadRest([&](size_t size) { return chunks.emplace_back(device.Allocate(size))->bytes(); }));
  return chunks;
}

absl::Status FrameReader::Verify() const {
  std::vector<std::byte> chunk;
  return ReadRest([&](size_t size) {
    chunk.resize(size);
    return std::span(chunk);
  });
}

}  // namespace stepwell::storage
