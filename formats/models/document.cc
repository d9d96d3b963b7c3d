#include "formats/models/document.h"

#include <array>
#include <bit>
#include <charconv>
#include <istream>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_stream.h"

namespace stepwell::storage {
namespace {

constexpr size_t kSpillBytes = size_t{1} << 18;

absl::Status WriteByteList(const FileTensor& tensor, ByteSink& sink) {
  std::string text;
  const char* separator = "[";
  RETURN_IF_ERROR(tensor.WriteTo([&](std::span<const std::byte> piece) {
    text.clear();
    for (const std::byte byte : piece) {
      std::array<char, 3> digits{};
      char* const end = std::to_chars(digits.begin(), digits.end(), static_cast<int>(byte)).ptr;
      text.append(std::exchange(separator, ",")).append(digits.begin(), end);
    }
    return sink.Write(text);
  }));
  return sink.Write(tensor.bytes() == 0 ? "[]" : "]");
}

}  // namespace

bool DocumentBuilder::Fail(const absl::Status& status) {
  status_.Update(status);
  return status_.ok();
}

bool DocumentBuilder::Add(Json value) {
  if (stream_ != nullptr) stream_->NoteProgress();
  if (blob_bytes_ > 0)
    return Fail(StateLost("a tensor's list of numbers has something else in it"));
  may_be_blob_ = false;
  if (++nodes_ > kMaxNodes) return Fail(StateLost("it has over ", kMaxNodes, " fields"));
  if (open_.empty()) {
    document_.root = std::move(value);
  } else if (open_.back()->is_array()) {
    open_.back()->push_back(std::move(value));
  } else if (!open_.back()->emplace(key_, std::move(value)).second) {
    return Fail(StateLost("it has the key ", Quoted(key_), " twice in one object"));
  }
  return true;
}

bool DocumentBuilder::Open(Json container) {
  if (open_.size() == kMaxNesting) return Fail(StateLost("it nests over ", kMaxNesting, " deep"));
  const bool list = container.is_array();
  if (!Add(std::move(container))) return false;
  Json* const parent = open_.empty() ? nullptr : open_.back();
  const bool field = parent != nullptr && parent->is_object();
  open_.push_back(parent == nullptr ? &document_.root : field ? &(*parent)[key_] : &parent->back());
  may_be_blob_ = stream_ != nullptr && list && field && (key_ == "bytes" || key_ == "value");
  return true;
}

bool DocumentBuilder::Close() {
  if (blob_bytes_ > 0) {
    if (!Spill()) return false;
    *open_.back() = Reference(document_.blobs.size());
    document_.blobs.push_back({spool_, spool_->size() - blob_bytes_, blob_bytes_, key_ == "value"});
    blob_bytes_ = 0;
  }
  may_be_blob_ = false;
  open_.pop_back();
  return true;
}

bool DocumentBuilder::number_integer(int64_t value) {
  return value >= 0 ? number_unsigned(value) : AddNumber(value);
}

bool DocumentBuilder::number_unsigned(uint64_t value) { return AddNumber(value); }

bool DocumentBuilder::number_float(double value, const std::string& /*text*/) {
  return AddNumber(value);
}

bool DocumentBuilder::AddNumber(Json number) {
  if (!may_be_blob_) return Add(std::move(number));
  stream_->NoteProgress();
  if (key_ == "value") {
    const auto bytes = std::bit_cast<std::array<std::byte, sizeof(double)>>(number.get<double>());
    tail_.insert(tail_.end(), bytes.begin(), bytes.end());
    blob_bytes_ += bytes.size();
  } else if (number.is_number_unsigned() && number.get<uint64_t>() < 256) {
    tail_.push_back(number.get<std::byte>());
    ++blob_bytes_;
  } else {
    return Fail(StateLost("a tensor's bytes include ", number.dump()));
  }
  return tail_.size() < kSpillBytes || Spill();
}

bool DocumentBuilder::Spill() {
  if (!spool_) {
    auto spool = SharedFile::Temporary();
    if (!spool.ok())
      return Fail(Unavailable("cannot unpack it in $TMPDIR: ", spool.status().message()));
    spool_ = *std::move(spool);
  }
  const absl::Status status = Annotate(spool_->Append(tail_), "cannot unpack it in $TMPDIR");
  tail_.clear();
  return Fail(status);
}

bool DocumentBuilder::TakeBlob(uint64_t size) {
  if (!Add(Reference(document_.blobs.size()))) return false;
  if (!stream_->compressed()) {
    const absl::StatusOr<uint64_t> offset = stream_->Skip(size);
    if (offset.ok()) document_.blobs.push_back({stream_->file(), *offset, size});
    return Fail(offset.status());
  }
  uint64_t left = size;
  do {
    tail_.resize(std::min<uint64_t>(left, kSpillBytes));
    left -= tail_.size();
    stream_->NoteProgress();
    if (!Fail(stream_->Read(tail_)) || !Spill()) return false;
  } while (left > 0);
  document_.blobs.push_back({spool_, spool_->size() - size, size});
  return true;
}

bool DocumentBuilder::CountText(size_t bytes) {
  text_bytes_ += bytes;
  return text_bytes_ <= kMaxHeaderBytes ||
         Fail(StateLost("it has over ", FormatBytes(kMaxHeaderBytes), " of text"));
}

bool DocumentBuilder::string(std::string& value) {
  return CountText(value.size()) && Add(std::move(value));
}

bool DocumentBuilder::key(std::string& name) {
  key_ = std::move(name);
  return CountText(key_.size());
}

bool DocumentBuilder::parse_error(size_t at, const std::string& /*token*/,
                                  const Json::exception& error) {
  if (stream_ != nullptr) status_.Update(stream_->status());
  const std::string what = error.what();
  if (what.find("end of input") != std::string::npos &&
      what.find("expected end") == std::string::npos) {
    return Fail(StateLost("the file is cut short"));
  }
  return Fail(
      StateLost("it is malformed at byte ", at, ": ", Quoted(what.substr(what.find(": ") + 2))));
}

absl::StatusOr<Document> DocumentBuilder::Finish() {
  if (stream_ != nullptr) status_.Update(stream_->status());
  RETURN_IF_ERROR(status_);
  return std::move(document_);
}

absl::StatusOr<Document> ParseJson(ByteStream& stream) {
  TextStream text(stream);
  std::istream input(&text);
  DocumentBuilder builder(&stream);
  Json::sax_parse(input, &builder);
  return builder.Finish();
}

absl::StatusOr<Json> ParseHeader(const SharedFile& file, uint64_t offset, uint64_t size,
                                 bool cbor) {
  if (size > kMaxHeaderBytes) {
    return StateLost("its header has ", FormatBytes(size), ", and the limit is ",
                     FormatBytes(kMaxHeaderBytes));
  }
  if (offset + size > file.size()) return StateLost("the file is cut short, inside its header");
  std::string bytes(size, '\0');
  RETURN_IF_ERROR(file.Read(offset, std::as_writable_bytes(std::span(bytes))));
  if (!cbor) return ParseText(bytes);
  DocumentBuilder builder(nullptr);
  ParseCbor(bytes, builder);
  ASSIGN_OR_RETURN(Document document, builder.Finish());
  return std::move(document.root);
}

absl::StatusOr<Json> ParseText(const std::string& json) {
  DocumentBuilder builder(nullptr);
  Json::sax_parse(json, &builder);
  ASSIGN_OR_RETURN(Document document, builder.Finish());
  return std::move(document.root);
}

absl::Status WriteJson(const Json& tree, const std::vector<FileTensor>& tensors, ByteSink& sink) {
  if (tree.is_binary()) return WriteByteList(tensors.at(tree.get_binary().subtype()), sink);
  if (!tree.is_structured() || tree.empty()) return sink.Write(tree.dump());
  const char* separator = tree.is_object() ? "{" : "[";
  for (const auto& [key, child] : tree.items()) {
    RETURN_IF_ERROR(sink.Write(std::exchange(separator, ",")));
    if (tree.is_object()) RETURN_IF_ERROR(sink.Write(Json(key).dump() + ":"));
    RETURN_IF_ERROR(WriteJson(child, tensors, sink));
  }
  return sink.Write(tree.is_object() ? "}" : "]");
}

}  // namespace stepwell::storage
