#include "client/cpp/seat.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/messages.h"
#include "client/cpp/outgoing.h"
#include "client/cpp/pacing_messages.h"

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
  ASSIGN_OR_RETURN(*request.mutable_mode(), ToMessage(mode));
  std::vector<Group> groups = options.groups;
  for (const auto& [name, table] : options.tables) {
    if (table.optimizer) groups.push_back({{name}, *table.optimizer});
  }
  std::optional<Optimizer> optimizer = options.optimizer;
  // The first table's stands in for the model's.
  if (!optimizer && options.groups.empty() && !groups.empty()) optimizer = groups.front().optimizer;
  if (optimizer) {
    ASSIGN_OR_RETURN(*request.mutable_hyperparameters(),
                     ToMessage(*optimizer, groups, options.clip));
    if (options.schedule) {
      *request.mutable_hyperparameters()->mutable_schedule() = ToMessage(*options.schedule);
    }
  } else if (options.schedule) {
    return InvalidArgument("a schedule is set along with the optimizer; give it too");
  } else if (!options.groups.empty() || options.clip) {
    return InvalidArgument("groups and clipping are set along with the optimizer; give it too");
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
    if (!response.send_values()) continue;
    if (std::exchange(sent_values, true)) return BrokenProtocol("it asked for the values twice");
    v1::OpenRequest frame;
    RETURN_IF_ERROR(WriteLeadingFrames(values, frame, call, wait.deadline));
    RETURN_IF_ERROR(call.WriteLast(frame, wait.deadline));
  } while (!response.has_opened());
  call.AwaitEnd(wait.deadline);
  return absl::OkStatus();
}

// A stand-in is no optimizer for what lacks one of its own.
absl::Status CheckAllHaveOptimizers(const std::vector<Tensor>& params, const Tables& tables) {
  const auto lacking =
      std::ranges::find_if(tables, [](const auto& named) { return !named.second.optimizer; });
  if (params.empty() && lacking == tables.end()) return absl::OkStatus();
  return InvalidArgument(Quoted(params.empty() ? lacking->first : params.front().name),
                         " has no optimizer; give the model one");
}

absl::StatusOr<bool> HasOptimizer(const Connection& connection, const std::string& model,
                                  const Wait& wait) {
  v1::GetStatusRequest request;
  request.set_model(model);
  v1::GetStatusResponse status;
  const absl::Status asked = connection.Ask("GetStatus", request, status, wait);
  if (absl::IsNotFound(asked)) return false;
  RETURN_IF_ERROR(asked);
  return !status.models().empty() && status.models(0).optimizer() != "none";
}

// `kept`, with the groups of `given`, and its clipping and schedule if it has them.
v1::Hyperparameters WithGroupsOf(const v1::Hyperparameters& given,
                                 const v1::Hyperparameters& kept) {
  v1::Hyperparameters merged = kept;
  merged.clear_groups();
  std::set<std::string> regrouped;
  for (const v1::Group& group : given.groups())
    regrouped.insert(group.params().begin(), group.params().end());
  for (v1::Group group : kept.groups()) {
    auto& names = *group.mutable_params();
    names.erase(std::remove_if(names.begin(), names.end(),
                               [&](const std::string& name) { return regrouped.contains(name); }),
                names.end());
    if (!names.empty()) *merged.add_groups() = std::move(group);
  }
  merged.mutable_groups()->MergeFrom(given.groups());
  if (given.has_clip()) *merged.mutable_clip() = given.clip();
  if (given.has_schedule()) *merged.mutable_schedule() = given.schedule();
  return merged;
}

}  // namespace

std::string EnvironmentOr(const char* variable, const char* otherwise) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

absl::StatusOr<v1::OpenResponse::Opened> TakeSeat(const Connection& connection,
                                                  const std::string& model,
                                                  const std::vector<Tensor>& params,
                                                  const OpenOptions& options, Wait& wait) {
  ASSIGN_OR_RETURN(v1::OpenRequest request, NewRequest(model, options));
  const auto values = ListNewTensors(params, options.buffers, options.tables, options.device,
                                     *request.mutable_tensors());
  RETURN_IF_ERROR(Annotate(values.status(), "worker ", Quoted(request.worker())));

  const auto open = [&]() -> absl::StatusOr<v1::OpenResponse::Opened> {
    v1::OpenResponse response;
    RETURN_IF_ERROR(connection.Retry(wait, [&] {
      return TryOpen(*connection.Start("Open"), request, *values, response, wait);
    }));
    return std::move(*response.mutable_opened());
  };
  if (options.optimizer || !request.has_hyperparameters()) return open();

  // Only tables have optimizers, and the stand-in must not replace one that the model has.
  ASSIGN_OR_RETURN(const bool has_optimizer, HasOptimizer(connection, model, wait));
  if (!has_optimizer) {
    RETURN_IF_ERROR(CheckAllHaveOptimizers(params, options.tables));
    return open();
  }
  const v1::Hyperparameters given = request.hyperparameters();
  request.clear_hyperparameters();
  ASSIGN_OR_RETURN(v1::OpenResponse::Opened seat, open());
  *request.mutable_hyperparameters() = WithGroupsOf(given, seat.hyperparameters());
  if (request.hyperparameters().SerializeAsString() == seat.hyperparameters().SerializeAsString())
    return seat;
  return open();
}

}  // namespace client
}  // namespace stepwell
