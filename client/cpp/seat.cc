#include "client/cpp/seat.h"

#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <memory>
#include <utility>

#include "absl/strings/numbers.h"
#include "base/errors.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/messages.h"
#include "client/cpp/outgoing.h"
#include "client/cpp/pacing_messages.h"
#include "client/cpp/table_messages.h"

namespace stepwell {
inline namespace client {
namespace {

absl::StatusOr<Mode> ChooseMode(const OpenOptions& options) {
  if (options.mode) return *options.mode;
  const std::string world_size = EnvironmentOr("WORLD_SIZE", "1");
  Sync sync;
  if (!absl::SimpleAtoi(world_size, &sync.workers) || sync.workers == 0) {
    return InvalidArgument("WORLD_SIZE is ", Quoted(world_size),
                           "; set it to the number of workers, or give a mode");
  }
  return Mode(sync);
}

// All of the request but its tensors.
absl::StatusOr<v1::OpenRequest> NewRequest(const std::string& model, const OpenOptions& options) {
  ASSIGN_OR_RETURN(const Mode mode, ChooseMode(options));
  if (options.worker.empty() && !std::holds_alternative<Sync>(mode)) {
    return InvalidArgument("Elastic and Async need a worker name; give each worker its own");
  }
  const std::string worker = options.worker.empty() ? EnvironmentOr("RANK", "0") : options.worker;
  RETURN_IF_ERROR(CheckName("model", model));
  RETURN_IF_ERROR(CheckName("worker", worker));
  RETURN_IF_ERROR(CheckName("run", options.run_id));

  v1::OpenRequest request;
  request.set_model(model);
  request.set_worker(worker);
  request.set_run_id(options.run_id);
  request.set_process(ProcessId());
  request.set_takeover(options.takeover);
  request.set_remove_groups(options.remove_groups);
  request.set_remove_clip(options.remove_clip);
  request.set_remove_schedule(options.remove_schedule);
  request.set_mode_is_default(!options.mode);
  if (options.mode || options.worker.empty() || !EnvironmentOr("WORLD_SIZE", "").empty()) {
    ASSIGN_OR_RETURN(*request.mutable_mode(), ToMessage(mode));
  }
  ASSIGN_OR_RETURN(v1::Hyperparameters given, HyperparametersOf(options));
  if (given.ByteSizeLong() > 0) *request.mutable_hyperparameters() = std::move(given);
  for (const auto& [name, table] : options.tables) {
    ASSIGN_OR_RETURN(v1::TableChange change, ChangeOnOpening(name, table, options.device));
    if (change.has_admit_after() || change.has_expire_after() || change.has_cache_bytes() ||
        change.has_max_rows() || change.has_device()) {
      *request.add_table_changes() = std::move(change);
    }
  }
  return request;
}

absl::Status TryOpen(Call& call, const v1::OpenRequest& request, std::span<const Outgoing> values,
                     v1::OpenResponse& response, Wait& wait) {
  RETURN_IF_ERROR(call.Write(request, wait.deadline));
  bool sent_values = false;
  do {
    RETURN_IF_ERROR(call.Read(response, wait.deadline));
    wait.reason = response.waiting().reason();
    if (response.waiting().wants_answer()) {
      RETURN_IF_ERROR(call.Write(v1::OpenRequest(), wait.deadline));
    }
    if (!response.send_values()) continue;
    if (std::exchange(sent_values, true)) return BrokenProtocol("it asked for the values twice");
    v1::OpenRequest frame;
    RETURN_IF_ERROR(WriteLeadingFrames(values, frame, call, wait.deadline));
    RETURN_IF_ERROR(call.WriteLast(frame, wait.deadline));
  } while (!response.has_opened());
  call.AwaitEnd(wait.deadline);
  return absl::OkStatus();
}

}  // namespace

std::string EnvironmentOr(const char* variable, const char* otherwise) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

uint64_t ProcessId() {
  static const uint64_t kDrawn = RandomId();
  return (kDrawn ^ (static_cast<uint64_t>(getpid()) << 1)) | 1;  // A forked child gets its own.
}

absl::StatusOr<v1::OpenResponse::Opened> TakeSeat(const Connection& connection,
                                                  const std::string& model,
                                                  const std::vector<Tensor>& params,
                                                  const OpenOptions& options, Wait& wait) {
  ASSIGN_OR_RETURN(v1::OpenRequest request, NewRequest(model, options));
  const auto values = ListNewTensors(params, options.buffers, options.tables, options.device,
                                     *request.mutable_tensors());
  RETURN_IF_ERROR(Annotate(values.status(), "worker ", Quoted(request.worker())));

  v1::OpenResponse response;
  RETURN_IF_ERROR(connection.Retry(wait, [&] {
    request.set_count(std::chrono::steady_clock::now().time_since_epoch().count());
    return TryOpen(*connection.Start("Open"), request, *values, response, wait);
  }));
  return std::move(*response.mutable_opened());
}

}  // namespace client
}  // namespace stepwell
