#include "storage/log/frame.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>

#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::storage {
namespace {

static_assert(std::endian::native == std::endian::little);

uint64_t EntryOffset(const FrameHeader& header) {
  return header.index_offset + header.chunks * sizeof(ChunkNote) + kChecksumBytes;
}

uint64_t PaddingOffset(const FrameHeader& header) {
  return EntryOffset(header) + header.entry_bytes + kChecksumBytes;
}

absl::Status IgnoreChunk(std::span<const std::byte> /*chunk*/) { return absl::OkStatus(); }

}  // namespace

uint64_t FrameHeader::bytes() const { return RoundUpToBlocks(PaddingOffset(*this)); }

uint64_t Checksum(std::span<const std::byte> bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

FrameHeader MeasureFrame(const std::string& entry, std::span<const BufferRef> chunks) {
  uint64_t end = kHeaderBytes;
  for (const BufferRef& chunk : chunks) end = ChunkOffset(end, chunk->size()) + chunk->size();
  return {.chunks = chunks.size(), .index_offset = end, .entry_bytes = entry.size()};
}

absl::StatusOr<FrameReader> FrameReader::Open(File& file, const FramePlace& place) {
  FrameReader reader(file, place.offset);
  FrameHeader& header = reader.header_;
  ASSIGN_OR_RETURN(const uint64_t seed,
                   reader.ReadPiece(0, std::as_writable_bytes(std::span(&header, 1)), place.salt));

  // Nothing is allocated for a size that the file cannot hold.
  ASSIGN_OR_RETURN(const uint64_t size, file.Size());
  const uint64_t room = size - place.offset;
  if (std::max({header.index_offset, header.entry_bytes, header.chunks}) > room ||
      header.bytes() > room) {
    return StateLost("the file ends early");
  }
  reader.index_.resize(header.chunks);
  reader.entry_.resize(header.entry_bytes);
  const std::span index = std::as_writable_bytes(std::span(reader.index_));
  RETURN_IF_ERROR(reader.ReadPiece(header.index_offset, index, seed).status());
  const std::span entry = std::as_writable_bytes(std::span(reader.entry_));
  RETURN_IF_ERROR(reader.ReadPiece(EntryOffset(header), entry, seed + 1).status());

  uint64_t end = kHeaderBytes;
  for (const ChunkNote& chunk : reader.index_) {
    end = std::min(ChunkOffset(end, chunk.bytes) + std::min(chunk.bytes, room), room);
  }
  if (end != header.index_offset) return StateLost("its sizes do not add up");
  return reader;
}

absl::StatusOr<uint64_t> FrameReader::ReadPiece(uint64_t at, std::span<std::byte> out,
                                                uint64_t seed) const {
  at += offset_;
  uint64_t sum = 0;
  RETURN_IF_ERROR(file_->Read(at, out));
  RETURN_IF_ERROR(file_->Read(at + out.size(), std::as_writable_bytes(std::span(&sum, 1))));
  if (sum != Checksum(out, seed)) return StateLost("wrong checksum at byte ", at);
  return sum;
}

absl::Status FrameReader::CheckZeros(uint64_t from, uint64_t to) const {
  if (from == to) return absl::OkStatus();
  std::array<std::byte, kBlockBytes> block;
  const std::span gap = std::span(block).first(to - from);
  RETURN_IF_ERROR(file_->Read(offset_ + from, gap));
  if (std::ranges::all_of(gap, [](std::byte each) { return each == std::byte{0}; })) {
    return absl::OkStatus();
  }
  return StateLost("wrong padding at byte ", offset_ + from);
}

absl::Status FrameReader::ReadChunks(const auto& allocate, ChunkVisitor visit) const {
  uint64_t end = kHeaderBytes;
  for (const ChunkNote& chunk : index_) {
    const uint64_t at = ChunkOffset(end, chunk.bytes);
    RETURN_IF_ERROR(CheckZeros(end, at));
    const std::span<std::byte> out = allocate(chunk.bytes);
    RETURN_IF_ERROR(file_->Read(offset_ + at, out));
    if (chunk.checksum != Checksum(out)) return StateLost("wrong checksum at byte ", offset_ + at);
    RETURN_IF_ERROR(visit(out));
    end = at + chunk.bytes;
  }
  return CheckZeros(PaddingOffset(header_), header_.bytes());
}

absl::StatusOr<std::vector<BufferRef>> FrameReader::LoadChunks(Device& device) const {
  std::vector<BufferRef> chunks;
  const auto allocate = [&](size_t size) {
    return chunks.emplace_back(device.Allocate(size))->bytes();
  };
  RETURN_IF_ERROR(ReadChunks(allocate, IgnoreChunk));
  return chunks;
}

absl::Status FrameReader::VisitChunks(ChunkVisitor visit) const {
  std::vector<std::byte> chunk;
  const auto allocate = [&](size_t size) {
    chunk.resize(size);
    return std::span(chunk);
  };
  return ReadChunks(allocate, visit);
}

absl::Status FrameReader::Verify() const { return VisitChunks(IgnoreChunk); }

}  // namespace stepwell::storage
