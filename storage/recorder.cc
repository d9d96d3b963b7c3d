#include "storage/recorder.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/copy.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "storage/format_version.h"
#include "tensor/casts.h"

namespace stepwell::storage {
namespace {

DType StoredType(const v1::Tensor& tensor, DType float_type) {
  return tensor.dtype() == v1::DTYPE_F32 ? float_type : FromProto(tensor.dtype());
}

// Whether a server could hold `tensor`.
bool IsWellFormed(const v1::Tensor& tensor) {
  const v1::DType dtype = tensor.dtype();
  if (dtype != v1::DTYPE_F32 && dtype != v1::DTYPE_I64 && !IsBits(dtype)) return false;
  return CheckedElementCount(tensor).has_value() && HasSoundCuts(tensor);
}

absl::Status CheckTensors(const stored::Manifest& manifest, absl::StatusCode code) {
  for (const v1::Tensor& tensor : manifest.tensors()) {
    if (!IsWellFormed(tensor)) return {code, Describe(tensor) + " has an impossible type or shape"};
  }
  return absl::OkStatus();
}

absl::Status CheckReadable(const stored::Manifest& manifest) {
  const stored::RecordMetadata& metadata = manifest.metadata();
  RETURN_IF_ERROR(CheckNotNewer(metadata));
  if (metadata.format_version() == 0 || !IsElementType(metadata.float_type()) ||
      metadata.float_type() == v1::DTYPE_I64) {
    return StateLost("its metadata is damaged");
  }
  return CheckTensors(manifest, StateLost.code);
}

// That `bytes` is the size of chunk `index` of `tensor`, as `type`.
absl::Status CheckSize(const v1::Tensor& tensor, size_t index, DType type, size_t bytes,
                       absl::StatusCode code) {
  const size_t expected = ChunkElements(OwnPart(tensor).count, index) * ElementBytes(type);
  if (bytes == expected) return absl::OkStatus();
  return {code, absl::StrCat("chunk ", index, " of ", Describe(tensor), " has ", bytes,
                             " bytes instead of ", expected)};
}

// The item for chunk `index` of `tensor`: the chunk's own bytes, or a conversion in `scratch`.
absl::StatusOr<std::span<const std::byte>> EncodeChunk(const v1::Tensor& tensor, size_t index,
                                                       const Buffer& chunk, DType float_type,
                                                       std::vector<std::byte>& scratch) {
  const DType held = FromProto(tensor.dtype());
  const DType stored = StoredType(tensor, float_type);
  RETURN_IF_ERROR(CheckSize(tensor, index, held, chunk.size(), InvalidArgument.code));
  if (stored == held) return chunk.bytes();

  const std::span<const float> floats = chunk.as<const float>();
  RETURN_IF_ERROR(CheckFits(Describe(tensor), floats, stored));
  scratch.resize(floats.size() * ElementBytes(stored));
  EncodeFloats(floats, stored, scratch);
  return scratch;
}

// Turns a record's items back into chunks.
class DecodedChunks final : public ChunkSource {
 public:
  DecodedChunks(std::string key, std::unique_ptr<Recorder::ItemReader> items,
                Recorder::ChooseDevice choose)
      : key_(std::move(key)), items_(std::move(items)), choose_(std::move(choose)) {}

  absl::StatusOr<BufferRef> Next() override {
    absl::StatusOr<BufferRef> chunk = Decode();
    if (chunk.ok() && !*chunk) chunk = absl::InternalError("read past its last chunk");
    return NamingRecord(std::move(chunk));
  }

  absl::StatusOr<BufferRef> NextRows() override { return NamingRecord(CopyRows()); }

 private:
  absl::StatusOr<BufferRef> NamingRecord(absl::StatusOr<BufferRef> result) const {
    if (!result.ok()) return Annotate(result.status(), "record ", Quoted(key_));
    return result;
  }

  absl::StatusOr<BufferRef> CopyRows() {
    if (row_batches_ == items_->manifest().row_batches()) return BufferRef();
    for (bool unread = true; unread;) {
      ASSIGN_OR_RETURN(const BufferRef skipped, Decode());
      unread = skipped != nullptr;
    }
    ASSIGN_OR_RETURN(const std::span<const std::byte> item, items_->Next());
    ++row_batches_;
    BufferRef rows = choose_(v1::Tensor::default_instance()).Allocate(item.size());
    CopyBlock(item, rows->bytes().data());
    return rows;
  }

  // Null past the last chunk.
  absl::StatusOr<BufferRef> Decode() {
    const stored::Manifest& manifest = items_->manifest();
    for (; tensor_ < manifest.tensors_size(); ++tensor_, chunk_ = 0) {
      const v1::Tensor& tensor = manifest.tensors(tensor_);
      if (chunk_ < ChunkCount(OwnPart(tensor).count)) return Decode(tensor, chunk_++);
    }
    return BufferRef();
  }

  absl::StatusOr<BufferRef> Decode(const v1::Tensor& tensor, size_t index) {
    const DType held = FromProto(tensor.dtype());
    const DType stored = StoredType(tensor, FromProto(items_->manifest().metadata().float_type()));

    const absl::StatusOr<std::span<const std::byte>> item = items_->Next();
    if (!item.ok()) return Annotate(item.status(), "chunk ", index, " of ", Describe(tensor));
    RETURN_IF_ERROR(CheckSize(tensor, index, stored, item->size(), StateLost.code));
    const size_t elements = item->size() / ElementBytes(stored);
    BufferRef chunk = choose_(tensor).Allocate(elements * ElementBytes(held));
    if (stored == held) {
      CopyBlock(*item, chunk->bytes().data());
    } else {
      DecodeFloats(*item, stored, chunk->as<float>());
    }
    chunk->device().Rest(*chunk);
    return chunk;
  }

  const std::string key_;
  const std::unique_ptr<Recorder::ItemReader> items_;
  const Recorder::ChooseDevice choose_;
  int tensor_ = 0;
  size_t chunk_ = 0;
  uint64_t row_batches_ = 0;
};

stored::RecordMetadata NewMetadata(const std::string& format, DType float_type) {
  stored::RecordMetadata metadata;
  metadata.set_format_version(kFormatVersion);
  metadata.set_float_type(ToProto(float_type));
  metadata.set_format(format);
  metadata.set_version(STEPWELL_VERSION);
  return metadata;
}

class PieceWriter final : public Recorder::ItemWriter {
 public:
  PieceWriter(std::unique_ptr<ItemWriter> items, stored::RecordMetadata metadata)
      : items_(std::move(items)), metadata_(std::move(metadata)) {}

  absl::Status Append(std::span<const std::byte> item) override {
    ++pieces_;
    return items_->Append(item);
  }

  absl::Status Commit(const stored::Manifest& manifest) override {
    stored::Manifest whole = manifest;
    *whole.mutable_metadata() = metadata_;
    whole.set_row_batches(pieces_);
    return items_->Commit(whole);
  }

 private:
  const std::unique_ptr<ItemWriter> items_;
  const stored::RecordMetadata metadata_;
  uint64_t pieces_ = 0;
};

}  // namespace

DType FloatType(Precision precision) {
  if (precision == Precision::kFull) return DType::kF32;
  if (precision == Precision::kBFloat16) return DType::kBF16;
  return precision == Precision::kHalf ? DType::kF16 : DType::kF64;
}

absl::Status CheckFits(const std::string& holder, std::span<const float> floats, DType type) {
  if (type != DType::kF16 && type != DType::kBF16) return absl::OkStatus();
  const bool half = type == DType::kF16;
  // Halfway between the type's largest value and the next power of two, so it rounds to infinity.
  const float first_overflow = half ? 0x1.ffep15F : 0x1.ffp127F;
  const auto large = std::ranges::find_if(floats, [&](float value) {
    return std::isfinite(value) && std::abs(value) >= first_overflow;
  });
  if (large == floats.end()) return absl::OkStatus();
  return NonFinite(holder, " holds ", *large, ", which overflows ",
                   half ? "half precision" : "bfloat16", "; use full precision");
}

absl::Status CheckNotNewer(const stored::RecordMetadata& metadata) {
  if (metadata.format_version() <= kFormatVersion) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrCat(
      "written in format ", metadata.format_version(), " by Stepwell ", Quoted(metadata.version()),
      ", and this release reads up to format ", kFormatVersion, "; upgrade Stepwell"));
}

absl::Status Recorder::Record(const std::string& key, stored::Manifest manifest,
                              ChunkSource& chunks, Precision precision) {
  const DType float_type = FloatType(precision);
  *manifest.mutable_metadata() = NewMetadata(format(), float_type);

  const auto save = [&]() -> absl::Status {
    RETURN_IF_ERROR(CheckTensors(manifest, InvalidArgument.code));
    ASSIGN_OR_RETURN(const auto writer, SaveItems(key));
    writer->Begin(manifest);
    std::vector<std::byte> scratch;
    for (const v1::Tensor& tensor : manifest.tensors()) {
      for (size_t index = 0; index < ChunkCount(OwnPart(tensor).count); ++index) {
        ASSIGN_OR_RETURN(const BufferRef chunk, chunks.Next());
        ASSIGN_OR_RETURN(const auto item, EncodeChunk(tensor, index, *chunk, float_type, scratch));
        RETURN_IF_ERROR(writer->Append(item));
      }
    }
    for (manifest.clear_row_batches();; manifest.set_row_batches(manifest.row_batches() + 1)) {
      ASSIGN_OR_RETURN(const BufferRef rows, chunks.NextRows());
      if (!rows) return writer->Commit(manifest);
      RETURN_IF_ERROR(writer->Append(rows->bytes()));
    }
  };
  return Annotate(save(), "record ", Quoted(key));
}

absl::StatusOr<std::unique_ptr<Recorder::ItemWriter>> Recorder::RecordPieces(
    const std::string& key) {
  ASSIGN_OR_RETURN(auto items, SaveItems(key));
  return std::make_unique<PieceWriter>(std::move(items), NewMetadata(format(), DType::kF32));
}

absl::StatusOr<LoadedRecord> Recorder::Load(const std::string& key, Device& device) {
  return Load(key, [&device](const v1::Tensor&) -> Device& { return device; });
}

absl::StatusOr<LoadedRecord> Recorder::Load(const std::string& key, ChooseDevice choose) {
  ASSIGN_OR_RETURN(auto items, OpenChecked(key));
  LoadedRecord record{.manifest = items->manifest()};
  record.chunks = std::make_unique<DecodedChunks>(key, std::move(items), std::move(choose));
  return record;
}

absl::StatusOr<stored::Manifest> Recorder::Describe(const std::string& key) {
  ASSIGN_OR_RETURN(const auto items, OpenChecked(key));
  return items->manifest();
}

absl::StatusOr<std::unique_ptr<Recorder::ItemReader>> Recorder::OpenChecked(
    const std::string& key) {
  absl::StatusOr<std::unique_ptr<ItemReader>> items = LoadItems(key);
  const absl::Status status = items.ok() ? CheckReadable((*items)->manifest()) : items.status();
  if (!status.ok()) return Annotate(status, "record ", Quoted(key));
  return items;
}

}  // namespace stepwell::storage
