#include "server/rpc/update_writer.h"

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "base/status_macros.h"
#include "proto/delta.h"
#include "proto/tensors.h"
#include "server/tables/row_batch.h"
#include "tensor/casts.h"

namespace stepwell::server {
namespace {

// The most bytes of values that one frame's deltas may stand for. The cap lets the client apply one
// frame while the next is encoded.
constexpr size_t kMostCoveredByAFrame = 8 * kSpanBytes;

class UpdateWriter {
 public:
  UpdateWriter(const v1::Encoding& encoding, FrameSink& sink, Observer& observer)
      : encoding_(encoding), sink_(sink), observer_(observer) {}

  absl::Status Write(Reading reading) {
    const TensorList& list = *reading.tensors.list;
    const Attachments attachments = reading.contents ? reading.header.attachments() : Attachments();
    v1::Update::Header& header = *frame_.mutable_header() = std::move(reading.header);
    for (const v1::Tensor& spec : list.all().subspan(header.first_tensor())) {
      *header.add_tensors() = spec;
    }
    for (const uint32_t index : reading.tensors.included) {
      if (list[index].role() == v1::ROLE_TABLE) continue;
      if (index >= reading.provisional_tensors) RETURN_IF_ERROR(AwaitDurable(reading.receipt));
      RETURN_IF_ERROR(WriteTensor(index, reading.tensors));
    }
    while (reading.tensors.with_rows) {
      ASSIGN_OR_RETURN(BufferRef rows, reading.tensors.chunks->NextRows());
      if (!rows) break;
      ASSIGN_OR_RETURN(const RowBatch batch, RowBatch::Parse(std::move(rows)));
      RETURN_IF_ERROR(WriteRows(batch, list));
    }
    for (int index = 0; index < attachments.size(); ++index) {
      if (!reading.contents || !HasFramedContents(attachments[index])) continue;
      RETURN_IF_ERROR(WriteContents(index, attachments[index], *reading.contents));
    }
    RETURN_IF_ERROR(AwaitDurable(reading.receipt));
    frame_.set_last(true);
    return Flush();
  }

 private:
  // How far one tensor has been written.
  struct Cursor {
    uint32_t tensor = 0;
    const v1::Tensor& spec;
    v1::DType dtype = v1::DTYPE_F32;  // As it is sent.
    uint64_t offset = 0;
    v1::Slice* slice = nullptr;  // In this frame, if the next chunk can extend it.
  };

  // Sends the frame so far before it waits, so that the client copies it while the disk works.
  absl::Status AwaitDurable(const Receipt& receipt) {
    if (receipt.durable()) return absl::OkStatus();
    if (frame_bytes_ > 0) RETURN_IF_ERROR(Flush());
    return receipt.Await();
  }

  absl::Status WriteTensor(uint32_t index, const PinnedTensors& tensors) {
    const v1::Tensor& spec = (*tensors.list)[index];
    const v1::DType dtype = encoding_.readable() ? spec.dtype() : SentAs(spec, encoding_.wire());
    const size_t count = ChunkCount(tensors.list->elements(index));
    // On a follower, the offer was made for the request that went to the lead.
    const bool offered = tensors.deltas.Covers(index) && SentAs(spec, tensors.deltas.wire) == dtype;
    const size_t at_once = offered ? ChunksInSpan(ElementBytes(FromProto(dtype))) : 1;
    Cursor cursor{.tensor = index, .spec = spec, .dtype = dtype, .offset = OwnPart(spec).offset};
    if (count == 0) BeginSlice(cursor);
    absl::InlinedVector<BufferRef, ChunksInSpan(1)> chunks;
    for (size_t first = 0; first < count; first += chunks.size()) {
      chunks.resize(std::min(at_once, count - first));
      for (BufferRef& chunk : chunks) {
        ASSIGN_OR_RETURN(chunk, tensors.chunks->Next());
      }
      size_t number = tensors.list->first_chunk(index) + first;
      const DeltaBase::Span span{number, chunks, FromProto(spec.dtype()), FromProto(dtype)};
      const BufferRef delta = offered ? tensors.deltas.For(span) : nullptr;
      if (delta && delta->size() <= sink_.capacity()) {
        RETURN_IF_ERROR(WriteDelta(cursor, span, delta));
        continue;
      }
      for (const BufferRef& chunk : chunks) {
        RETURN_IF_ERROR(WriteChunk(cursor, chunk, number++, tensors.narrowed));
      }
    }
    return absl::OkStatus();
  }

  v1::Slice& BeginSlice(const Cursor& cursor) {
    v1::Slice& slice = *frame_.add_slices();
    slice.set_index(cursor.tensor);
    slice.set_offset(cursor.offset);
    slice.set_dtype(cursor.dtype);
    if (encoding_.readable()) slice.set_name(cursor.spec.name());
    return slice;
  }

  // `number` is the chunk's index among all the model's chunks.
  absl::Status WriteChunk(Cursor& cursor, const BufferRef& chunk, size_t number,
                          const std::shared_ptr<NarrowedChunks>& narrowed) {
    const v1::DType held_as = cursor.spec.dtype();
    const size_t count = chunk->size() / ElementBytes(FromProto(held_as));
    const size_t bytes = count * ElementBytes(FromProto(cursor.dtype));
    if (!Fits(bytes)) {
      RETURN_IF_ERROR(Flush());
      cursor.slice = nullptr;
    }
    if (cursor.slice == nullptr) cursor.slice = &BeginSlice(cursor);
    BufferRef shared;
    if (cursor.dtype != held_as && narrowed.use_count() > 1) {
      shared = narrowed->Get(number, *chunk, FromProto(cursor.dtype));
    }
    Append(shared ? shared : chunk, bytes, shared ? cursor.dtype : held_as, *cursor.slice);
    cursor.slice->set_count(cursor.slice->count() + count);
    cursor.offset += count;
    frame_bytes_ += bytes;
    return absl::OkStatus();
  }

  absl::Status WriteDelta(Cursor& cursor, const DeltaBase::Span& span, const BufferRef& delta) {
    if (!Fits(delta->size()) || frame_covers_ >= kMostCoveredByAFrame) RETURN_IF_ERROR(Flush());
    size_t count = 0;
    for (const BufferRef& chunk : span.chunks) count += chunk->size() / ElementBytes(span.held_as);
    v1::Slice& slice = BeginSlice(cursor);
    slice.set_count(count);
    slice.set_encoded_bytes(delta->size());
    sink_.Add(delta->bytes(), delta);
    cursor.slice = nullptr;
    cursor.offset += count;
    frame_bytes_ += delta->size();
    frame_covers_ += count * ElementBytes(span.sent_as);
    return absl::OkStatus();
  }

  absl::Status WriteRows(const RowBatch& batch, const TensorList& list) {
    const v1::Rows::Form form = batch.shape().form;
    const v1::DType dtype = form == v1::Rows::FORM_VALUES ? encoding_.wire() : v1::DTYPE_F32;
    const size_t float_bytes = batch.floats().size() * ElementBytes(FromProto(dtype));
    const size_t bytes = batch.numbers().size_bytes() + float_bytes;
    if (!Fits(bytes)) RETURN_IF_ERROR(Flush());
    v1::Slice& slice = *frame_.add_slices();
    slice.set_index(batch.shape().table);
    slice.set_name(list[batch.shape().table].name());
    slice.set_count(batch.size());
    slice.set_dtype(dtype);
    slice.mutable_rows()->set_form(form);
    slice.mutable_rows()->set_width(batch.shape().width);
    sink_.Add(std::as_bytes(batch.numbers()), batch.buffer());
    if (dtype == v1::DTYPE_F32) {
      sink_.Add(std::as_bytes(batch.floats()), batch.buffer());
    } else {
      EncodeFloats(batch.floats(), FromProto(dtype), sink_.Extend(float_bytes));
    }
    frame_bytes_ += bytes;
    return absl::OkStatus();
  }

  absl::Status WriteContents(int index, const v1::Attachment& attachment, BlobReader& contents) {
    uint64_t offset = 0;
    return contents.Read(attachment, [&](std::span<const std::byte> bytes, const BufferRef& owner) {
      if (!Fits(bytes.size())) RETURN_IF_ERROR(Flush());
      v1::Slice& slice = *frame_.add_slices();
      slice.set_index(index);
      slice.set_offset(std::exchange(offset, offset + bytes.size()));
      slice.set_count(bytes.size());
      slice.set_dtype(v1::DTYPE_BYTES);
      sink_.Add(bytes, owner);
      frame_bytes_ += bytes.size();
      return absl::OkStatus();
    });
  }

  void Append(const BufferRef& chunk, size_t bytes, v1::DType held_as, v1::Slice& slice) {
    if (encoding_.readable() && held_as == v1::DTYPE_I64) {
      slice.mutable_ints()->Add(chunk->as<int64_t>().begin(), chunk->as<int64_t>().end());
    } else if (encoding_.readable() && held_as == v1::DTYPE_F32) {
      slice.mutable_floats()->Add(chunk->as<float>().begin(), chunk->as<float>().end());
    } else if (slice.dtype() == held_as) {
      sink_.Add(chunk->bytes(), chunk);
    } else {
      EncodeFloats(chunk->as<float>(), FromProto(slice.dtype()), sink_.Extend(bytes));
    }
  }

  // A frame takes at least one chunk or batch.
  bool Fits(size_t bytes) const {
    return frame_bytes_ == 0 || frame_bytes_ + bytes <= sink_.capacity();
  }

  absl::Status Flush() {
    // Counted before it is sent, so that a client that has its update finds it in the metrics.
    observer_.OnSent(std::exchange(frame_bytes_, 0));
    RETURN_IF_ERROR(sink_.Send(frame_));
    frame_.Clear();
    frame_covers_ = 0;
    return absl::OkStatus();
  }

  const v1::Encoding& encoding_;
  FrameSink& sink_;
  Observer& observer_;
  v1::Update frame_;
  size_t frame_bytes_ = 0;
  size_t frame_covers_ = 0;
};

}  // namespace

absl::Status WriteUpdate(Reading reading, const v1::Encoding& encoding, FrameSink& sink,
                         Observer& observer) {
  return UpdateWriter(encoding, sink, observer).Write(std::move(reading));
}

}  // namespace stepwell::server
