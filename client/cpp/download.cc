#include "client/cpp/download.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/replica.h"
#include "proto/tensors.h"

namespace stepwell {
inline namespace client {

absl::StatusOr<std::unique_ptr<Download>> Download::Start(const Connection& connection,
                                                          const v1::PullRequest& request,
                                                          Device& device, Wait& wait) {
  auto download = std::make_unique<Download>(device, wait);
  download->sources_.resize(connection.shards());
  Source& lead = download->sources_.front();
  lead.call = connection.Start("Pull");
  RETURN_IF_ERROR(lead.call->WriteLast(request, wait.deadline));
  ASSIGN_OR_RETURN(download->header_, ReadHeader(*lead.call, lead.frame, wait));
  if (request.has_scan()) download->header_.clear_tensors();
  download->DropRemovedTensors();

  for (const v1::Tensor& tensor : download->header_.tensors()) {
    if (IsTableSpec(tensor)) {
      if (HasTableShape(tensor)) continue;
      return BrokenProtocol(Describe(tensor), " has an impossible shape");
    }
    const size_t cuts = connection.shards() == 1 ? 0 : connection.shards() + 1;
    if (!CheckedElementCount(tensor) || !HasSoundCuts(tensor) ||
        std::cmp_not_equal(tensor.cuts_size(), cuts) ||
        !(IsElementType(tensor.dtype()) || IsBits(tensor.dtype()))) {
      return BrokenProtocol(Describe(tensor), " has an impossible shape, type or layout");
    }
  }
  for (size_t shard = 1; shard < connection.shards(); ++shard) {
    ASSIGN_OR_RETURN(
        download->sources_[shard].call,
        PullPart(connection, shard, request, download->header_.claim(), wait.deadline));
  }
  // Read each follower's first frame now, so that one which is down or refuses fails this call,
  // before the caller has used any of the data.
  for (Source& follower : std::span(download->sources_).subspan(1)) {
    RETURN_IF_ERROR(follower.call->Read(follower.frame, wait.deadline));
  }
  return download;
}

void Download::DropRemovedTensors() {
  google::protobuf::RepeatedPtrField<v1::Tensor> listed;
  listed.Swap(header_.mutable_tensors());
  for (int position = 0; position < listed.size(); ++position) {
    if (listed[position].removed()) continue;
    *header_.add_tensors() = std::move(listed[position]);
    positions_.push_back(position);
  }
}

bool Download::SeekElement() {
  while (tensor_ < header_.tensors_size() && element_ == ElementCount(header_.tensors(tensor_))) {
    ++tensor_;
    element_ = 0;
  }
  return tensor_ < header_.tensors_size();
}

absl::StatusOr<BufferRef> Download::Next() {
  if (!SeekElement()) return absl::InternalError("read past the last chunk");
  const v1::Tensor& tensor = header_.tensors(tensor_);
  const auto& cuts = tensor.cuts();
  Source& source = sources_[cuts.empty() ? 0
                                         : std::upper_bound(cuts.begin(), cuts.end(), element_) -
                                               cuts.begin() - 1];

  const size_t width = ElementBytes(FromProto(tensor.dtype()));
  BufferRef chunk =
      device_.Allocate(ChunkElements(ElementCount(tensor), element_ / kChunkElements) * width);
  for (std::span<std::byte> rest = chunk->bytes(); !rest.empty();) {
    if (source.unread == 0) RETURN_IF_ERROR(NextSlice(source));
    const size_t count = std::min<uint64_t>(source.unread, rest.size() / width);
    if (count * width > source.call->payload().size()) return BrokenProtocol("a frame lacks data");
    source.call->payload().Read(rest.first(count * width));
    rest = rest.subspan(count * width);
    source.unread -= count;
    element_ += count;
  }
  return chunk;
}

absl::StatusOr<std::optional<Piece>> Download::ReadPiece() {
  while (SeekElement()) RETURN_IF_ERROR(Next().status());
  for (size_t ended = 0; ended < sources_.size(); turn_ = (turn_ + 1) % sources_.size()) {
    Source& source = sources_[turn_];
    while (source.next_slice < source.frame.slices_size()) {
      const v1::Slice& slice = source.frame.slices(source.next_slice++);
      if (slice.count() == 0) continue;
      if (slice.dtype() == v1::DTYPE_BYTES) return DecodeContents(slice, source.call->payload());
      return DecodeRows(slice, source.call->payload());
    }
    if (source.frame.last()) {
      ++ended;
      continue;
    }
    ended = 0;
    RETURN_IF_ERROR(source.call->Read(source.frame, wait_.deadline));
    source.next_slice = 0;
  }
  if (!SeekContents()) return std::nullopt;
  return BrokenProtocol("an update lacks contents of ",
                        Quoted(header_.attachments(attachment_).name()));
}

absl::StatusOr<RowSpan> Download::DecodeRows(const v1::Slice& slice, Payload& data) {
  ASSIGN_OR_RETURN(RowSpan rows, decoder_.Decode(slice, data));
  if (header_.has_table()) {
    const bool known = rows.form == v1::Rows::FORM_VALUES || rows.form == v1::Rows::FORM_IDS;
    if (known && rows.width == WidthOf(header_.table(), rows.form)) return rows;
    return BrokenProtocol("a scan's rows have the wrong form or width");
  }
  const auto found = std::ranges::lower_bound(positions_, rows.index);
  const int index = static_cast<int>(found - positions_.begin());
  if (found == positions_.end() || *found != rows.index || !IsTableSpec(header_.tensors(index))) {
    return BrokenProtocol("a slice of rows is of no known table");
  }
  rows.index = index;
  const v1::Tensor& table = header_.tensors(index);
  if ((rows.form == v1::Rows::FORM_RECORDS && rows.width == RecordWidth(table)) ||
      (rows.form == v1::Rows::FORM_SIGHTINGS && rows.width == 1)) {
    return rows;
  }
  return BrokenProtocol("rows of ", Describe(table), " have the wrong form or width");
}

bool Download::SeekContents() {
  for (; attachment_ < header_.attachments_size(); ++attachment_, byte_ = 0) {
    const v1::Attachment& attachment = header_.attachments(attachment_);
    if (HasFramedContents(attachment) && byte_ < attachment.size()) return true;
  }
  return false;
}

absl::StatusOr<ContentsSpan> Download::DecodeContents(const v1::Slice& slice, Payload& data) {
  if (!SeekContents() || std::cmp_not_equal(slice.index(), attachment_) ||
      slice.offset() != byte_ || slice.count() > header_.attachments(attachment_).size() - byte_) {
    return BrokenProtocol("a slice of an attachment is out of order or of range");
  }
  if (slice.count() > data.size()) return BrokenProtocol("a frame lacks data");
  contents_.resize(slice.count());
  data.Read(contents_);
  byte_ += slice.count();
  return ContentsSpan{.index = slice.index(), .offset = slice.offset(), .bytes = contents_};
}

absl::Status Download::NextSlice(Source& source) const {
  while (source.unread == 0) {
    while (source.next_slice == source.frame.slices_size()) {
      if (source.frame.last()) return BrokenProtocol("an update lacks values");
      RETURN_IF_ERROR(source.call->Read(source.frame, wait_.deadline));
      source.next_slice = 0;
    }
    source.unread = source.frame.slices(source.next_slice++).count();
  }
  const v1::Slice& slice = source.frame.slices(source.next_slice - 1);
  const v1::Tensor& tensor = header_.tensors(tensor_);
  if (slice.index() == positions_[tensor_] && slice.offset() == element_ &&
      slice.count() <= ElementCount(tensor) - element_ && slice.dtype() == tensor.dtype()) {
    return absl::OkStatus();
  }
  return BrokenProtocol("a slice of ", Describe(tensor), " is out of order or of range");
}

}  // namespace client
}  // namespace stepwell
