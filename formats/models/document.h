// Trees of JSON, CBOR or MessagePack, in which the values of tensors are only referred to, so that
// a file of any size is read and written in little memory.

#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/models/contents.h"
#include "formats/models/streams.h"

namespace stepwell::storage {

using Json = nlohmann::json;

// A run of bytes that was left out of a tree.
struct Blob {
  std::shared_ptr<const SharedFile> file;
  uint64_t offset = 0;
  uint64_t size = 0;
  bool doubles = false;  // It was a list of numbers, under the key "value".
};

// A binary node of a tree stands for the blob or the tensor whose index is its subtype.
inline Json Reference(size_t index) { return Json::binary({}, index); }

struct Document {
  Json root;
  std::vector<Blob> blobs;
};

// Builds a Document from a parser's events, within the limits on nesting and size. It refuses a key
// that is repeated. Every event returns false once it has failed.
class DocumentBuilder final : public nlohmann::json_sax<Json> {
 public:
  // With a `stream`, which is what is being parsed, lists of numbers under the keys "bytes" and
  // "value" become blobs.
  explicit DocumentBuilder(ByteStream* stream) : stream_(stream) {}

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override;
  bool number_unsigned(uint64_t value) override;
  bool number_float(double value, const std::string& text) override;
  bool string(std::string& value) override;
  bool binary(Json::binary_t& /*value*/) override { return Fail(StateLost("it has stray bytes")); }
  bool start_object(size_t /*size*/) override { return Open(Json::object()); }
  bool key(std::string& name) override;
  bool end_object() override { return Close(); }
  bool start_array(size_t /*size*/) override { return Open(Json::array()); }
  bool end_array() override { return Close(); }
  bool parse_error(size_t at, const std::string& token, const Json::exception& error) override;

  // Makes the stream's next `size` bytes a blob.
  bool TakeBlob(uint64_t size);

  // Records `status` if it is the first failure. Returns whether the builder is still OK, so an OK
  // `status` lets parsing go on.
  bool Fail(const absl::Status& status);

  absl::StatusOr<Document> Finish();

 private:
  bool Add(Json value);
  bool Open(Json container);
  bool Close();
  bool AddNumber(Json number);
  bool CountText(size_t bytes);
  bool Spill();

  ByteStream* const stream_;
  absl::Status status_;
  Document document_;
  std::vector<Json*> open_;
  std::string key_;
  size_t nodes_ = 0;
  uint64_t text_bytes_ = 0;

  bool may_be_blob_ = false;  // The innermost list has one of those keys, and only numbers so far.
  uint64_t blob_bytes_ = 0;   // Of that list.
  std::vector<std::byte> tail_;  // Not yet in the spool.
  std::shared_ptr<SharedFile> spool_;
};

// Each is DataLoss, with the cause, unless all of its input is one well-formed value.
absl::StatusOr<Document> ParseJson(ByteStream& stream);
absl::StatusOr<Document> ParseMessagePack(ByteStream& stream);
// The `size` bytes at `offset`, as CBOR or else as JSON.
absl::StatusOr<Json> ParseHeader(const SharedFile& file, uint64_t offset, uint64_t size, bool cbor);
absl::StatusOr<Json> ParseText(const std::string& json);
void ParseCbor(std::string_view bytes, DocumentBuilder& builder);

// Write `tree`, whose references are to `tensors`.
absl::Status WriteJson(const Json& tree, const std::vector<FileTensor>& tensors, ByteSink& sink);
absl::Status WriteMessagePack(const Json& tree, const std::vector<FileTensor>& tensors,
                              ByteSink& sink);

}  // namespace stepwell::storage
