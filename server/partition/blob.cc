#include "server/partition/blob.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"

namespace stepwell::server {
namespace {

constexpr size_t kPieceBytes = kChunkElements * sizeof(float);

}  // namespace

BlobWriter::BlobWriter(storage::Recorder& recorder, std::string key, Attachments attachments)
    : recorder_(recorder), key_(std::move(key)) {
  *manifest_.mutable_attachments() = std::move(attachments);
  for (v1::Attachment& attachment : *manifest_.mutable_attachments()) {
    const bool framed = HasFramedContents(attachment);
    attachment.set_blob(framed ? key_ : "");
    attachment.set_offset(framed ? std::exchange(bytes_, bytes_ + attachment.size()) : 0);
  }
  SkipToFramed();
}

void BlobWriter::SkipToFramed() {
  while (next_ < manifest_.attachments_size() && !HasFramedContents(manifest_.attachments(next_))) {
    ++next_;
  }
}

absl::Status BlobWriter::Add(const v1::Slice& slice, Payload& data) {
  if (next_ == manifest_.attachments_size() || std::cmp_not_equal(slice.index(), next_) ||
      slice.offset() != received_ ||
      slice.count() > manifest_.attachments(next_).size() - received_ ||
      slice.count() > data.size()) {
    return InvalidArgument("a slice of attachment ", slice.index(), " is out of place; send the ",
                           "contents of each in turn, whole and in order");
  }
  if (!pieces_) {
    ASSIGN_OR_RETURN(pieces_, recorder_.RecordPieces(key_));
  }
  std::vector<std::byte> piece;
  for (uint64_t left = slice.count(); left > 0; left -= piece.size()) {
    piece.resize(std::min<uint64_t>(left, kPieceBytes));
    data.Read(piece);
    RETURN_IF_ERROR(pieces_->Append(piece));
  }
  received_ += slice.count();
  if (received_ == manifest_.attachments(next_).size()) {
    received_ = 0;
    ++next_;
    SkipToFramed();
  }
  return absl::OkStatus();
}

absl::Status BlobWriter::Commit() {
  if (next_ < manifest_.attachments_size()) {
    const v1::Attachment& due = manifest_.attachments(next_);
    return InvalidArgument("attachment ", Quoted(due.name()), " has ", due.size(), " bytes, but ",
                           received_, " were sent; send all of it");
  }
  return pieces_ ? pieces_->Commit(manifest_) : absl::OkStatus();
}

absl::StatusOr<BlobReader> BlobReader::Open(storage::Recorder& recorder, Device& device,
                                            Attachments& attachments) {
  std::stable_sort(attachments.pointer_begin(), attachments.pointer_end(),
                   [](const v1::Attachment* a, const v1::Attachment* b) {
                     return a->blob() != b->blob() ? a->blob() < b->blob()
                                                   : a->offset() < b->offset();
                   });
  BlobReader reader;
  for (const v1::Attachment& attachment : attachments) {
    if (!HasFramedContents(attachment) || reader.blobs_.contains(attachment.blob())) continue;
    ASSIGN_OR_RETURN(storage::LoadedRecord record, recorder.Load(attachment.blob(), device));
    reader.blobs_[attachment.blob()].pieces = std::move(record.chunks);
  }
  return reader;
}

absl::Status BlobReader::Read(const v1::Attachment& attachment, Use use) {
  Cursor& blob = blobs_.at(attachment.blob());
  const uint64_t end = attachment.offset() + attachment.size();
  for (uint64_t at = attachment.offset(); at < end;) {
    while (blob.end <= at) {
      ASSIGN_OR_RETURN(blob.piece, blob.pieces->NextRows());
      if (!blob.piece) return StateLost("attachment ", Quoted(attachment.name()), " is cut short");
      blob.end += blob.piece->size();
    }
    const auto bytes = blob.piece->bytes().last(blob.end - at).first(std::min(end, blob.end) - at);
    RETURN_IF_ERROR(use(bytes, blob.piece));
    at += bytes.size();
  }
  return absl::OkStatus();
}

}  // namespace stepwell::server
