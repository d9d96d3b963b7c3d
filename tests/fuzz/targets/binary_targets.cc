// The parsers of what programs write: frames, memory logs and records.

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <algorithm>
#include <memory>
#include <sstream>

#include "base/check.h"
#include "base/errors.h"
#include "formats/memory_reader.h"
#include "formats/memory_timeline.h"
#include "formats/tfrecord.h"
#include "proto/frame_codec.h"
#include "proto/parsed_size.h"
#include "server/tables/row_batch.h"
#include "storage/recorder.h"
#include "tensor/cpu_device.h"
#include "tests/fuzz/targets/requests.h"

namespace stepwell::fuzz {
namespace {

using google::protobuf::Message;

// Pieces of kind 0 are a `Type`, and the others plain bytes.
template <typename Type>
const Message* FirstKindIs(uint8_t kind) {
  return kind == 0 ? &Type::default_instance() : nullptr;
}

std::string Canonical(const Message& message) {
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream stream(&bytes);
    google::protobuf::io::CodedOutputStream out(&stream);
    out.SetSerializationDeterministic(true);
    message.SerializeToCodedStream(&out);
  }
  return bytes;
}

// The pieces together are a request of the first one's kind. Protobuf's own parser is the judge.
bool RunFrame(const Input& input) {
  const Message* prototype = input.empty() ? nullptr : RequestOf(input[0].kind);
  if (prototype == nullptr) return false;
  const std::string bytes = Concatenate(input);
  const size_t stride = 1 + input[0].flags * 5 + bytes.size() / 64;
  std::vector<grpc::Slice> slices(1);
  for (size_t at = 0; at < bytes.size(); at += stride)
    slices.emplace_back(bytes.substr(at, stride));

  const uint64_t estimate = EstimateParsedSize(std::string(prototype->GetTypeName()), bytes);
  const std::unique_ptr<Message> ours(prototype->New());
  const std::unique_ptr<Message> theirs(prototype->New());
  FrameDecoder decoder;
  if (!Accepted(decoder.Decode({slices.data(), slices.size()}, *ours))) return false;
  if (!theirs->ParseFromString(bytes)) return false;
  STEPWELL_CHECK(theirs->SpaceUsedLong() <= 4 * estimate + 4096);

  const auto* field = prototype->GetDescriptor()->FindFieldByName("data");
  // A tag with excess bits is `data` to protobuf alone, and the handlers ignore that field.
  if (field == nullptr || ours->GetReflection()->HasField(*ours, field)) return true;
  std::string data(decoder.payload().size(), '\0');
  decoder.payload().Read(std::as_writable_bytes(std::span(data)));
  ours->GetReflection()->SetString(ours.get(), field, data);
  STEPWELL_CHECK(Canonical(*ours) == Canonical(*theirs));
  return true;
}

std::vector<Input> FrameSeeds() {
  std::vector<Input> seeds;
  for (const Input& script : RequestSeeds()) {
    for (const Piece& piece : script) {
      if (RequestOf(piece.kind) != nullptr) seeds.push_back({piece});
    }
  }
  return seeds;
}

uint64_t TotalOf(const std::vector<formats::MemoryShare>& shares) {
  uint64_t bytes = 0;
  for (const formats::MemoryShare& share : shares) bytes += share.bytes;
  return bytes;
}

bool ReadLog(const std::string& bytes) {
  std::istringstream in(bytes);
  std::ostringstream out;
  formats::MemoryLedger ledger;
  formats::MemoryTimeline timeline(out);
  const auto damage = formats::ReadMemoryLog(
      in, [&](const formats::MemoryEvent& event) { timeline.Add(event, ledger.Add(event)); });
  for (const formats::AllocatorSummary& allocator : ledger.Summarize().allocators) {
    STEPWELL_CHECK(TotalOf(allocator.live) == allocator.live_bytes);
    STEPWELL_CHECK(TotalOf(allocator.at_peak) == allocator.peak_bytes);
  }
  return Accepted(damage.status()) && damage->places == 0 && !damage->cut_off;
}

// Events are given their checksums, which mutation would never get right.
bool RunMemoryRecords(const Input& input) {
  std::string bytes;
  for (const Piece& piece : input) {
    if (piece.kind == 0) {
      formats::AppendTfRecord(piece.bytes, bytes);
    } else {
      bytes += piece.bytes;
    }
  }
  return ReadLog(bytes);
}

std::vector<Input> MemoryRecordSeeds() {
  const std::string tensor = R"(kernel_name: "Unknown" tensor { dtype: DT_FLOAT
      allocation_description { requested_bytes: 8 allocator_name: "a" allocation_id: 2 } } })";
  Input input;
  for (const std::string& event : std::vector<std::string>{
           R"(step { step_id: 1 handle: "step" })",
           R"(raw_allocation { num_bytes: 64 allocation_id: 1 allocator_name: "a" })",
           "tensor_allocation { " + tensor, "tensor_output { " + tensor,
           R"(raw_deallocation { allocation_id: 1 allocator_name: "a" deferred: true })",
           R"(raw_deallocation { allocation_id: 1 allocator_name: "a" })",
           R"(tensor_deallocation { allocation_id: 2 allocator_name: "a" })", "dropped: 3"}) {
    const std::string time = " time_micros: " + std::to_string(input.size() + 1);
    input.push_back(PieceOf(FirstKindIs<formats::MemoryEvent>, 0, 0, event + time));
  }
  return {input};
}

bool RunMemoryLines(const Input& input) { return ReadLog(Concatenate(input)); }

std::vector<Input> MemoryLineSeeds() {
  Input lines = {{.bytes = "I0000 00:00:17.5 1 a.cc:1] __LOG_MEMORY_DROPPED__ 1\r\n"},
                 {.bytes = "I0102 03:04:05.6 __LOG_MEMORY__ MemoryLogStep { step_id: 1 }\n"}};
  const std::vector<Input> records = MemoryRecordSeeds();
  for (const Piece& record : records[0]) {
    formats::MemoryEvent event;
    STEPWELL_CHECK(event.ParseFromString(record.bytes));
    formats::AppendMemoryEvent(event, formats::MemoryFormat::kLines, lines.emplace_back().bytes);
  }
  Piece utf16;
  for (const char letter : lines[0].bytes) utf16.bytes += {letter, '\0'};
  return {lines, {utf16}};
}

// Holds a record that nothing has checked: a manifest, and plain pieces as its items.
class ForgedRecorder final : public storage::Recorder {
 public:
  explicit ForgedRecorder(const Input& input) : input_(input) {}

  absl::StatusOr<std::vector<std::string>> List(const std::string& /*prefix*/) override {
    return ReadOnly();
  }
  absl::Status Remove(const std::string& /*key*/) override { return ReadOnly(); }

 private:
  struct Reader final : ItemReader {
    const stored::Manifest& manifest() const override { return forged; }

    absl::StatusOr<std::span<const std::byte>> Next() override {
      if (next == items.size()) return StateLost("item ", next, " is missing");
      return items[next++];
    }

    stored::Manifest forged;
    std::vector<std::span<const std::byte>> items;
    size_t next = 0;
  };

  static absl::Status ReadOnly() { return absl::UnimplementedError("it only loads"); }

  std::string format() const override { return "forged"; }

  absl::StatusOr<std::unique_ptr<ItemWriter>> SaveItems(const std::string& /*key*/) override {
    return ReadOnly();
  }

  absl::StatusOr<std::unique_ptr<ItemReader>> LoadItems(const std::string& /*key*/) override {
    auto reader = std::make_unique<Reader>();
    for (const Piece& piece : input_) {
      if (piece.kind != 0) {
        reader->items.push_back(std::as_bytes(std::span(piece.bytes)));
      } else if (!reader->forged.ParseFromString(piece.bytes)) {
        reader->forged.Clear();
      }
    }
    return reader;
  }

  const Input& input_;
};

bool RunRecord(const Input& input) {
  CpuDevice device;
  ForgedRecorder recorder(input);
  const auto record = recorder.Load("key", device);
  if (!Accepted(record.status())) return false;
  while (true) {
    const auto rows = record->chunks->NextRows();  // It decodes the chunks that it passes.
    if (!Accepted(rows.status())) return false;
    if (*rows == nullptr) return true;
    const auto batch = server::RowBatch::Parse(*rows);
    if (!Accepted(batch.status())) return false;
    const server::RowBatch copy(device, batch->shape());
    for (size_t row = 0; row < copy.size(); ++row) copy.CopyRow(row, *batch, row);
    STEPWELL_CHECK(std::ranges::equal(copy.buffer()->bytes(), (*rows)->bytes()));
  }
}

std::vector<Input> RecordSeeds() {
  const Piece manifest = PieceOf(FirstKindIs<stored::Manifest>, 0, 0, R"(
      metadata { format_version: 1 float_type: DTYPE_F16 } row_batches: 1
      tensors { name: "w" shape: [2, 2] cuts: [0, 4, 4] } tensors { name: "n" dtype: DTYPE_I64 })");
  const server::RowBatch::Shape shape = {2, v1::Rows::FORM_RECORDS, 3, 2};
  Piece rows = {.kind = 1, .bytes = {reinterpret_cast<const char*>(&shape), sizeof(shape)}};
  rows.bytes.resize(shape.bytes(), '\1');
  const Piece chunk = {.kind = 1, .bytes = "12345678"};
  return {{manifest, chunk, chunk, rows}};
}

}  // namespace

std::vector<Target> BinaryTargets() {
  return {
      {"frame", RunFrame, FrameSeeds, RequestOf},
      {"memory-records", RunMemoryRecords, MemoryRecordSeeds, FirstKindIs<formats::MemoryEvent>},
      {"memory-lines", RunMemoryLines, MemoryLineSeeds},
      DeltaTarget(),
      LogTarget(),
      {"record", RunRecord, RecordSeeds, FirstKindIs<stored::Manifest>}};
}

}  // namespace stepwell::fuzz
