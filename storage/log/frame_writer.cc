#include "storage/log/frame_writer.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/status_macros.h"
#include "tensor/chunks.h"

namespace stepwell::storage {
namespace {

// Buffers of this size are pooled in huge pages, which a disk takes in far fewer requests.
constexpr uint64_t kBufferBytes = kChunkElements * sizeof(float);
constexpr size_t kMostBuffersInAStripe = 4;
// On another thread, unless the system has none to give.
constexpr std::launch kMeanwhile = std::launch::async | std::launch::deferred;

}  // namespace

FrameWriter::FrameWriter(File& file, Device& buffers, uint64_t offset, uint64_t expected_bytes)
    : file_(file),
      buffers_(buffers),
      offset_(offset),
      first_(buffers.Allocate(std::min(RoundUpToBlocks(expected_bytes), kBufferBytes))),
      current_(first_) {
  PadTo(kHeaderBytes);
}

bool FrameWriter::IsContinuedBy(std::span<const BufferRef> chunks) const {
  return chunks.size() >= chunks_.size() &&
         std::ranges::equal(chunks_, chunks.first(chunks_.size()), {},
                            &std::weak_ptr<Buffer>::lock);
}

absl::Status FrameWriter::WriteAhead(std::span<const BufferRef> chunks) {
  chunks_.insert(chunks_.end(), chunks.begin() + std::ssize(chunks_), chunks.end());
  AddChunks(chunks);
  Flush(std::launch::deferred);
  return AwaitWrite();
}

absl::Status FrameWriter::Finish(const FrameHeader& header, uint64_t salt, const std::string& entry,
                                 std::span<const BufferRef> chunks) {
  const bool header_last = flushed_ > 0;
  const uint64_t seed = Checksum(std::as_bytes(std::span(&header, 1)), salt);
  std::memcpy(first_->bytes().data(), &header, sizeof(header));
  std::memcpy(first_->bytes().data() + sizeof(header), &seed, sizeof(seed));

  AddChunks(chunks);
  AddPiece(std::as_bytes(std::span(index_)), seed);
  AddPiece(std::as_bytes(std::span(entry)), seed + 1);
  PadTo(RoundUpToBlocks(end_));
  Flush(std::launch::deferred);
  RETURN_IF_ERROR(AwaitWrite());
  return header_last ? file_.Write(offset_, first_->bytes().first(kBlockBytes)) : absl::OkStatus();
}

void FrameWriter::AddChunks(std::span<const BufferRef> chunks) {
  std::vector<size_t> lent;
  while (index_.size() < chunks.size() && status_.ok()) {
    const Bytes bytes = chunks[index_.size()]->bytes();
    PadTo(ChunkOffset(end_, bytes.size()));
    if (StartsABlock(bytes.size()) &&
        reinterpret_cast<uintptr_t>(bytes.data()) % kBlockBytes == 0) {
      EndRun();
      stripe_.pieces.push_back(bytes);
      end_ += bytes.size();
      lent.push_back(index_.size());
      index_.push_back({.bytes = bytes.size()});
    } else {
      Gather(bytes);
      index_.push_back({bytes.size(), Checksum(bytes)});
    }
  }
  if (!lent.empty()) Flush(kMeanwhile);
  for (const size_t each : lent) index_[each].checksum = Checksum(chunks[each]->bytes());
}

void FrameWriter::AddPiece(Bytes piece, uint64_t seed) {
  const uint64_t sum = Checksum(piece, seed);
  Gather(piece);
  Gather(std::as_bytes(std::span(&sum, 1)));
}

void FrameWriter::PadTo(uint64_t end) {
  static constexpr std::array<std::byte, kBlockBytes> kZeros{};
  Gather(std::span(kZeros).first(end - end_));
}

void FrameWriter::Gather(Bytes bytes) {
  while (!bytes.empty()) {
    if (gathered_ == current_->size()) {
      EndRun();
      stripe_.gathered.push_back(std::exchange(current_, buffers_.Allocate(kBufferBytes)));
      gathered_ = in_stripes_ = 0;
      if (stripe_.gathered.size() == kMostBuffersInAStripe) Flush(kMeanwhile);
    }
    const size_t taken = std::min(bytes.size(), current_->size() - gathered_);
    std::memcpy(current_->bytes().data() + gathered_, bytes.data(), taken);
    bytes = bytes.subspan(taken);
    gathered_ += taken;
    end_ += taken;
  }
}

void FrameWriter::EndRun() {
  const size_t whole = gathered_ / kBlockBytes * kBlockBytes;
  if (whole == in_stripes_) return;
  stripe_.pieces.emplace_back(current_->bytes().subspan(in_stripes_, whole - in_stripes_));
  in_stripes_ = whole;
}

void FrameWriter::Flush(std::launch how) {
  EndRun();
  Stripe stripe = std::exchange(stripe_, {});
  if (stripe.pieces.empty() || !AwaitWrite().ok()) return;
  stripe.gathered.push_back(current_);
  const uint64_t at = offset_ + std::exchange(flushed_, end_ - (gathered_ - in_stripes_));
  under_way_ = std::async(
      how, [this, at, stripe = std::move(stripe)] { return file_.WritePieces(at, stripe.pieces); });
}

absl::Status FrameWriter::AwaitWrite() {
  if (under_way_.valid()) status_ = under_way_.get();
  return status_;
}

}  // namespace stepwell::storage
