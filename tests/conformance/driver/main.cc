// Lets the conformance suite drive the C++ client. tests/conformance/drivers.py has the protocol.

#include <cstdint>
#include <iostream>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/escaping.h"
#include "stepwell/client.h"
#include "tests/conformance/driver/arguments.h"

namespace stepwell::conformance {
namespace {

std::string ErrorName(absl::StatusCode code) {
  using enum absl::StatusCode;
  switch (code) {
    case kInvalidArgument:
      return "InvalidArgument";
    case kOutOfRange:
      return "NonFinite";
    case kNotFound:
      return "NotFound";
    case kAlreadyExists:
      return "AlreadyExists";
    case kResourceExhausted:
      return "ResourceExhausted";
    case kUnavailable:
      return "Unavailable";
    case kDeadlineExceeded:
      return "Timeout";
    case kFailedPrecondition:
      return "Fenced";
    case kAborted:
      return "RolledBack";
    case kDataLoss:
      return "StateLost";
    default:
      return "Error";
  }
}

template <typename T>
Json OrNull(const std::optional<T>& value) {
  return value.has_value() ? Json(*value) : Json(nullptr);
}

Json ToJson(const Sync& mode) { return {{"kind", "Sync"}, {"workers", mode.workers}}; }

Json ToJson(const Elastic& mode) {
  return {{"kind", "Elastic"},
          {"min_workers", mode.min_workers},
          {"grace", absl::ToDoubleSeconds(mode.grace)},
          {"lease", absl::ToDoubleSeconds(mode.lease)}};
}

Json ToJson(const Async& mode) {
  return {{"kind", "Async"},
          {"max_staleness", OrNull(mode.max_staleness)},
          {"max_ahead", OrNull(mode.max_ahead)},
          {"pushes_per_step", mode.pushes_per_step},
          {"staleness_exponent", mode.staleness_exponent},
          {"lease", absl::ToDoubleSeconds(mode.lease)}};
}

Json ToJson(const Reply& reply) {
  return {{"global_step", reply.global_step},   {"applied", reply.applied},
          {"contributors", reply.contributors}, {"staleness", reply.staleness},
          {"grad_norm", reply.grad_norm},       {"scalars", reply.scalars},
          {"lr_scale", OrNull(reply.lr_scale)}, {"vetoed", reply.vetoed}};
}

Json ToJson(const CheckpointInfo& checkpoint) {
  return {{"name", checkpoint.name}, {"global_step", checkpoint.global_step}};
}

Json ToJson(const std::vector<CheckpointInfo>& checkpoints) {
  Json list = Json::array();
  for (const CheckpointInfo& checkpoint : checkpoints) list.push_back(ToJson(checkpoint));
  return list;
}

Json ToJson(const Restored& restored) {
  return {{"generation", restored.generation},
          {"global_step", restored.global_step},
          {"saved_as", restored.saved_as}};
}

Json ToJson(const std::vector<std::string>& names) { return names; }

Json ToJson(const TableStatus& table) {
  const char* const narrow = table.dtype == RowType::kF16 ? "f16" : "bf16";
  return {{"dim", table.dim},
          {"device", table.device == DeviceKind::kDisk ? "disk" : "cpu"},
          {"rows", table.rows},
          {"dtype", table.dtype == RowType::kF32 ? "f32" : narrow},
          {"max_rows", OrNull(table.max_rows)},
          {"admit_after", table.admit_after},
          {"expire_after", OrNull(table.expire_after)},
          {"earliest_since", table.earliest_since},
          {"evictions", table.evictions}};
}

Json ToJson(const ServerStatus& server) {
  const ModelStatus& model = server.models.at(0);
  Json workers = Json::array();
  for (const WorkerStatus& worker : model.workers) {
    workers.push_back({{"name", worker.name},
                       {"pushed", worker.pushed},
                       {"finished", worker.finished},
                       {"lapsed", worker.lapsed},
                       {"global_step", worker.global_step}});
  }
  Json tables = Json::object();
  for (const TableStatus& table : model.tables) tables[table.name] = ToJson(table);
  const Json mode = std::visit([](const auto& kind) { return ToJson(kind); }, model.mode);
  return {{"global_step", model.global_step},
          {"run_id", model.run_id},
          {"optimizer", model.optimizer},
          {"parameters", model.parameters},
          {"waiting_for", model.waiting_for},
          {"workers", workers},
          {"tables", tables},
          {"mode", mode}};
}

template <typename T>
std::string Encode(std::span<const T> values) {
  return absl::Base64Escape({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
}

Json TensorToJson(const std::string& name, const Shape& shape, const Values& values) {
  const char* type = std::holds_alternative<std::span<const int64_t>>(values) ? "i64" : "f32";
  const std::string base64 = std::visit([](auto span) { return Encode(span); }, values);
  return {{"name", name}, {"shape", shape}, {type, base64}};
}

template <typename T>
Json ToJson(const std::vector<T>& flat, const std::string& name = "") {
  return TensorToJson(name, {flat.size()}, std::span(flat));
}

Json ToJson(const NamedFloats& named) {
  Json list = Json::array();
  for (const auto& [name, flat] : named) list.push_back(ToJson(flat, name));
  return list;
}

Json ToJson(const RowRecords& records) {
  return {{"ids", ToJson(records.ids)},
          {"values", ToJson(records.values)},
          {"state", ToJson(records.state)},
          {"steps", ToJson(records.steps)}};
}

// What models and readers have in common.
template <typename View>
Json ViewToJson(const View& view) {
  Json state = {{"global_step", view.global_step()}, {"generation", view.generation()}};
  const auto list = [&](const char* key, const auto& tensors) {
    state[key] = Json::array();
    for (const auto& [name, values] : tensors) {
      state[key].push_back(TensorToJson(name, view.shapes().at(name), values));
    }
  };
  list("params", view.params());
  list("buffers", view.buffers());
  return state;
}

Json Answer(const absl::Status& status) {
  if (status.ok()) return {{"result", nullptr}};
  std::string error = ErrorName(status.code());
  if (IsDiverged(status)) error = "Diverged";
  if (IsFeedBroken(status)) error = "FeedBroken";
  return {{"error", error}, {"message", std::string(status.message())}};
}

template <typename T>
Json Answer(const absl::StatusOr<T>& result) {
  return result.ok() ? Json{{"result", ToJson(*result)}} : Answer(result.status());
}

Json ScanAll(RowReader& handle, Arguments& args) {
  Json batches = Json::array();
  const auto take = [&](const RowBatch& batch) {
    batches.push_back({{"ids", TensorToJson("", {batch.ids.size()}, batch.ids)},
                       {"values", TensorToJson("", {batch.ids.size(), batch.dim}, batch.values)},
                       {"deleted", TensorToJson("", {batch.deleted.size()}, batch.deleted)},
                       {"global_step", batch.global_step},
                       {"generation", batch.generation}});
    return absl::OkStatus();
  };
  const absl::Status status = handle.Scan(args.table(), take, args.ForScan()).status();
  return status.ok() ? Json{{"result", batches}} : Answer(status);
}

Json ReadTables(RowReader& handle, const std::string& call, Arguments& args) {
  if (call == "lookup") return Answer(handle.Lookup(args.table(), args.Ints("ids")));
  if (call == "lookup_several") return Answer(handle.Lookup(args.Ids("wanted")));
  if (call == "get_rows") return Answer(handle.GetRows(args.table(), args.Ints("ids")));
  if (call == "scan") return ScanAll(handle, args);
  throw std::invalid_argument("this handle cannot " + call);
}

Json UseTables(RowWriter& handle, const std::string& call, Arguments& args) {
  if (call == "load_rows") {
    return Answer(handle.LoadRows(args.table(), args.Ints("ids"), args.Floats("values")));
  }
  if (call == "delete_rows") return Answer(handle.DeleteRows(args.table(), args.Ints("ids")));
  if (call == "put_rows") return Answer(handle.PutRows(args.table(), args.Records()));
  if (call == "alter_table") return Answer(handle.AlterTable(args.table(), args.Changes()));
  if (call == "drop_table") return Answer(handle.DropTable(args.table()));
  return ReadTables(handle, call, args);
}

template <typename T>
Json Hold(absl::StatusOr<T> result, std::optional<T>& handle) {
  if (!result.ok()) return Answer(result.status());
  handle = *std::move(result);
  return Answer(absl::OkStatus());
}

template <typename T>
T& Held(std::optional<T>& handle) {
  if (!handle.has_value()) throw std::logic_error("the call needs a handle that was never made");
  return *handle;
}

// A follower lists no models if the lead is silent for 2 s, as it may be on a busy machine.
absl::StatusOr<ServerStatus> StatusFromLead(const Client& client, const std::string& model) {
  for (int tries_left = 30;; --tries_left) {
    absl::StatusOr<ServerStatus> status = client.Status(model);
    if (!status.ok() || !status->models.empty() || tries_left == 0) return status;
  }
}

class Driver {
 public:
  Json Obey(const Json& request) {
    Arguments args(request);
    const std::string call = request.at("call");
    const std::string model = request.value("model", "");
    const std::string name = request.value("name", "");
    if (call == "connect") {
      return Hold(Client::Connect(request.at("address"), args.ForConnect()), client_);
    }

    const Client& client = Held(client_);
    if (call == "open") {
      return Hold(client.Open(model, args.Tensors("params"), args.ForOpen()), model_);
    }
    if (call == "read") return Hold(client.Read(model, args.ForRead()), reader_);
    if (call == "edit") return Hold(client.Edit(model), editor_);
    if (call == "purge") {
      return Answer(client.Purge(model, {request.value("delete_checkpoints", false)}));
    }
    if (call == "status") return Answer(StatusFromLead(client, model));
    if (call == "checkpoint") return Answer(client.Checkpoint(model, name));
    if (call == "checkpoints") return Answer(client.Checkpoints(model));
    if (call == "restore") return Answer(client.Restore(model, name));
    if (call == "delete_checkpoint") return Answer(client.DeleteCheckpoint(model, name));
    if (call == "delete")
      return Answer(client.Delete(model, {.force = request.value("force", false)}));
    if (call == "drop") {
      model_.reset();
      return Answer(absl::OkStatus());
    }
    if (editor_.has_value()) return UseTables(*editor_, call, args);
    return reader_.has_value() ? ObeyReader(*reader_, call, args)
                               : ObeyModel(Held(model_), call, args);
  }

 private:
  static Json ObeyModel(Model& model, const std::string& call, Arguments& args) {
    if (call == "step") return Answer(model.Step(args.Gradients(), args.ForStep()));
    if (call == "skip") return Answer(model.Skip(args.ForSkip()));
    if (call == "pull") return Answer(model.Pull());
    if (call == "add") {
      return Answer(model.Add(args.Tensors("params"), args.Tensors("buffers"), args.NewTables()));
    }
    if (call == "close") return Answer(model.Close());
    if (call != "view") return UseTables(model, call, args);

    Json state = ViewToJson(model);
    state["cursor"] = OrNull(model.cursor());
    state["resumed"] = model.resumed();
    state["worker"] = model.worker();
    return {{"result", state}};
  }

  static Json ObeyReader(Reader& reader, const std::string& call, Arguments& args) {
    if (call == "pull") return Answer(reader.Pull(args.ForPull()));
    if (call != "view") return ReadTables(reader, call, args);

    Json state = ViewToJson(reader);
    state["finished"] = reader.finished();
    return {{"result", state}};
  }

  std::optional<Client> client_;
  std::optional<Model> model_;
  std::optional<Reader> reader_;
  std::optional<Editor> editor_;
};

}  // namespace
}  // namespace stepwell::conformance

int main() try {
  std::ios::sync_with_stdio(false);
  stepwell::conformance::Driver driver;
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << driver.Obey(stepwell::conformance::Json::parse(line)) << '\n' << std::flush;
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "bad request: " << error.what() << '\n';
  return 2;
}
