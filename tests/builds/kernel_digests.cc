// `kernel-digests TARGET` prints a digest of what each piece of arithmetic that decides a model's
// bits gives under that SIMD target. Every CPU, compiler and target has to print the same.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <limits>
#include <map>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "base/check.h"
#include "google/protobuf/text_format.h"
#include "proto/row_hash.h"
#include "server/optim/clipping.h"
#include "server/optim/gradient_kernels.h"
#include "server/optim/optimizers.h"
#include "server/optim/schedule.h"
#include "server/optim/whole_tensor.h"
#include "server/tables/row_initializer.h"
#include "tensor/casts.h"
#include "tensor/quantize.h"
#include "tensor/simd.h"
#include "tests/server/optim/fixtures.h"

namespace stepwell::optim {
namespace {

// FNV-1a.
class Digest {
 public:
  template <typename Range>
  void AddAll(const Range& values) {
    for (const std::byte byte : std::as_bytes(std::span(values))) {
      value_ = (value_ ^ static_cast<uint64_t>(byte)) * 0x100000001b3;
    }
  }
  void Add(double value) { AddAll(std::span(&value, 1)); }
  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 0xcbf29ce484222325;
};

using Digests = std::map<std::string, Digest>;

template <typename Message>
Message Parsed(const std::string& text) {
  Message message;
  STEPWELL_CHECK(google::protobuf::TextFormat::ParseFromString(text, &message));
  return message;
}

// Rows of 7 leave a tail after the vectors of every target.
constexpr size_t kRows = 75;
constexpr size_t kWidth = 7;

void DigestSteps(const v1::Optimizer& config, bool as_rows, std::mt19937& random, Digest& digest) {
  CpuDevice device;
  Stepper stepper;
  stepper.state().row_width = as_rows ? kWidth : 0;
  if (config.has_rowwise_adagrad()) {
    stepper.state().slots.push_back({"sum", device.Allocate(kRows * sizeof(float))});
    std::ranges::fill(stepper.slot("sum"), 0);
  }
  std::vector<float> param = WideRangingFloats(kRows * kWidth, random);
  for (int step = 0; step < 10; ++step) {
    if (step == 5) stepper.state().steps = 1000;
    STEPWELL_CHECK(stepper.Step(config, param, WideRangingFloats(param.size(), random)));
    digest.AddAll(param);
    for (const Slot& slot : stepper.state().slots) digest.AddAll(slot.values->bytes());
  }
  // Only the verdict on an overflow is the same everywhere: x86 makes NaNs negative, and Arm not.
  const std::vector huge(param.size(), std::numeric_limits<float>::max());
  digest.Add(stepper.Step(config, param, huge) ? 1 : 0);
}

void DigestWholeSteps(const v1::Optimizer& config, std::mt19937& random, Digest& digest) {
  const auto optimizer = MakeOptimizer(config).value();
  const std::vector<uint64_t> shape = {kRows, kWidth};
  CpuDevice device;
  Chunk chunk{.values = device.Allocate(kRows * kWidth * sizeof(float))};
  std::ranges::copy(RandomFloats(kRows * kWidth, random), chunk.values->as<float>().begin());
  for (const SlotSpec& spec : optimizer->slots(shape.size())) {
    const size_t rows = spec.name == "col_var" ? 1 : kRows;
    const size_t columns = spec.name == "row_var" ? 1 : kWidth;
    const BufferRef values = device.Allocate(rows * columns * sizeof(float));
    std::ranges::fill(values->as<float>(), spec.initial_value);
    chunk.state.slots.push_back({std::string(spec.name), values, /*fresh=*/true});
  }
  const auto in_order = [](size_t count, uint64_t /*elements*/, auto work) {
    for (size_t index = 0; index < count; ++index) work(index);
  };
  for (uint64_t step = 1; step <= 10; ++step) {
    const std::vector<float> grad = RandomFloats(kRows * kWidth, random);
    const auto gradient = [&](size_t /*chunk*/, std::vector<float>& /*scratch*/) {
      return std::span(grad);
    };
    chunk.state.steps = step;
    WholeTensor tensor(shape, std::span(&chunk, 1), step, gradient, in_order);
    STEPWELL_CHECK(dynamic_cast<const WholeTensorOptimizer&>(*optimizer).Step(config.lr(), tensor));
    digest.AddAll(chunk.values->bytes());
    for (Slot& slot : chunk.state.slots) {
      digest.AddAll(slot.values->bytes());
      slot.fresh = false;
    }
  }
}

std::string KindOf(const v1::Optimizer& config) {
  return std::string(v1::Optimizer::descriptor()->FindFieldByNumber(config.kind_case())->name());
}

void DigestOptimizers(Digests& digests) {
  std::mt19937 random(1);
  for (const v1::Optimizer& config : EveryConfig()) {
    Digest& digest = digests[KindOf(config)];
    for (const bool as_rows : {false, true}) DigestSteps(config, as_rows, random, digest);
  }
  DigestSteps(Config("lr: 0.01 rowwise_adagrad {}"), true, random, digests["rowwise_adagrad"]);
  for (const std::string text :
       {"adadelta { weight_decay: 0.3 }", "adamax { weight_decay: 0.3 }", "radam {}",
        "radam { weight_decay: 0.3 decoupled_weight_decay: true }", "nadam { weight_decay: 0.3 }",
        "asgd { t0: 3 weight_decay: 0.3 }", "rprop {}", "adan { weight_decay: 0.3 }",
        "adan { weight_decay: 0.3 no_prox: true }"}) {
    const v1::Optimizer config = Config("lr: 0.01 " + text);
    DigestSteps(config, false, random, digests[KindOf(config)]);
  }
  for (const std::string text : {"lamb { weight_decay: 0.3 }", "adafactor { weight_decay: 0.3 }",
                                 "muon {}", "muon { match_rms_adamw: true sgd_momentum: true }"}) {
    const v1::Optimizer config = Config("lr: 0.01 " + text);
    DigestWholeSteps(config, random, digests[KindOf(config)]);
  }
  const auto* kinds = v1::Optimizer::descriptor()->FindOneofByName("kind");
  for (int index = 0; index < kinds->field_count(); ++index) {
    STEPWELL_CHECK(digests.contains(std::string(kinds->field(index)->name())));
  }
}

void DigestGradients(Digests& digests) {
  std::mt19937 random(2);
  std::vector<double> sums;
  for (size_t count = 1; count < 100'000; count *= 3) {
    for (const auto draw : {RandomFloats, WideRangingFloats}) {
      std::vector<float> values = draw(count, random);
      Scale(values, 0.3F);
      digests["scale"].AddAll(values);
      AddScaled(values, draw(count, random), 0.7F);
      digests["add_scaled"].AddAll(values);
      sums.push_back(SumOfSquares(values));
      Clamp(values, 0.6F);
      digests["clamp"].AddAll(values);
    }
  }
  digests["sum_of_squares"].AddAll(sums);
  for (const char* clip : {"norm: 0.7", "tensor_norm: 0.7"}) {
    digests["clip"].AddAll(ClipScales(Parsed<v1::Clip>(clip), sums));
  }
}

// Every sign, exponent and upper fraction, each with lower bits at and around the ties of both
// 16-bit types. Infinities, NaNs and denormals are among them.
std::vector<float> EdgeFloats() {
  std::vector<float> values;
  for (uint32_t upper = 0; upper <= 0xffff; ++upper) {
    for (const uint32_t lower : {0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001}) {
      values.push_back(std::bit_cast<float>(upper << 16 | lower));
    }
  }
  return values;
}

void DigestCasts(Digests& digests) {
  const std::vector<float> edges = EdgeFloats();
  const std::map<std::string, DType> types = {
      {"bf16", DType::kBF16}, {"f16", DType::kF16}, {"f64", DType::kF64}};
  for (const auto& [name, dtype] : types) {
    std::vector<std::byte> bytes(edges.size() * ElementBytes(dtype));
    EncodeFloats(edges, dtype, bytes);
    digests["encode_" + name].AddAll(bytes);
    // Read as another type, these are every 16-bit pattern, and doubles of every exponent.
    const std::span patterns = std::as_bytes(std::span(edges));
    std::vector<float> floats(patterns.size() / ElementBytes(dtype));
    DecodeFloats(patterns, dtype, floats);
    digests["decode_" + name].AddAll(floats);
  }
}

void DigestQuantization(Digests& digests) {
  std::mt19937 random(3);
  for (std::vector<float> values : {RandomFloats(100'001, random), EdgeFloats()}) {
    std::vector<std::byte> bytes(QuantizedBytes(values.size()));
    Quantize(values, bytes);
    digests["quantize"].AddAll(bytes);
    Dequantize(bytes, values);
    digests["dequantize"].AddAll(values);
  }
}

void DigestSchedules(Digests& digests) {
  for (const char* text :
       {"constant { factor: 0.3 } warmup: 70", "linear { steps: 900 end_factor: 0.1 }",
        "cosine { steps: 900 end_factor: 0.1 } warmup: 7", "exponential { gamma: 0.997 }",
        "step { step_size: 30 gamma: 0.7 }", "noam { model_size: 500 warmup_steps: 300 }",
        "sequential { schedules: [{ constant {} }, { cosine { steps: 700 } }] milestones: 9 }"}) {
    const auto schedule = Parsed<v1::Schedule>(text);
    STEPWELL_CHECK(ValidateSchedule(schedule).ok());
    for (uint64_t step = 0; step < 1000; ++step) {
      digests["schedules"].Add(ScheduleFactor(schedule, step));
    }
  }
}

void DigestRows(Digests& digests) {
  // The name has bytes above 127, since char is signed on x86 and not on Arm.
  const server::RowInitializer initializer(
      Parsed<v1::Tensor>("name: 'caf\\303\\251' table { init { std: 0.3 seed: 5 } }"));
  std::vector<float> row(37);
  for (int64_t index = -2000; index < 2000; ++index) {
    const int64_t id = index * index * index * 1'000'003;
    initializer.Fill(id, row);
    digests["initial_rows"].AddAll(row);
    digests["shard_of_row"].Add(static_cast<double>(ShardOfRow(id, 7)));
  }
}

void PrintDigests() {
  Digests digests;
  DigestOptimizers(digests);
  DigestGradients(digests);
  DigestCasts(digests);
  DigestQuantization(digests);
  DigestSchedules(digests);
  DigestRows(digests);
  for (const auto& [name, digest] : digests) {
    std::cout << name << ' ' << std::hex << digest.value() << '\n';
  }
}

}  // namespace
}  // namespace stepwell::optim

int main(int argc, char** argv) {
  if (const absl::Status chosen = stepwell::SelectSimdTarget(argc == 2 ? argv[1] : "");
      !chosen.ok()) {
    std::cerr << chosen.message() << '\n';
    return 1;
  }
  STEPWELL_CHECK(argv[1] == std::string("auto") || argv[1] == stepwell::SimdTargetName());
  stepwell::optim::PrintDigests();
}
