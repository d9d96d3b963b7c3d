#include "formats/memory_reader.h"

#include <array>
#include <streambuf>
#include <string_view>

#include "base/errors.h"
#include "base/text_stream.h"
#include "formats/tfrecord.h"

namespace stepwell::formats {
namespace {

using Visit = absl::FunctionRef<void(const MemoryEvent&)>;

constexpr size_t kLongestEvent = size_t{1} << 20;

// Shows the start of a stream without consuming it, which a pipe cannot do by seeking.
class Lookahead final : public std::streambuf {
 public:
  explicit Lookahead(std::istream& in) : in_(in) { Fill(); }

  std::string_view start() const { return {gptr(), egptr()}; }

 private:
  int_type underflow() override {
    return Fill() ? traits_type::to_int_type(*gptr()) : traits_type::eof();
  }

  bool Fill() {
    in_.read(block_.data(), static_cast<std::streamsize>(block_.size()));
    setg(block_.data(), block_.data(), block_.data() + in_.gcount());
    return in_.gcount() > 0;
  }

  std::istream& in_;
  std::array<char, size_t{1} << 16> block_{};
};

// Reads up to a LF, CRLF or CR, and returns false if the end of `in` came first.
bool ReadLine(std::streambuf& in, bool& after_cr, std::string& line) {
  line.clear();
  int byte = in.sbumpc();
  if (after_cr && byte == '\n') byte = in.sbumpc();
  for (; byte >= 0 && byte != '\n' && byte != '\r'; byte = in.sbumpc()) {
    if (line.size() < kLongestEvent) line.push_back(static_cast<char>(byte));
  }
  after_cr = byte == '\r';
  return byte >= 0;
}

absl::StatusOr<MemoryLogDamage> ReadLines(std::streambuf& bytes, Visit visit) {
  TextStream in(bytes);
  MemoryLogDamage damage;
  bool found = false;
  bool after_cr = false;
  bool more = true;
  std::string line;
  for (uint64_t number = 1; more; ++number) {
    more = ReadLine(in, after_cr, line);
    const absl::StatusOr<std::optional<MemoryEvent>> event = ParseMemoryLine(line);
    if (event.ok()) {
      const std::optional<MemoryEvent>& parsed = *event;
      if (!parsed) continue;
      visit(*parsed);
    } else if (!more) {
      damage.cut_off = true;
    } else if (++damage.places == 1) {
      damage.first = absl::StrCat("line ", number, ": ", event.status().message());
    }
    found = true;
  }
  if (found) return damage;
  return InvalidArgument("it neither starts with a TFRecord nor has a __LOG_MEMORY__ line; give a ",
                         "file from --memory-log, or TensorFlow's log at verbosity 2");
}

absl::StatusOr<MemoryLogDamage> ReadRecords(std::istream& in, Visit visit) {
  std::string payload;
  MemoryEvent event;
  for (uint64_t offset = 0;; offset += kTfRecordHeaderBytes + payload.size() + sizeof(uint32_t)) {
    absl::StatusOr<bool> more = ReadTfRecord(in, kLongestEvent, payload);
    if (absl::IsOutOfRange(more.status())) return MemoryLogDamage{.cut_off = true};
    if (more.ok() && !*more) return MemoryLogDamage();
    if (more.ok() && event.ParseFromString(payload) && event.time_micros() != 0) {
      visit(event);
      continue;
    }
    if (more.ok() && offset == 0) return InvalidArgument("its TFRecords are not memory events");
    return MemoryLogDamage{
        .places = 1,
        .first = absl::StrCat("the record at byte ", offset, ": ",
                              more.ok() ? "it is not a memory event" : more.status().message())};
  }
}

}  // namespace

absl::StatusOr<MemoryLogDamage> ReadMemoryLog(std::istream& in, Visit visit) {
  Lookahead buffer(in);
  const std::string_view start = buffer.start();
  absl::StatusOr<MemoryLogDamage> result = MemoryLogDamage();
  if (StartsWithTfRecord(start)) {
    std::istream records(&buffer);
    result = ReadRecords(records, visit);
  } else if (start.starts_with("\x1f\x8b")) {
    result = InvalidArgument("it is compressed; unpack it with gunzip first");
  } else if (!start.empty()) {
    result = ReadLines(buffer, visit);
  }
  if (in.bad()) return Unavailable("it cannot be read as a file");
  return result;
}

}  // namespace stepwell::formats
