#include "storage/formats/memory_reader.h"

#include <array>
#include <boost/locale/encoding_utf.hpp>
#include <streambuf>
#include <string_view>

#include "base/errors.h"
#include "storage/formats/tfrecord.h"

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

enum class Encoding : uint8_t { kUtf8, kUtf16Little, kUtf16Big };

// A log is nearly all ASCII, so in UTF-16 every other byte is zero, with or without a BOM.
Encoding GuessEncoding(std::string_view start) {
  if (start.starts_with("\xff\xfe")) return Encoding::kUtf16Little;
  if (start.starts_with("\xfe\xff")) return Encoding::kUtf16Big;
  std::array<size_t, 2> zeros{};
  for (size_t i = 0; i < start.size(); ++i) zeros[i % 2] += start[i] == '\0' ? 1 : 0;
  if (zeros[1] > zeros[0] + start.size() / 4) return Encoding::kUtf16Little;
  return zeros[0] > zeros[1] + start.size() / 4 ? Encoding::kUtf16Big : Encoding::kUtf8;
}

// The next code unit, or a negative number at the end.
int NextUnit(std::streambuf& in, Encoding encoding) {
  const int first = in.sbumpc();
  if (encoding == Encoding::kUtf8 || first < 0) return first;
  const int second = in.sbumpc();
  if (second < 0) return second;
  return encoding == Encoding::kUtf16Little ? second << 8 | first : first << 8 | second;
}

// Reads up to a LF, CRLF or CR, and returns false if the end of `in` came first.
bool ReadLine(std::streambuf& in, Encoding encoding, bool& after_cr, std::string& line) {
  std::u16string wide;
  line.clear();
  int unit = NextUnit(in, encoding);
  if (after_cr && unit == '\n') unit = NextUnit(in, encoding);
  for (; unit >= 0 && unit != '\n' && unit != '\r'; unit = NextUnit(in, encoding)) {
    if (line.size() + wide.size() >= kLongestEvent) continue;
    if (encoding == Encoding::kUtf8) {
      line.push_back(static_cast<char>(unit));
    } else {
      wide.push_back(static_cast<char16_t>(unit));
    }
  }
  if (encoding != Encoding::kUtf8) line = boost::locale::conv::utf_to_utf<char>(wide);
  after_cr = unit == '\r';
  return unit >= 0;
}

absl::StatusOr<MemoryLogDamage> ReadLines(std::streambuf& in, Encoding encoding, Visit visit) {
  MemoryLogDamage damage;
  bool found = false;
  bool after_cr = false;
  bool more = true;
  std::string line;
  for (uint64_t number = 1; more; ++number) {
    more = ReadLine(in, encoding, after_cr, line);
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
    result = ReadLines(buffer, GuessEncoding(start), visit);
  }
  if (in.bad()) return Unavailable("it cannot be read as a file");
  return result;
}

}  // namespace stepwell::formats
