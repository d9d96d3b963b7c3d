#include "server/job/left_behind.h"

#include <spdlog/spdlog.h>

#include <cstdint>

#include "base/text.h"
#include "proto/lateness.h"

namespace stepwell::server {

void WarnIfLeftBehind(const std::string& model, const Coordinator& coordinator,
                      const std::string& worker) {
  const uint64_t pushes = coordinator.TurnedAwayInARow(worker);
  uint64_t due = kLatePushesToBeLeftBehind;
  while (due < pushes) due *= 10;
  if (pushes != due) return;
  spdlog::warn(
      "the last {} pushes of worker {} to model {} came too late to count; raise the mode's {}, or "
      "give that worker less to do",
      pushes, Quoted(worker), Quoted(model),
      coordinator.roster().mode().has_elastic() ? "grace" : "max_staleness");
}

}  // namespace stepwell::server
