#include <algorithm>

#include "absl/time/clock.h"
#include "server/memlog/memory_log.h"
#include "server/rpc/calls.h"
#include "stepwell/memlog/v1/service.pb.h"

namespace stepwell::server {
namespace {

constexpr absl::Duration kGatherEventsFor = absl::Milliseconds(50);
constexpr absl::Duration kLongestSilence = absl::Seconds(1);
constexpr size_t kEventsInResponse = 512;

absl::Status WatchMemory(FrameStream& stream, MemoryLog& log) {
  RETURN_IF_ERROR(stream.caller().Claim(""));  // The events name every model.
  memlog::v1::WatchRequest request;
  RETURN_IF_ERROR(stream.Read(request).status());
  ASSIGN_OR_RETURN(const MemoryLog::Watch watch, log.StartWatch());

  for (absl::Time last_sign = absl::InfinitePast();;) {
    if (absl::Now() > last_sign + kLongestSilence) {
      RETURN_IF_ERROR(stream.Write(memlog::v1::WatchResponse()));
      last_sign = absl::Now();
    }
    const std::vector<MemoryEventRef> events = watch->Take(kGatherEventsFor);
    RETURN_IF_ERROR(stream.CheckOpen());
    for (size_t first = 0; first < events.size(); first += kEventsInResponse) {
      memlog::v1::WatchResponse response;
      const size_t end = std::min(events.size(), first + kEventsInResponse);
      for (size_t index = first; index < end; ++index) *response.add_events() = *events[index];
      RETURN_IF_ERROR(stream.Write(response));
    }
  }
}

}  // namespace

void AddMemoryLogCalls(Service& service, const ModelOptions& options) {
  // The models know it only as an observer.
  auto* log = dynamic_cast<MemoryLog*>(options.memory_observer);
  if (log == nullptr) return;
  service.AddStream({"/stepwell.memlog.v1.MemoryLog/", "Watch", Access::kAdmin},
                    [log](FrameStream& stream) { return WatchMemory(stream, *log); });
}

}  // namespace stepwell::server
