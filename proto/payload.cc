#include "proto/payload.h"

#include <algorithm>
#include <cstring>

#include "base/check.h"

namespace stepwell {

void Payload::Append(std::span<const std::byte> piece) {
  if (piece.empty()) return;
  pieces_.push_back(piece);
  size_ += piece.size();
}

void Payload::Clear() {
  pieces_.clear();
  next_ = 0;
  size_ = 0;
}

void Payload::Read(std::span<std::byte> out) {
  while (!out.empty()) {
    const std::span<const std::byte> piece = ReadPiece(out.size());
    std::memcpy(out.data(), piece.data(), piece.size());
    out = out.subspan(piece.size());
  }
}

std::span<const std::byte> Payload::ReadPiece(size_t most) {
  STEPWELL_CHECK(size_ > 0);
  std::span<const std::byte>& rest = pieces_[next_];
  const std::span<const std::byte> piece = rest.first(std::min(most, rest.size()));
  rest = rest.subspan(piece.size());
  if (rest.empty()) ++next_;
  size_ -= piece.size();
  return piece;
}

}  // namespace stepwell
