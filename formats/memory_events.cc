#include "formats/memory_events.h"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <regex>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "formats/tfrecord.h"

namespace stepwell::formats {
namespace {

namespace pb = google::protobuf;

constexpr absl::string_view kEventMark = "__LOG_MEMORY__";
// A mark of its own, because other readers give up on an event that they do not know.
constexpr absl::string_view kDroppedMark = "__LOG_MEMORY_DROPPED__";

void AppendLine(const MemoryEvent& event, std::string& out) {
  absl::StrAppend(&out,
                  absl::FormatTime("%Y-%m-%d %H:%M:%E6S", absl::FromUnixMicros(event.time_micros()),
                                   absl::UTCTimeZone()),
                  ": I stepwell] ");
  const pb::FieldDescriptor* field =
      MemoryEvent::descriptor()->FindFieldByNumber(event.kind_case());
  if (field == nullptr || field->message_type() == nullptr) {
    absl::StrAppend(&out, kDroppedMark, " ", event.has_dropped() ? event.dropped() : 1, "\n");
    return;
  }
  pb::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  std::string body;
  const pb::Message& message = MemoryEvent::GetReflection()->GetMessage(event, field);
  static_cast<void>(printer.PrintToString(message, &body));  // A string takes any length.
  absl::StrAppend(&out, kEventMark, " ", field->message_type()->name(), " { ", body, "}\n");
}

// TensorFlow's own logger writes a date, and Abseil's the seconds since 1970, or a day without a
// year once it has been initialized. None names a zone.
int64_t MicrosIn(absl::string_view prefix) {
  constexpr size_t kLongestPrefix = 256;  // std::regex recurses on each character.
  static const std::regex forms(R"((\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d(?:\.\d+)?))"
                                R"(|I0000 00:00:(\d+\.\d+)|I(\d\d)(\d\d) ([\d:]{8}\.\d+))");
  prefix = prefix.substr(0, kLongestPrefix);
  std::cmatch match;
  if (!std::regex_search(prefix.data(), prefix.data() + prefix.size(), match, forms)) return 0;
  if (absl::Duration elapsed; match[3].matched) {
    return absl::ParseDuration(match.str(3) + "s", &elapsed) ? absl::ToInt64Microseconds(elapsed)
                                                             : 0;
  }
  const std::string text = match[1].matched ? match.format("$1 $2") : match.format("1972-$4-$5 $6");
  absl::Time time;
  return absl::ParseTime("%Y-%m-%d %H:%M:%E*S", text, &time, nullptr) ? absl::ToUnixMicros(time)
                                                                      : 0;
}

class FirstError final : public pb::io::ErrorCollector {
 public:
#if GOOGLE_PROTOBUF_VERSION < 4022000
  void AddError(int /*line*/, int /*column*/, const std::string& message) override {
#else
  void RecordError(int /*line*/, int /*column*/, absl::string_view message) override {
#endif
    if (text.empty()) text = std::string(message);
  }

  std::string text;
};

absl::Status ParseBody(std::string body, pb::Message& message) {
  // Recent releases of protobuf start a debug string with a link, so that it will not parse.
  if (absl::StartsWith(body, "goo.gle/")) body.erase(0, body.find(' '));
  // Nothing here depends on a dtype, so one that is newer than types.proto need not lose the event.
  constexpr absl::string_view kDtype = " dtype: DT_";
  if (const size_t at = body.rfind(kDtype.data()); at != std::string::npos) {
    const size_t name = body.find("DT_", at);
    const size_t end = body.find(' ', name);
    tensorflow::DataType known{};
    if (body.find("tensor {") < at && !DataType_Parse(body.substr(name, end - name), &known)) {
      body.replace(name, end - name, "DT_INVALID");
    }
  }
  FirstError error;
  pb::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.SetRecursionLimit(16);
  return parser.ParseFromString(body, &message) ? absl::OkStatus() : StateLost(error.text);
}

// `text` is "Name { fields }".
absl::Status ParseNamed(absl::string_view text, MemoryEvent& event) {
  const size_t open = text.find('{');
  const size_t close = text.rfind('}');
  if (close == absl::string_view::npos || open > close) return StateLost("its event is cut off");
  const std::string name(absl::StripAsciiWhitespace(text.substr(0, open)));
  const pb::Descriptor& envelope = *MemoryEvent::descriptor();
  for (int index = 0; index < envelope.field_count(); ++index) {
    const pb::FieldDescriptor* field = envelope.field(index);
    if (field->message_type() == nullptr || field->message_type()->name() != name) continue;
    return ParseBody(
        std::string(absl::StripAsciiWhitespace(text.substr(open + 1, close - open - 1))),
        *MemoryEvent::GetReflection()->MutableMessage(&event, field));
  }
  return StateLost(Quoted(name), " is not one of TensorFlow's memory events");
}

}  // namespace

MemoryFormat MemoryFormatFor(const std::filesystem::path& path) {
  return absl::EndsWithIgnoreCase(path.native(), ".log") ? MemoryFormat::kLines
                                                         : MemoryFormat::kRecords;
}

void AppendMemoryEvent(const MemoryEvent& event, MemoryFormat format, std::string& out) {
  if (format == MemoryFormat::kLines) {
    AppendLine(event, out);
  } else {
    AppendTfRecord(event.SerializeAsString(), out);
  }
}

absl::StatusOr<std::optional<MemoryEvent>> ParseMemoryLine(const std::string& line) {
  const size_t mark = line.find("__LOG_MEMORY_");  // How both marks begin.
  if (mark == std::string::npos) return std::nullopt;
  absl::string_view rest = absl::string_view(line).substr(mark);
  MemoryEvent event;
  if (absl::ConsumePrefix(&rest, kDroppedMark)) {
    uint64_t count = 0;
    if (!absl::SimpleAtoi(rest, &count)) return StateLost("its count of drops is not a number");
    event.set_dropped(count);
  } else if (absl::ConsumePrefix(&rest, kEventMark)) {
    RETURN_IF_ERROR(ParseNamed(rest, event));
  } else {
    return std::nullopt;
  }
  event.set_time_micros(MicrosIn(absl::string_view(line).substr(0, mark)));
  return event;
}

}  // namespace stepwell::formats
