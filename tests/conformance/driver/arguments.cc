#include "tests/conformance/driver/arguments.h"

#include <optional>
#include <span>
#include <stdexcept>
#include <string>

#include "absl/strings/escaping.h"

namespace stepwell::conformance {
namespace {

template <typename T>
void Take(const Json& from, const char* key, T& field) {
  if (from.contains(key)) from.at(key).get_to(field);
}

template <typename T>
void Take(const Json& from, const char* key, std::optional<T>& field) {
  if (from.contains(key)) field = from.at(key).get<T>();
}

void Take(const Json& from, const char* key, Rate& field) {
  if (from.contains(key)) field = from.at(key).get<double>();
}

void Take(const Json& from, const char* key, absl::Duration& field) {
  if (from.contains(key)) field = absl::Seconds(from.at(key).get<double>());
}

void Take(const Json& from, const char* key, Muon::AdjustLr& field) {
  const Json name = from.value(key, Json());
  if (name == "match_rms_adamw") field = Muon::AdjustLr::kMatchRmsAdamW;
  if (name == "spectral_unclamped") field = Muon::AdjustLr::kSpectralUnclamped;
}

// An optimizer, a mode or a schedule.
template <typename Rule>
Rule ToRule(const Json& from) {
  Rule rule;
#define STEPWELL_OPTION(name) \
  if constexpr (requires { rule.name; }) Take(from, #name, rule.name)
  STEPWELL_OPTION(adjust_lr_fn);
  STEPWELL_OPTION(alpha);
  STEPWELL_OPTION(amsgrad);
  STEPWELL_OPTION(beta);
  STEPWELL_OPTION(beta2_decay);
  STEPWELL_OPTION(betas);
  STEPWELL_OPTION(cautious);
  STEPWELL_OPTION(centered);
  STEPWELL_OPTION(d);
  STEPWELL_OPTION(dampening);
  STEPWELL_OPTION(decoupled_weight_decay);
  STEPWELL_OPTION(end_factor);
  STEPWELL_OPTION(eps);
  STEPWELL_OPTION(etas);
  STEPWELL_OPTION(factor);
  STEPWELL_OPTION(gamma);
  STEPWELL_OPTION(grace);
  STEPWELL_OPTION(initial_accumulator_value);
  STEPWELL_OPTION(l1);
  STEPWELL_OPTION(l2);
  STEPWELL_OPTION(lambd);
  STEPWELL_OPTION(lease);
  STEPWELL_OPTION(lr);
  STEPWELL_OPTION(lr_decay);
  STEPWELL_OPTION(max_ahead);
  STEPWELL_OPTION(max_staleness);
  STEPWELL_OPTION(maximize);
  STEPWELL_OPTION(milestones);
  STEPWELL_OPTION(min_workers);
  STEPWELL_OPTION(model_size);
  STEPWELL_OPTION(momentum);
  STEPWELL_OPTION(momentum_decay);
  STEPWELL_OPTION(nesterov);
  STEPWELL_OPTION(no_prox);
  STEPWELL_OPTION(ns_coefficients);
  STEPWELL_OPTION(ns_steps);
  STEPWELL_OPTION(pushes_per_step);
  STEPWELL_OPTION(relative_step);
  STEPWELL_OPTION(rho);
  STEPWELL_OPTION(scale_parameter);
  STEPWELL_OPTION(sgd_momentum);
  STEPWELL_OPTION(square_eps);
  STEPWELL_OPTION(staleness_exponent);
  STEPWELL_OPTION(start_factor);
  STEPWELL_OPTION(step_size);
  STEPWELL_OPTION(step_sizes);
  STEPWELL_OPTION(steps);
  STEPWELL_OPTION(t0);
  STEPWELL_OPTION(use_trust_ratio);
  STEPWELL_OPTION(warmup);
  STEPWELL_OPTION(warmup_steps);
  STEPWELL_OPTION(weight_decay);
#undef STEPWELL_OPTION
  return rule;
}

Optimizer ToOptimizer(const Json& from) {
  const std::string kind = from.at("kind");
  if (kind == "SGD") return ToRule<SGD>(from);
  if (kind == "Adam") return ToRule<Adam>(from);
  if (kind == "AdamW") return ToRule<AdamW>(from);
  if (kind == "Adagrad") return ToRule<Adagrad>(from);
  if (kind == "RMSprop") return ToRule<RMSprop>(from);
  if (kind == "RowwiseAdagrad") return ToRule<RowwiseAdagrad>(from);
  if (kind == "FTRL") return ToRule<FTRL>(from);
  if (kind == "Lion") return ToRule<Lion>(from);
  if (kind == "Adadelta") return ToRule<Adadelta>(from);
  if (kind == "Adamax") return ToRule<Adamax>(from);
  if (kind == "RAdam") return ToRule<RAdam>(from);
  if (kind == "NAdam") return ToRule<NAdam>(from);
  if (kind == "ASGD") return ToRule<ASGD>(from);
  if (kind == "Rprop") return ToRule<Rprop>(from);
  if (kind == "Adan") return ToRule<Adan>(from);
  if (kind == "LAMB") return ToRule<LAMB>(from);
  if (kind == "Adafactor") return ToRule<Adafactor>(from);
  if (kind == "Muon") return ToRule<Muon>(from);
  throw std::invalid_argument("no such optimizer: " + kind);
}

Mode ToMode(const Json& from) {
  const std::string kind = from.at("kind");
  if (kind == "Elastic") return ToRule<Elastic>(from);
  if (kind == "Async") return ToRule<Async>(from);
  throw std::invalid_argument("no such mode: " + kind);
}

Schedule ToSchedule(const Json& from) {
  const std::string kind = from.at("kind");
  if (kind == "ConstantLR") return ToRule<ConstantLR>(from);
  if (kind == "LinearLR") return ToRule<LinearLR>(from);
  if (kind == "CosineLR") return ToRule<CosineLR>(from);
  if (kind == "ExponentialLR") return ToRule<ExponentialLR>(from);
  if (kind == "StepLR") return ToRule<StepLR>(from);
  if (kind == "NoamLR") return ToRule<NoamLR>(from);
  if (kind != "SequentialLR") throw std::invalid_argument("no such schedule: " + kind);
  auto sequence = ToRule<SequentialLR>(from);
  for (const Json& each : from.at("schedules")) sequence.schedules.push_back(ToSchedule(each));
  return sequence;
}

std::vector<Group> GroupsOf(const Json& request) {
  std::vector<Group> groups;
  for (const Json& group : request.value("groups", Json::array())) {
    groups.push_back({group.at("params"), ToOptimizer(group.at("optimizer"))});
  }
  return groups;
}

DeviceKind ToDevice(const Json& from) {
  return from == "disk" ? DeviceKind::kDisk : DeviceKind::kCpu;
}

Table ToTable(const Json& from) {
  Table table{.dim = from.at("dim")};
  if (from.contains("optimizer")) table.optimizer = ToOptimizer(from.at("optimizer"));
  if (from.contains("device")) table.device = ToDevice(from.at("device"));
  if (const Json init = from.value("init", Json::object()); init.is_null()) {
    table.init.reset();
  } else if (!init.empty()) {
    table.init = Normal{.std = init.at("std"), .seed = init.at("seed")};
  }
  Take(from, "admit_after", table.admit_after);
  Take(from, "expire_after", table.expire_after);
  Take(from, "cache_bytes", table.cache_bytes);
  Take(from, "max_rows", table.max_rows);
  if (from.value("dtype", "f32") != "f32") {
    table.dtype = from.at("dtype") == "f16" ? RowType::kF16 : RowType::kBF16;
  }
  return table;
}

Clip ToClip(const Json& from) {
  if (from.contains("limit")) return ClipValue{from.at("limit")};
  return ClipNorm{from.at("max_norm"), from.value("per_tensor", false)};
}

Wire WireOf(const Json& request) {
  const std::string wire = request.value("wire", "f32");
  if (wire == "bf16") return Wire::kBF16;
  if (wire == "int8") return Wire::kInt8;
  return wire == "f16" ? Wire::kF16 : Wire::kF32;
}

template <typename T>
std::vector<T> Decode(const std::string& base64) {
  std::string bytes;
  if (!absl::Base64Unescape(base64, &bytes)) throw std::invalid_argument("bad base64");
  std::vector<T> values(bytes.size() / sizeof(T));
  bytes.copy(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return values;
}

}  // namespace

Values Arguments::Keep(const Json& tensor) {
  if (tensor.contains("i64")) {
    return std::span<const int64_t>(ints_.emplace_back(Decode<int64_t>(tensor.at("i64"))));
  }
  return std::span<const float>(floats_.emplace_back(Decode<float>(tensor.at("f32"))));
}

std::vector<Tensor> Arguments::Tensors(const char* key) {
  std::vector<Tensor> tensors;
  for (const Json& tensor : request_.value(key, Json::array())) {
    tensors.push_back({tensor.at("name"), tensor.at("shape"), Keep(tensor)});
  }
  return tensors;
}

std::vector<NamedValues> Arguments::Flat(const char* key) {
  std::vector<NamedValues> flat;
  for (const Tensor& tensor : Tensors(key)) flat.push_back({tensor.name, tensor.values});
  return flat;
}

std::vector<NamedValues> Arguments::Gradients() {
  std::vector<NamedValues> gradients = Flat("grads");
  for (const Json& rows : request_.value("rows", Json::array())) {
    const auto ints = [&](const char* key) {
      return std::get<std::span<const int64_t>>(Keep(rows.at(key)));
    };
    const auto floats = [&](const char* key) {
      return std::get<std::span<const float>>(Keep(rows.at(key)));
    };
    Rows given{ints("ids"), floats("grads")};
    if (rows.contains("offsets")) given.offsets = ints("offsets");
    if (rows.contains("weights")) given.weights = floats("weights");
    gradients.push_back({rows.at("name"), given});
  }
  return gradients;
}

std::vector<NamedIds> Arguments::Ids(const char* key) {
  std::vector<NamedIds> named;
  for (const Tensor& ids : Tensors(key))
    named.push_back({ids.name, std::get<std::span<const int64_t>>(ids.values)});
  return named;
}

std::span<const int64_t> Arguments::Ints(const char* key) {
  return std::get<std::span<const int64_t>>(Keep(request_.at(key)));
}

std::span<const float> Arguments::Floats(const char* key) {
  return std::get<std::span<const float>>(Keep(request_.at(key)));
}

RowRecords Arguments::Records() {
  const auto copy = [](auto elements) { return std::vector(elements.begin(), elements.end()); };
  RowRecords records{
      .ids = copy(Ints("ids")), .values = copy(Floats("values")), .steps = copy(Ints("steps"))};
  for (const Tensor& slot : Tensors("state")) {
    records.state[slot.name] = copy(std::get<std::span<const float>>(slot.values));
  }
  return records;
}

Tables Arguments::NewTables() const {
  Tables tables;
  const Json given = request_.value("tables", Json::object());
  for (const auto& [name, table] : given.items()) tables.emplace_back(name, ToTable(table));
  return tables;
}

TableChanges Arguments::Changes() const {
  TableChanges changes;
  const auto take = [&](const char* key, std::optional<uint64_t>& value, bool& remove) {
    remove = request_.contains(key) && request_.at(key).is_null();
    if (!remove) Take(request_, key, value);
  };
  Take(request_, "admit_after", changes.admit_after);
  take("expire_after", changes.expire_after, changes.remove_expire_after);
  take("cache_bytes", changes.cache_bytes, changes.remove_cache_bytes);
  take("max_rows", changes.max_rows, changes.remove_max_rows);
  if (request_.contains("device")) changes.device = ToDevice(request_.at("device"));
  return changes;
}

ConnectOptions Arguments::ForConnect() const {
  return {.timeout = absl::Seconds(request_.at("timeout").get<double>()),
          .connect_timeout = absl::Seconds(request_.at("connect_timeout").get<double>()),
          .transport = request_.at("transport") == "tcp" ? Transport::kTcp : Transport::kAuto,
          .insecure = request_.value("insecure", false)};
}

OpenOptions Arguments::ForOpen() {
  const Json removed = request_.value("remove", Json::array());
  const auto removes = [&](const char* part) { return std::ranges::count(removed, part) > 0; };
  OpenOptions options{
      .groups = GroupsOf(request_), .buffers = Tensors("buffers"), .wire = WireOf(request_)};
  if (request_.contains("optimizer")) options.optimizer = ToOptimizer(request_.at("optimizer"));
  if (request_.contains("clip")) options.clip = ToClip(request_.at("clip"));
  if (request_.contains("workers")) options.mode = Sync{request_.at("workers")};
  if (request_.contains("mode")) options.mode = ToMode(request_.at("mode"));
  if (request_.contains("schedule")) options.schedule = ToSchedule(request_.at("schedule"));
  if (request_.contains("device")) options.device = ToDevice(request_.at("device"));
  options.tables = NewTables();
  Take(request_, "worker", options.worker);
  Take(request_, "run_id", options.run_id);
  Take(request_, "takeover", options.takeover);
  options.remove_groups = removes("groups");
  options.remove_clip = removes("clip");
  options.remove_schedule = removes("schedule");
  return options;
}

StepOptions Arguments::ForStep() {
  StepOptions options{
      .groups = GroupsOf(request_), .buffers = Flat("buffers"), .values = Flat("set")};
  Take(request_, "lr", options.lr);
  Take(request_, "weight", options.weight);
  Take(request_, "cursor", options.cursor);
  Take(request_, "scalars", options.scalars);
  return options;
}

SkipOptions Arguments::ForSkip() const {
  SkipOptions options;
  Take(request_, "cursor", options.cursor);
  return options;
}

ReadOptions Arguments::ForRead() const {
  ReadOptions options{.wire = WireOf(request_)};
  Take(request_, "wait", options.wait);
  Take(request_, "checkpoint", options.checkpoint);
  return options;
}

PullOptions Arguments::ForPull() const {
  PullOptions options;
  Take(request_, "after", options.after);
  return options;
}

ScanOptions Arguments::ForScan() const {
  ScanOptions options;
  Take(request_, "since", options.since);
  Take(request_, "generation", options.generation);
  return options;
}

}  // namespace stepwell::conformance
