#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace stepwell {

// The `data` of a received frame, where it lies: in pieces of any length and alignment, which it
// does not own. It is consumed from the front.
class Payload {
 public:
  Payload() = default;
  explicit Payload(std::span<const std::byte> piece) { Append(piece); }

  void Append(std::span<const std::byte> piece);
  void Clear();

  // Bytes not yet consumed.
  size_t size() const { return size_; }

  // Fills `out`, which must be no longer than size().
  void Read(std::span<std::byte> out);

  // Consumes and returns the next piece, or its first `most` bytes. Not when size() is 0.
  std::span<const std::byte> ReadPiece(size_t most);

 private:
  std::vector<std::span<const std::byte>> pieces_;
  size_t next_ = 0;
  size_t size_ = 0;
};

}  // namespace stepwell
