#include "client/cli/memlog.h"

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <optional>
#include <system_error>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cli/memlog_report.h"
#include "client/cpp/connection.h"
#include "formats/memory_timeline.h"
#include "stepwell/memlog/v1/service.pb.h"

namespace stepwell::cli {
namespace {

absl::Status CannotOpen(const std::string& path) {
  const std::string reason = std::generic_category().message(errno);
  return Unavailable("cannot open ", Quoted(path), ": ", reason);
}

}  // namespace

Output ReportMemoryLog(const MemlogArguments& arguments) {
  std::ifstream file;
  if (arguments.file != "-") {
    file.open(arguments.file, std::ios::binary);
    if (!file) return CannotOpen(arguments.file);
  }
  if (std::error_code ignored;
      std::filesystem::equivalent(arguments.timeline, arguments.file, ignored)) {
    return InvalidArgument("--timeline would overwrite the log; name another file");
  }
  std::ofstream trace;
  absl::Status opened;
  std::optional<formats::MemoryTimeline> timeline;
  formats::MemoryLedger ledger;
  const auto damage = formats::ReadMemoryLog(
      file.is_open() ? file : std::cin, [&](const formats::MemoryEvent& event) {
        const formats::MemoryLedger::Effect effect = ledger.Add(event);
        // Not until the input has proved to be a log, or swapping the two names would destroy one.
        if (!timeline && !arguments.timeline.empty()) {
          trace.open(arguments.timeline, std::ios::binary);
          if (!trace) opened = CannotOpen(arguments.timeline);
          timeline.emplace(trace);
        }
        if (timeline) timeline->Add(event, effect);
      });
  RETURN_IF_ERROR(Annotate(damage.status(), Quoted(arguments.file), " is not a memory log"));
  if (!timeline && !arguments.timeline.empty()) {
    return InvalidArgument(Quoted(arguments.file), " has no events to make a timeline of");
  }
  RETURN_IF_ERROR(opened);
  if (timeline) {
    timeline->Finish();
    trace.close();
    if (!trace) return Unavailable("cannot write all of ", Quoted(arguments.timeline));
  }
  if (damage->places > 0 && !arguments.skip_damage) {
    return StateLost(Quoted(arguments.file), " is damaged at ", damage->first,
                     "; give --skip-damage for a report of what can be read");
  }
  return (arguments.json ? MemoryJson : MemoryReport)(ledger.Summarize(), *damage);
}

Output FollowMemoryLog(const std::string& address, const ConnectOptions& options,
                       const MemlogArguments& arguments) {
  ASSIGN_OR_RETURN(const auto connection, Connection::Open(address, options));
  const auto call = connection->Start("/stepwell.memlog.v1.MemoryLog/Watch", Routes::kEntry);
  memlog::v1::WatchResponse response;
  const auto explain = [&](const absl::Status& status) {
    return absl::IsDeadlineExceeded(status) ? Timeout("the server at ", address, " is silent")
                                            : status;
  };
  const absl::Time patience = connection->StartWait().deadline;
  RETURN_IF_ERROR(explain(call->WriteLast(memlog::v1::WatchRequest(), patience)));
  RETURN_IF_ERROR(explain(call->Read(response, patience)));
  std::cerr << "following the memory of " << address << '\n';

  const absl::Time end = absl::Now() + absl::Seconds(arguments.seconds);
  while (std::cout && absl::Now() < end) {
    const absl::Status status =
        call->Read(response, std::min(end, connection->StartWait().deadline));
    if (absl::IsDeadlineExceeded(status) && absl::Now() >= end) break;
    RETURN_IF_ERROR(explain(status));
    std::string lines;
    for (const formats::MemoryEvent& event : response.events()) {
      formats::AppendMemoryEvent(event, formats::MemoryFormat::kLines, lines);
    }
    std::cout << lines << std::flush;
  }
  return "";
}

}  // namespace stepwell::cli
