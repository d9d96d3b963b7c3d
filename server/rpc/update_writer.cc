#include "server/rpc/update_writer.h"

#include <utility>

#include "base/status_macros.h"
#include "proto/tensors.h"
#include "server/tables/row_batch.h"
#include "tensor/casts.h"

namespace stepwell::server {
namespace {

class UpdateWriter {
 public:
  UpdateWriter(const v1::Encoding& encoding, FrameSink& sink) : encoding_(encoding), sink_(sink) {}

  absl::StatusOr<uint64_t> Write(Reading reading) {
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
    RETURN_IF_ERROR(Flush());
    return total_bytes_;
  }

 private:
  // Sends what there is first, so that the client copies it while the disk works.
  absl::Status AwaitDurable(const Receipt& receipt) {
    if (receipt.durable()) return absl::OkStatus();
    if (frame_bytes_ > 0) RETURN_IF_ERROR(Flush());
    return receipt.Await();
  }

  absl::Status WriteTensor(uint32_t index, const PinnedTensors& tensors) {
    const v1::Tensor& spec = (*tensors.list)[index];
    const uint64_t elements = tensors.list->elements(index);
    const bool narrowed = spec.role() == v1::ROLE_PARAMETER && !encoding_.readable();
    const v1::DType dtype = narrowed ? encoding_.wire() : spec.dtype();
    v1::Slice* slice = nullptr;
    uint64_t offset = 0;
    do {
      const size_t count = ChunkElements(elements, offset / kChunkElements);
      const size_t bytes = count * ElementBytes(FromProto(dtype));
      if (!Fits(bytes)) {
        RETURN_IF_ERROR(Flush());
        slice = nullptr;
      }
      if (slice == nullptr) {
        slice = frame_.add_slices();
        slice->set_index(index);
        slice->set_offset(OwnPart(spec).offset + offset);
        slice->set_dtype(dtype);
        if (encoding_.readable()) slice->set_name(spec.name());
      }
      if (count == 0) break;
      ASSIGN_OR_RETURN(const BufferRef chunk, tensors.chunks->Next());
      BufferRef shared;
      if (dtype != spec.dtype() && tensors.narrowed.use_count() > 1) {
        const size_t number = tensors.list->first_chunk(index) + offset / kChunkElements;
        shared = tensors.narrowed->Get(number, *chunk, FromProto(dtype));
      }
      Append(shared ? shared : chunk, bytes, shared ? dtype : spec.dtype(), *slice);
      slice->set_count(slice->count() + count);
      frame_bytes_ += bytes;
      offset += count;
    } while (offset < elements);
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
    } else if (encoding_.readable()) {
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
    RETURN_IF_ERROR(sink_.Send(frame_));
    frame_.Clear();
    total_bytes_ += std::exchange(frame_bytes_, 0);
    return absl::OkStatus();
  }

  const v1::Encoding& encoding_;
  FrameSink& sink_;
  v1::Update frame_;
  size_t frame_bytes_ = 0;
  uint64_t total_bytes_ = 0;
};

}  // namespace

absl::StatusOr<uint64_t> WriteUpdate(Reading reading, const v1::Encoding& encoding,
                                     FrameSink& sink) {
  return UpdateWriter(encoding, sink).Write(std::move(reading));
}

}  // namespace stepwell::server
