#include "formats/models/file_recorder.h"

#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <utility>

#include "absl/strings/escaping.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "formats/models/checksums.h"
#include "formats/models/originals.h"
#include "formats/models/published.h"
#include "proto/tensors.h"

namespace stepwell::storage {
namespace {

// Any other key gets a file that is named by its hash, and has the key itself in its metadata.
constexpr const char* kHashedPrefix = ".stepwell-key-";
constexpr const char* kKeyEntry = "stepwell.key";

std::string FileNameOf(const std::string& key) {
  if (!key.empty() && key.size() <= NAME_MAX && key != "." && key != ".." &&
      key.find_first_of(std::string("/\0", 2)) == std::string::npos &&
      !key.starts_with(".stepwell-")) {
    return key;
  }
  const XXH128_hash_t hash = XXH3_128bits(key.data(), key.size());
  return absl::StrCat(kHashedPrefix, absl::Hex(hash.high64), "-", absl::Hex(hash.low64));
}

// The type of a tensor's items.
ElementType ItemType(const stored::Manifest& manifest, const v1::Tensor& tensor) {
  return ElementTypeOf(
      tensor.dtype() == v1::DTYPE_I64 ? DType::kI64 : FromProto(manifest.metadata().float_type()));
}

// What `spec` is written as, if its values are held as `held`.
ElementType TypeInFile(const v1::Tensor& spec, const ElementType& held, bool own_float_types) {
  const ElementType own = FindElementType(spec.file_dtype()).value_or(held);
  if (held.floating) return own.floating && own_float_types ? own : held;
  return own.is_integer() ? own : held;
}

bool IsComplex(const v1::Tensor& spec) {
  return spec.file_dtype() == kComplexType && spec.dtype() == v1::DTYPE_F32 &&
         !spec.shape().empty() && *spec.shape().rbegin() == 2;
}

}  // namespace

// The formats put their descriptions first, and a manifest comes last, so the items wait in a
// spool.
class FileRecorder::Writer final : public ItemWriter {
 public:
  Writer(const FileRecorder& recorder, std::string key, std::shared_ptr<SharedFile> spool)
      : recorder_(recorder), key_(std::move(key)), spool_(std::move(spool)) {}

  absl::Status Append(std::span<const std::byte> item) override { return spool_->Append(item); }

  absl::Status Commit(const stored::Manifest& manifest) override {
    FileRecord record{.manifest = manifest};
    const FileOptions& options = recorder_.options_;
    if (options.tables != nullptr) record.tables = options.tables->tables();
    if (options.attachments != nullptr) record.attachments = options.attachments->tensors();
    const auto tables = std::ranges::count(manifest.tensors(), v1::ROLE_TABLE, &v1::Tensor::role);
    if (tables != std::ssize(record.tables) ||
        manifest.attachments_size() != std::ssize(record.attachments)) {
      return InvalidArgument("a file takes tables and attachments only from spools");
    }
    for (TableColumns& table : record.tables) {
      FileTensor& values = table.rows.floats.front();
      values.type = TypeInFile(manifest.tensors(static_cast<int>(table.index)), values.type,
                               options.own_float_types);
    }
    uint64_t offset = 0;
    for (const v1::Tensor& spec : manifest.tensors()) {
      if (!spec.cuts().empty()) return InvalidArgument("a file holds only whole tensors");
      const ElementType held = ItemType(manifest, spec);
      if (IsBits(spec.dtype())) {
        FileTensor& values = record.values.emplace_back(DescribePublished(spec));
        values.source = spool_;
        values.offset = std::exchange(offset, offset + values.bytes());
        if (values.type.floating && !values.complex && !options.own_float_types) values.type = held;
        values.complex &= recorder_.format_ == FileFormat::kSafetensors;
        continue;
      }
      const bool complex = recorder_.format_ == FileFormat::kSafetensors && IsComplex(spec);
      record.values.push_back(
          {.shape = {spec.shape().begin(), spec.shape().end()},
           .type = complex ? ElementTypeOf(DType::kF32)
                           : TypeInFile(spec, held, options.own_float_types),
           .complex = complex,
           .source = spool_,
           .offset = std::exchange(offset, offset + ElementCount(spec) * held.bytes),
           .source_type = held});
    }
    if (options.own_float_types) RETURN_IF_ERROR(RestoreOriginals(recorder_.SpoolFolder(), record));
    ASSIGN_OR_RETURN(Contents contents, ToContents(record, recorder_.format_));
    if (options.stream) return StreamContents(contents, *options.stream);
    if (FileNameOf(key_) != key_) contents.metadata[kKeyEntry] = absl::Base64Escape(key_);
    return WriteContents(contents, recorder_.folder_ / FileNameOf(key_));
  }

 private:
  const FileRecorder& recorder_;
  const std::string key_;
  const std::shared_ptr<SharedFile> spool_;
};

class FileRecorder::Reader final : public ItemReader {
 public:
  explicit Reader(FileRecord record) : record_(std::move(record)) {}

  const stored::Manifest& manifest() const override { return record_.manifest; }

  absl::StatusOr<std::span<const std::byte>> Next() override {
    for (; tensor_ < record_.values.size(); ++tensor_, chunk_ = 0) {
      const FileTensor& values = record_.values[tensor_];
      if (chunk_ == ChunkCount(values.elements())) continue;
      const ElementType type = ItemType(manifest(), manifest().tensors(static_cast<int>(tensor_)));
      item_.resize(ChunkElements(values.elements(), chunk_) * type.bytes);
      RETURN_IF_ERROR(values.Read(chunk_++ * kChunkElements, item_, type));
      return item_;
    }
    return StateLost("it has no more values");
  }

 private:
  const FileRecord record_;
  size_t tensor_ = 0;
  size_t chunk_ = 0;
  std::vector<std::byte> item_;
};

FileRecorder::FileRecorder(std::filesystem::path folder, FileFormat format, FileOptions options)
    : folder_(folder.empty() ? "." : std::move(folder)), format_(format), options_(options) {}

absl::StatusOr<std::unique_ptr<Recorder::ItemWriter>> FileRecorder::SaveItems(
    const std::string& key) {
  absl::StatusOr<std::shared_ptr<SharedFile>> spool = SharedFile::Unnamed(SpoolFolder());
  RETURN_IF_ERROR(Annotate(spool.status(), "cannot write in ", Quoted(folder_)));
  return std::make_unique<Writer>(*this, key, *std::move(spool));
}

absl::StatusOr<std::unique_ptr<Recorder::ItemReader>> FileRecorder::LoadItems(
    const std::string& key) {
  ASSIGN_OR_RETURN(Contents contents, ReadContents(folder_ / FileNameOf(key)));
  contents.metadata.erase(kKeyEntry);
  ASSIGN_OR_RETURN(FileRecord record, ToRecord(contents));
  RETURN_IF_ERROR(VerifyChecksums(contents, record));
  record.manifest.clear_checksums();
  return std::make_unique<Reader>(std::move(record));
}

absl::StatusOr<std::vector<std::string>> FileRecorder::List(const std::string& prefix) {
  std::vector<std::string> keys;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder_, error)) {
    std::string key = entry.path().filename();
    if (key.starts_with(kInterimPrefix) || !entry.is_regular_file(error)) continue;
    if (key.starts_with(kHashedPrefix)) {
      ASSIGN_OR_RETURN(Contents contents, ReadContents(entry.path()));
      absl::Base64Unescape(contents.metadata[kKeyEntry], &key);
    }
    if (key.starts_with(prefix)) keys.push_back(std::move(key));
  }
  if (error) return FileError(error.value());
  std::ranges::sort(keys);
  return keys;
}

absl::Status FileRecorder::Remove(const std::string& key) {
  if (unlink((folder_ / FileNameOf(key)).c_str()) != 0) {
    return Annotate(FileError(errno), "record ", Quoted(key));
  }
  return SyncFolder(folder_);
}

}  // namespace stepwell::storage
