#include "server/partition/staged_values.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/copy.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/delta.h"
#include "proto/error_detail.h"
#include "proto/read_elements.h"
#include "proto/tensors.h"
#include "server/optim/gradient_kernels.h"
#include "server/partition/limits.h"
#include "server/partition/sparse_chunk.h"
#include "tensor/chunks.h"
#include "tensor/quantize.h"

namespace stepwell::server {
namespace {

template <typename T>
Payload InlinePayload(const google::protobuf::RepeatedField<T>& values) {
  return Payload(std::as_bytes(std::span(values.data(), values.size())));
}

void ReadSlice(Payload& data, v1::DType dtype, std::span<std::byte> out) {
  if (dtype == v1::DTYPE_Q8) {
    ReadQuantized(data, {reinterpret_cast<float*>(out.data()), out.size() / sizeof(float)});
  } else if (IsBits(dtype)) {
    data.Read(out);
  } else {
    ReadElements(data, FromProto(dtype), out);
  }
}

std::string DescribeSize(const v1::Tensor& spec) {
  return absl::StrCat(Describe(spec), " has ", OwnPart(spec).count, " elements",
                      spec.cuts().empty() ? "" : " on this shard", " (shape ", DescribeShape(spec),
                      ")");
}

// Consumes the data of a slice.
absl::Status Discard(const v1::Slice& slice, Payload& data) {
  if (!slice.floats().empty() || !slice.ints().empty()) return absl::OkStatus();
  const uint64_t count = std::min<uint64_t>(slice.count(), kMaxTensorElements);
  uint64_t bytes = UINT64_MAX;
  if (slice.dtype() == v1::DTYPE_Q8) bytes = QuantizedBytes(count);
  if (IsElementType(slice.dtype())) bytes = count * ElementBytes(FromProto(slice.dtype()));
  if (slice.encoded_bytes() > 0) bytes = slice.encoded_bytes();
  if (slice.has_rows()) bytes = RowSliceBytes(slice);
  if (bytes > data.size()) {
    return InvalidArgument("a frame's data does not fit its slice of a tensor that has been ",
                           "removed; check the slice's count and dtype");
  }
  while (bytes > 0) bytes -= data.ReadPiece(bytes).size();
  return absl::OkStatus();
}

}  // namespace

StagedValues::StagedValues(TensorListRef tensors, Purpose purpose, Workspace& workspace,
                           BlobWriter* contents)
    : tensors_(std::move(tensors)),
      purpose_(purpose),
      workspace_(workspace),
      contents_(contents),
      memory_(workspace.budget),
      sent_(tensors_->size()),
      chunks_(tensors_->first_chunk(tensors_->size())),
      rows_(workspace, /*gradients=*/purpose == Purpose::kPush) {}

absl::Status StagedValues::Add(const Slices& slices, Payload& data) {
  const size_t watched = watched_.size();
  for (const v1::Slice& slice : slices) RETURN_IF_ERROR(AddSlice(slice, data));
  if (watched_.size() > watched) watcher_(watched_);
  if (data.size() > 0) {
    return InvalidArgument("a frame has ", data.size(), " more bytes of data than its slices ",
                           "describe; check their counts and dtypes");
  }
  return absl::OkStatus();
}

absl::Status StagedValues::Finish() const {
  for (uint32_t tensor = 0; tensor < sent_.size(); ++tensor) {
    if (!sent_[tensor] && purpose_ != Purpose::kUpload && purpose_ != Purpose::kPublish) continue;
    const uint64_t sent = sent_[tensor].value_or(0);
    if (sent != tensors_->elements(tensor)) {
      return InvalidArgument(DescribeSize((*tensors_)[tensor]), ", but ", sent,
                             " were sent; send the whole tensor");
    }
    if (Sets(tensor) && (*tensors_)[tensor].role() == v1::ROLE_BUFFER) {
      return InvalidArgument(Describe((*tensors_)[tensor]), " is both merged and set; choose one");
    }
  }
  return sets_ ? sets_->Finish() : absl::OkStatus();
}

const absl::Status& StagedValues::kept() const {
  if (sets_ && !sets_->kept().ok()) return sets_->kept();
  return kept_.ok() ? rows_.kept() : kept_;
}

bool StagedValues::SetsAParameter() const {
  return sets_ && std::ranges::any_of(sets_->Valued(), [&](uint32_t tensor) {
           return (*tensors_)[tensor].role() == v1::ROLE_PARAMETER;
         });
}

std::vector<uint32_t> StagedValues::Valued() const {
  std::vector<uint32_t> valued;
  for (uint32_t tensor = 0; tensor < sent_.size(); ++tensor) {
    const bool gradient =
        purpose_ == Purpose::kPush && (*tensors_)[tensor].role() != v1::ROLE_BUFFER;
    if ((Has(tensor) && !gradient) || Sets(tensor)) valued.push_back(tensor);
  }
  return valued;
}

uint64_t StagedValues::Digest(const TensorList& current) const {
  uint64_t digest = 0xcbf29ce484222325;  // FNV-1a, a word at a time.
  for (uint32_t tensor = 0; tensor < std::min(sent_.size(), current.size()); ++tensor) {
    const uint64_t how = (Has(tensor) ? 1 : 0) + (Sets(tensor) ? 2 : 0);
    if (how == 0 || current[tensor].removed()) continue;
    digest = (digest ^ (how << 32 | tensor)) * 0x100000001b3;
  }
  return digest;
}

absl::StatusOr<BufferRef> StagedValues::Take(uint32_t tensor, size_t chunk) {
  Chunk& staged = chunks_[tensors_->first_chunk(tensor) + chunk];
  if (staged.buffer) return std::move(staged.buffer);
  BufferRef buffer = workspace_.device.Allocate(staged.bytes, OriginOf(tensor));
  RETURN_IF_ERROR(file_->Read(staged.file_offset, buffer->bytes()));
  return buffer;
}

std::optional<double> StagedValues::SumOfSquares(uint32_t tensor, size_t chunk) const {
  return At(tensor, chunk).sum_of_squares;
}

absl::Status StagedValues::AddSlice(const v1::Slice& slice, Payload& data) {
  if (contents_ != nullptr && slice.dtype() == v1::DTYPE_BYTES) return contents_->Add(slice, data);
  ASSIGN_OR_RETURN(const uint32_t tensor, Resolve(slice));
  const v1::Tensor& spec = (*tensors_)[tensor];
  empty_ = false;
  // The worker may not have heard yet, or may be repeating the push that removed it.
  if (spec.removed() && purpose_ == Purpose::kPush) return Discard(slice, data);
  if (!spec.former_name().empty() && purpose_ == Purpose::kRows) {
    return InvalidArgument("table ", Quoted(spec.former_name()), " has been dropped");
  }
  if (slice.sets() && purpose_ != Purpose::kSet) {
    if (purpose_ != Purpose::kPush || spec.role() == v1::ROLE_TABLE) {
      return InvalidArgument("only a push sets values, of parameters and buffers; write the rows ",
                             "of a table, and leave `sets` out of other calls");
    }
    if (!sets_) sets_ = std::make_unique<StagedValues>(tensors_, Purpose::kSet, workspace_);
    return sets_->AddSlice(slice, data);
  }
  has_gradients_ |= purpose_ == Purpose::kPush && spec.role() != v1::ROLE_BUFFER;
  if (spec.role() == v1::ROLE_TABLE) {
    // To a client that sends every tensor alike, a table is one with no elements.
    if (purpose_ == Purpose::kUpload && !slice.has_rows() && slice.count() == 0) {
      return absl::OkStatus();
    }
    return rows_.Add(tensor, spec, slice, data);
  }
  if (slice.has_rows() || purpose_ == Purpose::kRows) {
    return InvalidArgument(Describe(spec), " is not a table, and so takes no rows");
  }
  if (!sent_[tensor]) sent_[tensor] = 0;
  const uint64_t next = OwnPart(spec).offset + sent_[tensor].value_or(0);
  if (slice.offset() != next) {
    return InvalidArgument("a slice of ", Describe(spec), " starts at element ", slice.offset(),
                           " and not at ", next,
                           "; send each tensor once, with its slices in order");
  }
  if (slice.encoded_bytes() > 0) return AppendEncoded(tensor, slice, data);
  if (!slice.floats().empty()) {
    Payload floats = InlinePayload(slice.floats());
    return Append(tensor, slice.floats().size(), v1::DTYPE_F32, floats);
  }
  if (!slice.ints().empty()) {
    Payload ints = InlinePayload(slice.ints());
    return Append(tensor, slice.ints().size(), v1::DTYPE_I64, ints);
  }
  return Append(tensor, slice.count(), slice.dtype(), data);
}

absl::StatusOr<uint32_t> StagedValues::Resolve(const v1::Slice& slice) const {
  if (slice.name().empty()) {
    if (slice.index() < tensors_->size()) return slice.index();
    return InvalidArgument("there is no tensor at index ", slice.index(), " of ", tensors_->size(),
                           "; add a tensor to the model before sending it");
  }
  if (const std::optional<uint32_t> found = tensors_->Find(slice.name())) return *found;
  return InvalidArgument("there is no tensor ", Quoted(slice.name()),
                         "; check the name, or add it to the model first");
}

absl::Status StagedValues::Append(uint32_t tensor, uint64_t count, v1::DType dtype, Payload& data) {
  const v1::Tensor& spec = (*tensors_)[tensor];
  const bool integers = spec.dtype() == v1::DTYPE_I64;
  if (IsBits(spec.dtype())) {
    if (dtype != spec.dtype()) return InvalidArgument(Describe(spec), " must be sent as its dtype");
  } else if (!(IsElementType(dtype) || dtype == v1::DTYPE_Q8) ||
             (count > 0 && (dtype == v1::DTYPE_I64) != integers)) {
    return InvalidArgument(Describe(spec), " was sent with the wrong dtype; send it as ",
                           integers ? "int64" : "float32, bfloat16, float16 or float64");
  }
  const uint64_t elements = tensors_->elements(tensor);
  if (count > elements - sent_[tensor].value_or(0)) {
    return InvalidArgument(DescribeSize(spec), ", but more were sent; send exactly that shape");
  }
  const bool blocks = dtype == v1::DTYPE_Q8;
  if (const uint64_t first = sent_[tensor].value_or(0);
      blocks && (purpose_ != Purpose::kPush || first % kQuantBlock != 0 ||
                 (count % kQuantBlock != 0 && first + count != elements))) {
    return InvalidArgument("a slice of ", Describe(spec), " is DTYPE_Q8, which is only for whole ",
                           "blocks of ", kQuantBlock, " elements in a push");
  }
  if ((blocks ? QuantizedBytes(count) : count * ElementBytes(FromProto(dtype))) > data.size()) {
    return InvalidArgument("a frame's data ends inside its slice of ", Describe(spec),
                           "; check the slice's count and dtype");
  }
  while (count > 0) {
    const size_t room = kChunkElements - sent_[tensor].value_or(0) % kChunkElements;
    const size_t piece = std::min<uint64_t>(count, room);
    RETURN_IF_ERROR(AppendToChunk(tensor, piece, dtype, data));
    count -= piece;
  }
  return absl::OkStatus();
}

absl::Status StagedValues::AppendToChunk(uint32_t tensor, size_t count, v1::DType dtype,
                                         Payload& data) {
  const uint64_t first = sent_[tensor].value_or(0);
  sent_[tensor] = first + count;
  const size_t index = first / kChunkElements;
  Chunk& chunk = chunks_[tensors_->first_chunk(tensor) + index];
  const size_t width = ElementBytes(FromProto((*tensors_)[tensor].dtype()));
  const size_t offset = first % kChunkElements * width;
  const bool floats = dtype != v1::DTYPE_I64 && !IsBits(dtype);
  if (offset == 0) Place(tensor, chunk, ChunkBytes(tensor, index));

  if (!chunk.buffer) {
    const Buffer piece(workspace_.device, count * width,
                       {kNetworkStep, "spill", (*tensors_)[tensor].name()});
    ReadSlice(data, dtype, piece.bytes());
    if (floats) RETURN_IF_ERROR(Check(tensor, first, piece.as<float>()).status());
    if (kept_.ok()) kept_ = file_->Write(chunk.file_offset + offset, piece.bytes());
    return absl::OkStatus();
  }
  ReadSlice(data, dtype, chunk.buffer->bytes().subspan(offset, count * width));
  if (floats && offset + count * width == chunk.buffer->size()) {
    ASSIGN_OR_RETURN(chunk.sum_of_squares,
                     Check(tensor, index * kChunkElements, chunk.buffer->as<float>()));
    if (watcher_ && (*tensors_)[tensor].role() == v1::ROLE_PARAMETER &&
        tensors_->first_chunk(tensor) + index == watched_.size()) {
      watched_.push_back(chunk.buffer);
    }
  }
  return absl::OkStatus();
}

absl::Status StagedValues::CheckEncoded(uint32_t tensor, const v1::Slice& slice) const {
  const v1::Tensor& spec = (*tensors_)[tensor];
  const uint64_t first = sent_[tensor].value_or(0);
  const auto covers_one = [&](uint64_t unit) {
    return first % unit == 0 && slice.count() > 0 &&
           slice.count() == std::min(unit, tensors_->elements(tensor) - first);
  };
  if (purpose_ == Purpose::kPublish) {
    const size_t width = ElementBytes(FromProto(spec.dtype()));
    if (slice.dtype() == spec.dtype() && covers_one(kSpanBytes / width) &&
        slice.encoded_bytes() < slice.count() * width) {
      return absl::OkStatus();
    }
    return InvalidArgument("a delta of ", Describe(spec), " must have its dtype, cover one MiB of ",
                           "it or all that is left, and be smaller than that");
  }
  if (slice.dtype() == v1::DTYPE_SPARSE && purpose_ == Purpose::kPush &&
      spec.role() == v1::ROLE_PARAMETER && covers_one(kChunkElements)) {
    return absl::OkStatus();
  }
  return InvalidArgument("a slice of ", Describe(spec), " has encoded_bytes, which are only for ",
                         "a publisher's deltas, and for one chunk of a gradient as DTYPE_SPARSE");
}

absl::Status StagedValues::AppendEncoded(uint32_t tensor, const v1::Slice& slice, Payload& data) {
  const v1::Tensor& spec = (*tensors_)[tensor];
  RETURN_IF_ERROR(CheckEncoded(tensor, slice));
  if (slice.encoded_bytes() > data.size()) {
    return InvalidArgument("a frame's data ends inside its slice of ", Describe(spec),
                           "; check the slice's encoded_bytes");
  }
  std::vector<std::byte> scratch(slice.encoded_bytes());
  data.Read(scratch);
  const uint64_t first = sent_[tensor].value_or(0);
  sent_[tensor] = first + slice.count();
  Chunk& chunk = chunks_[tensors_->first_chunk(tensor) + first / kChunkElements];
  std::span<const std::byte> bytes = scratch;
  std::vector<float> floats;
  if (slice.dtype() == v1::DTYPE_SPARSE) {
    floats.resize(slice.count());
    RETURN_IF_ERROR(
        Annotate(DecodeSparseSlice(scratch, floats), "a sparse slice of ", Describe(spec)));
    ASSIGN_OR_RETURN(chunk.sum_of_squares, Check(tensor, first, floats));
    bytes = Compacted(floats, scratch);
  }
  chunk.encoded = floats.empty() || IsSparse(bytes.size(), floats.size());
  Place(tensor, chunk, bytes.size());
  if (chunk.buffer) {
    CopyBlock(bytes, chunk.buffer->bytes().data());
  } else if (kept_.ok()) {
    kept_ = file_->Write(chunk.file_offset, bytes);
  }
  return absl::OkStatus();
}

// How the memory log describes a chunk. A gradient is logged as a tensor, which lasts for one step.
// Anything else may become the model's own memory, which a step can retire, and so is logged as a
// raw allocation.
Origin StagedValues::OriginOf(uint32_t tensor) const {
  const v1::Tensor& spec = (*tensors_)[tensor];
  if (purpose_ == Purpose::kUpload) return {kNetworkStep, "upload", spec.name()};
  if (purpose_ == Purpose::kPublish) return {kNetworkStep, "publish", spec.name()};
  if (purpose_ == Purpose::kSet || spec.role() != v1::ROLE_PARAMETER) {
    return {kNetworkStep, "push", spec.name()};
  }
  return {kNetworkStep, "gradient", spec.name(), DType::kF32};
}

void StagedValues::Place(uint32_t tensor, Chunk& chunk, size_t bytes) {
  chunk.bytes = bytes;
  if (memory_.TryGrowIntoSpare(bytes) ||
      (workspace_.delta_bases.Release() && memory_.TryGrowIntoSpare(bytes))) {
    chunk.buffer = workspace_.device.Allocate(bytes, OriginOf(tensor));
    return;
  }
  chunk.file_offset = std::exchange(file_bytes_, file_bytes_ + bytes);
  if (file_ || !kept_.ok()) return;
  auto file = ScratchFile::Create(workspace_.scratch_dir);
  kept_ = file.status();
  if (file.ok()) file_ = *std::move(file);
}

// One pass serves both the check and the gradient's norm: a small sum clears every value at once.
absl::StatusOr<double> StagedValues::Check(uint32_t tensor, uint64_t first,
                                           std::span<const float> values) const {
  const double sum = optim::SumOfSquares(values);
  if (sum <= std::numeric_limits<float>::max()) return sum;

  const v1::Tensor& spec = (*tensors_)[tensor];
  // Masks and running minimums are infinite by design. A NaN is refused only where a mean would
  // spread it to every worker.
  const bool buffer = spec.role() == v1::ROLE_BUFFER;
  if (buffer && purpose_ != Purpose::kPush) return sum;
  const bool gradient = purpose_ == Purpose::kPush && !buffer;
  const auto bad = std::ranges::find_if(values, [&](float value) {
    return buffer ? std::isnan(value) : !std::isfinite(gradient ? value * value : value);
  });
  if (bad == values.end()) return sum;
  const char* remedy = "; start from finite values";
  if (purpose_ == Purpose::kSet) remedy = "; set it to finite values";
  if (purpose_ == Purpose::kPush) {
    remedy = "; skip this batch, or lower the learning rate or the loss scale";
  }
  return WithDetail(
      NonFinite(gradient ? "the gradient of " : "", Describe(spec), " is ", *bad, " at element ",
                OwnPart(spec).offset + first + (bad - values.begin()),
                std::isfinite(*bad) ? ", and its square overflows float32" : "", remedy),
      v1::ErrorDetail::REASON_UNSPECIFIED, spec.name());
}

size_t StagedValues::ChunkBytes(uint32_t tensor, size_t chunk) const {
  return ChunkElements(tensors_->elements(tensor), chunk) *
         ElementBytes(FromProto((*tensors_)[tensor].dtype()));
}

}  // namespace stepwell::server
