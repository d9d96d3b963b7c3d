#include "formats/memory_timeline.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"

namespace stepwell::formats {
namespace {

// Text from a log line need not be UTF-8.
std::string JsonString(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

void WriteTraceEvent(std::ostream& out, const char* phase, const std::string& name, int64_t micros,
                     const std::string& rest) {
  out << absl::StrCat(",\n", R"({"pid":1,"tid":1,"ph":")", phase, R"(","name":)", JsonString(name),
                      R"(,"ts":)", micros, ",", rest, "}");
}

}  // namespace

MemoryTimeline::MemoryTimeline(std::ostream& out) : out_(out) {
  out_ << R"({"traceEvents":[)" << '\n'
       << R"({"pid":1,"ph":"M","name":"process_name","args":{"name":"memory log"}})";
}

void MemoryTimeline::Add(const MemoryEvent& event, const MemoryLedger::Effect& effect) {
  ++events_;
  const int64_t next = std::min(micros_, INT64_MAX - 1) + 1;
  micros_ = event.time_micros() > 0 ? std::max(micros_, effect.micros) : next;
  if (event.has_step()) {
    WriteTraceEvent(out_, "i", event.step().handle(), micros_,
                    absl::StrCat(R"("s":"p","args":{"step_id":)", event.step().step_id(), "}"));
  } else if (event.has_dropped()) {
    WriteTraceEvent(out_, "i", "events dropped", micros_,
                    absl::StrCat(R"("s":"p","args":{"count":)", event.dropped(), "}"));
  }
  if (effect.allocator != nullptr) {
    WriteTraceEvent(out_, "C", *effect.allocator, micros_,
                    absl::StrCat(R"("args":{"bytes":)", effect.level.bytes, R"(,"deferred bytes":)",
                                 effect.level.deferred_bytes, "}"));
  }
  if (effect.deferred_since && event.time_micros() > 0) {
    const std::string slice = absl::StrCat(
        R"("cat":"deferred","id":)", events_, R"(,"args":{"bytes":)", effect.freed_bytes,
        R"(,"operation":)", JsonString(event.raw_deallocation().operation()), "}");
    WriteTraceEvent(out_, "b", "deferred free", *effect.deferred_since, slice);
    WriteTraceEvent(out_, "e", "deferred free", micros_, slice);
  }
}

void MemoryTimeline::Finish() { out_ << "\n]}\n"; }

}  // namespace stepwell::formats
