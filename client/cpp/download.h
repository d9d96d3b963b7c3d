#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/connection.h"
#include "client/cpp/piece_stream.h"
#include "stepwell/v1/service.pb.h"
#include "tensor/chunks.h"

namespace stepwell {
inline namespace client {

// One whole step of a model as it streams in from all its shards: the chunks of the tensors in its
// header, in order, and then any rows and contents. It holds one frame for each shard. Tensors that
// were removed are left out of the header, and the rest are numbered without them. For a scan there
// are only rows, of the header's `table`.
class Download final : public ChunkSource, public PieceStream {
 public:
  // Makes one attempt to start the pull. `request` must not set `held`. `device` and `wait` must
  // outlive the result.
  static absl::StatusOr<std::unique_ptr<Download>> Start(const Connection& connection,
                                                         const v1::PullRequest& request,
                                                         Device& device, Wait& wait);

  Download(Device& device, Wait& wait) : device_(device), wait_(wait) {}

  const v1::Update::Header& header() const { return header_; }
  bool is_published() const {
    return !header_.tensors().empty() && header_.tensors(0).role() == v1::ROLE_PUBLISHED;
  }

  absl::StatusOr<BufferRef> Next() override;

  // Skips any chunks that are left. The shards take turns, so that none goes unread for long.
  absl::StatusOr<std::optional<Piece>> ReadPiece() override;

 private:
  struct Source {
    std::unique_ptr<Call> call;
    v1::Update frame;
    int next_slice = 0;
    uint64_t unread = 0;  // Elements left in the slice before `next_slice`.
  };

  void DropRemovedTensors();
  // Moves on to the tensor that has the next element. False if there is none.
  bool SeekElement();
  // Moves on to the slice that has the next element.
  absl::Status NextSlice(Source& source) const;
  absl::StatusOr<RowSpan> DecodeRows(const v1::Slice& slice, Payload& data);
  // Moves on to the attachment that has the next byte. False if there is none.
  bool SeekContents();
  absl::StatusOr<ContentsSpan> DecodeContents(const v1::Slice& slice, Payload& data);

  Device& device_;
  Wait& wait_;
  v1::Update::Header header_;
  // For each of the header's tensors, its position in the server's list.
  std::vector<uint32_t> positions_;
  std::vector<Source> sources_;  // By shard.
  int tensor_ = 0;
  uint64_t element_ = 0;
  size_t turn_ = 0;  // The shard whose pieces are next.
  RowDecoder decoder_;
  int attachment_ = 0;
  uint64_t byte_ = 0;  // In that attachment.
  std::vector<std::byte> contents_;
};

}  // namespace client
}  // namespace stepwell
