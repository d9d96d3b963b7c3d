// Scripts that a server accepts in full. Between them they make every call, in every mode, with
// every optimizer.

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "proto/delta.h"
#include "tests/fuzz/targets/requests.h"

namespace stepwell::fuzz {
namespace {

Piece Say(Kind kind, const std::string& text, uint8_t flags = 0) {
  return PieceOf(RequestOf, kind, flags, text);
}

Piece SayAs(const std::string& worker, Kind kind, const std::string& text, uint8_t flags = 0) {
  return Say(kind, "session { model: 'm' worker: '" + worker + "' } " + text, flags);
}

// Sound as floats of any type, as ids and as int8.
constexpr const char* kSoundData = " data: '1234456778901231345134501234' ";

constexpr const char* kModelTensors = R"(
    tensors { name: 'w' shape: [2, 3] aliases: 'tied' }
    tensors { name: 'mean' shape: 2 role: ROLE_BUFFER }
    tensors { name: 'n' dtype: DTYPE_I64 role: ROLE_BUFFER }
    tensors { name: 't' shape: [0, 2] role: ROLE_TABLE table { init { std: 1 } } })";

std::string EverySlice() {
  return std::string(kSoundData) + R"(slices { index: 3 count: 3 rows {} } slices {}
      slices { index: 1 dtype: DTYPE_BF16 } slices { index: 2 dtype: DTYPE_I64 })";
}

Piece Create(const std::string& options, uint8_t flags = 0) {
  return Say(kOpen, "model: 'm' worker: '0' " + options + kModelTensors + EverySlice(), flags);
}

Piece PushAs(const std::string& worker, const std::string& options = "", uint8_t flags = 0) {
  return SayAs(worker, kStep, EverySlice() + "push { sequence: 1 " + options + " }", flags);
}

Piece LookUp(const std::string& options) {
  return Say(kLookup,
             "model: 'm' last: true slices { name: 't' count: 2 rows { form: FORM_IDS } }" +
                 (kSoundData + options));
}

constexpr const char* kPlainAdam = "hyperparameters { optimizer { adam {} } }";

Input Training(const std::string& optimizer, const std::string& more) {
  return {Create("hyperparameters { optimizer { " + optimizer + " } " + more + " }"),
          PushAs("0", "cursor: 'c' scalars { key: 'loss' value: 1 }"),
          PushAs("0", "weight: 2 held { step: 1 tensors: 4 } encoding { wire: DTYPE_F16 }"),
          LookUp("records: true"), SayAs("0", kClose, "")};
}

Input Checkpointing() {
  const std::string named = "model: 'm' name: 'c' request_id: 1";
  return {Create(kPlainAdam),
          PushAs("0"),
          Say(kCreateCheckpoint, named),
          PushAs("0"),
          {kSnapshot},
          Say(kPull, "model: 'm' checkpoint: 'c' rows: true job: true"),
          LookUp("checkpoint: 'c'"),
          Say(kRestore, named),
          Say(kOpen, "model: 'm' worker: '0'"),
          PushAs("0"),
          Say(kListCheckpoints, "model: 'm'"),
          Say(kDeleteCheckpoint, "model: 'm' name: 'c'"),
          {kCrash},
          Say(kDelete, "model: 'm'")};
}

Input Editing() {
  return {Create(kPlainAdam),
          SayAs("0", kUpload, R"(tensors { name: 'v' shape: 300 } slices {} slices { index: 1 }
              tensors { name: 'v' shape: 300 role: ROLE_STATE slot: 'exp_avg' steps: 1 }
              tensors { name: 'v' shape: 300 role: ROLE_STATE slot: 'exp_avg_sq' steps: 1 }
              slices { index: 2 })"),
          SayAs("0", kStep, "slices { index: 4 count: 256 dtype: DTYPE_Q8 } data: '1234'"),
          Say(kGetStatus, "", kDuring),
          Say(kStep, R"(slices { index: 4 offset: 256 } slices { name: 'mean' floats: [1, 2] }
              push { sequence: 1 encoding { readable: true } })",
              kMore),
          SayAs("0", kWriteRows, std::string("slices { index: 3 count: 3 rows {} }") + kSoundData),
          Say(kWriteRows, "slices { index: 3 count: 1 rows { form: FORM_RECORDS } }", kMore),
          Say(kWriteRows, "slices { index: 3 count: 1 rows { form: FORM_IDS } }", kMore),
          SayAs("0", kPull, "rows: true held { tensors: 4 }"),
          PushAs("0", "", kDuring),
          Say(kGetCluster, "")};
}

Input SettingAndAttaching() {
  const std::string framed = "attachments { name: 'a' size: 4 digest: 'd' parameter: true } ";
  const std::string contents = "slices { count: 4 dtype: DTYPE_BYTES } data: '1234' ";
  const std::string own = "attachments { name: 'o' worker: '0' size: 1 data: 'x' } ";
  const std::string sets = std::string(kSoundData) + "slices { sets: true } ";
  return {Create(kPlainAdam + std::string("attachments { name: 'a' size: 1 data: 'x' }")),
          SayAs("0", kUpload, "sequence: 1 " + framed + contents),
          SayAs("0", kStep,
                sets + "slices {} push { sequence: 1 complete: true " + framed + own +
                    R"(overrides { options { key: 'lr' value: 1 } }
                    overrides { params: 'w' options { key: 'eps' value: 1 } }
                    gradient_edits { factors: 1 } encoding { attachments: true touched: true } })"),
          {kSnapshot},
          SayAs("0", kPull, "contents { names: 'a' own: 'o' }"),
          SayAs("0", kStep,
                sets + "push { sequence: 1 skip: true between_steps: true held { step: 1 } }"),
          SayAs("0", kStep, sets + "push { sequence: 1 skip: true veto: true }"),
          PushAs("0", R"(amendments { name: 'v' aliases: 'u' } amendments { index: 1 remove: true }
              attachments { name: 'a' removed: true })"),
          Say(kPull, "model: 'm' resend: 0 contents { everything: true }")};
}

Input ImportingAJob() {
  const std::string job = std::string(kPlainAdam) + "step: 5 workers { name: '0' cursor: 'c' }";
  return {
      Say(kImport, "model: 'm' request_id: 1 job { " + job + " }" + kModelTensors + EverySlice()),
      Create(kPlainAdam),
      PushAs("0"),
      SayAs("0", kClose, ""),
      {kUnload},
      Say(kPull, "model: 'm' wait: true after: 1 optimizer_state: true")};
}

// The first worker settles what the file did not say.
Input ImportingAFile() {
  return {Say(kImport, R"(model: 'm' tensors { name: 'tied' shape: 2 } slices {}
              tensors { name: 'mean' shape: 2 } slices { index: 1 })"),
          Say(kOpen, std::string(kPlainAdam) + R"(model: 'm' worker: '0'
              tensors { name: 'w' shape: 2 aliases: 'tied' }
              tensors { name: 'mean' shape: 2 role: ROLE_BUFFER })"),
          SayAs("0", kStep, "slices {} push { sequence: 1 }")};
}

Input TwoWorkers(const std::string& mode) {
  const std::string second = "model: 'm' worker: '1' mode { " + mode + " }";
  Input script = {Create("mode { " + mode + " }" + kPlainAdam),
                  Say(kOpen, second),
                  PushAs("0"),
                  PushAs("1", "held { tensors: 4 }", kDuring),
                  SayAs("0", kStep, EverySlice() + "push {}"),
                  SayAs("1", kHeartbeat, ""),
                  SayAs("1", kStep, "push { sequence: 1 skip: true }"),
                  {.kind = kTimePasses, .bytes = "12"},
                  PushAs("0"),
                  SayAs("1", kClose, ""),
                  {.kind = kTimePasses, .bytes = "123456789012"}};
  if (mode.starts_with("sync")) {  // Nothing is created until both are there.
    script[0].flags = kDuring;
    script.insert(script.begin(), Say(kOpen, second));
  }
  return script;
}

Input OnDisk(const std::string& shape, const std::string& rows) {
  const std::string slices =
      "slices { index: 1 count: " + rows + " rows {} } slices {}" + kSoundData;
  const Piece push = SayAs("0", kStep, slices + "push { sequence: 1 }");
  return {Say(kOpen, "model: 'm' worker: '0' slices {} tensors { name: 'w' shape: " + shape + R"(
              device: DEVICE_DISK }
              tensors { name: 't' shape: [0, 64] role: ROLE_TABLE device: DEVICE_DISK
                        table { admit_after: 2 expire_after: 2 cache_bytes: 1 } }
              hyperparameters { optimizer { sgd {} }
                                groups { params: 't' optimizer { rowwise_adagrad {} } } })"),
          SayAs("0", kStep, "want_shared_memory: true"),
          push,
          push,
          LookUp(""),
          SayAs("0", kStep, "slices { index: 1 count: 1 rows {} } push { sequence: 1 }")};
}

// A slice with these fields, and the frame's data.
std::string EncodedSlice(const std::string& fields, const std::string& bytes) {
  return absl::StrCat("slices { ", fields, " encoded_bytes: ", bytes.size(), " } data: '",
                      absl::CEscape(bytes), "' ");
}

Input Publishing() {
  const std::string w = R"(model: 'm' tensors { name: 'w' shape: 100 aliases: 'tied'
      role: ROLE_PUBLISHED dtype: DTYPE_BITS16 file_dtype: 'BF16' } )";
  const std::string flag = R"(model: 'm' slices { dtype: DTYPE_BITS8 }
      tensors { name: 'flag' role: ROLE_PUBLISHED dtype: DTYPE_BITS8 file_dtype: 'BOOL' } )";
  const std::string before(200, 'a');
  const std::string after = "b" + std::string(198, 'a') + "z";
  DeltaEncoder encoder(2);
  encoder.Add(std::as_bytes(std::span(before)), std::as_bytes(std::span(after)));
  const std::string whole = w + "slices { dtype: DTYPE_BITS16 } data: 'a' ";
  const std::string delta = w + EncodedSlice("dtype: DTYPE_BITS16", encoder.Finish().value());
  const std::string pull = "model: 'm' encoding { changes_per_byte: 1 } ";
  const std::string named = "model: 'm' name: 'c' request_id: 9";
  return {Say(kPublish, whole + "request_id: 1"),
          Say(kPull, pull),
          Say(kCreateCheckpoint, named),
          Say(kPublish, delta + "request_id: 2"),
          Say(kPublish, delta + "request_id: 2"),
          Say(kPull, pull + "held { step: 1 tensors: 1 }"),
          {kCrash},
          Say(kPublish, whole + "request_id: 3 parts: 2 version: 7"),
          Say(kPublish, flag + "request_id: 4 parts: 2 version: 7 part: 1", kDuring),
          {kSnapshot},
          Say(kRestore, named),
          Say(kPublish, delta + "request_id: 5")};
}

Input SparsePushes() {
  const std::vector<float> levels = {-1, 0.5};
  std::string sparse = "\2";
  sparse.append(reinterpret_cast<const char*>(levels.data()), 2 * sizeof(float));
  Changes{.positions = {0, 7, 4999}, .steps = {1, 0, 1}}.AppendTo(sparse, 1);
  const std::string push = EncodedSlice("dtype: DTYPE_SPARSE", sparse) +
                           "push { sequence: 1 encoding { changes_per_byte: 1 } ";
  return {Say(kOpen, R"(model: 'm' worker: '0' tensors { name: 'w' shape: 5000 } slices {}
              hyperparameters { optimizer { sgd { momentum: 0.9 } } })"),
          SayAs("0", kStep, push + "}"), SayAs("0", kStep, push + "held { step: 1 tensors: 1 } }")};
}

}  // namespace

std::vector<Input> RequestSeeds() {
  return {Training("sgd { momentum: 0.9 nesterov: true }", "clip { norm: 1 }"),
          Training("adam { amsgrad: true }", "clip { tensor_norm: 1 }"),
          Training("adamw { cautious: true }", "clip { value: 1 }"),
          Training("adagrad {}", "schedule { warmup: 1 cosine { steps: 3 } }"),
          Training("rmsprop { centered: true momentum: 0.5 }", R"(schedule { sequential {
              schedules { linear { steps: 1 } } schedules { step { step_size: 1 } }
              milestones: 1 } })"),
          Training("lion {}", "groups { params: 'w' optimizer { lr: 1 lion {} } }"),
          Training("ftrl { l1: 0.1 }", "schedule { noam { model_size: 4 warmup_steps: 2 } }"),
          Checkpointing(),
          Editing(),
          SettingAndAttaching(),
          ImportingAFile(),
          ImportingAJob(),
          TwoWorkers("sync { workers: 2 }"),
          TwoWorkers("elastic { min_workers: 1 grace: 1 }"),
          TwoWorkers("asynchronous { max_staleness: 1 max_ahead: 1 staleness_exponent: 1 }"),
          Publishing(),
          SparsePushes(),
          OnDisk("3", "20"),
          OnDisk("65537", "1")};
}

}  // namespace stepwell::fuzz
