// What follows the tensors when a whole model moves: tables' rows, and attachments' contents.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>

#include "absl/status/statusor.h"
#include "client/cpp/row_frames.h"

namespace stepwell {
inline namespace client {

// Some of one attachment's contents, borrowed.
struct ContentsSpan {
  // The attachment's position in the list that the call refers to.
  uint32_t index = 0;
  uint64_t offset = 0;
  std::span<const std::byte> bytes;
};

using Piece = std::variant<RowSpan, ContentsSpan>;

// Yields rows in any order. Among them come the contents that travel in frames, each whole, and in
// the order of their list.
class PieceStream {
 public:
  virtual ~PieceStream() = default;

  // Valid until the next call, and empty at the end. May block on I/O.
  virtual absl::StatusOr<std::optional<Piece>> ReadPiece() = 0;
};

}  // namespace client
}  // namespace stepwell
