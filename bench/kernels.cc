// Each kernel beside a loop that only streams the same memory, on one thread. The counter
// "of_streaming" is the kernel's speed as a share of that loop's.
//
//   stepwell-bench-kernels [--simd=TARGET] [Google Benchmark's flags]

#include <benchmark/benchmark.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <functional>
#include <iostream>
#include <memory>
#include <random>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "base/check.h"
#include "bench/streaming.h"
#include "server/optim/gradient_kernels.h"
#include "server/optim/matrix.h"
#include "server/optim/optimizers.h"
#include "server/partition/compute_pool.h"
#include "tensor/casts.h"
#include "tensor/chunks.h"
#include "tensor/cpu_device.h"
#include "tensor/simd.h"

namespace stepwell::bench {
namespace {

constexpr size_t kChunks = 1024;  // 256 MiB for each tensor.
constexpr size_t kChunksPerTurn = 32;

// A tensor of values from 0.5 to 1.5, which keeps every kernel clear of denormals.
class Tensor {
 public:
  explicit Tensor(Device& device) {
    const BufferRef pattern = device.Allocate(kChunkElements * sizeof(float));
    std::minstd_rand random(1);
    std::uniform_real_distribution<float> distribution(0.5F, 1.5F);
    for (float& value : pattern->as<float>()) value = distribution(random);
    for (BufferRef& chunk : chunks_) chunk = device.Copy(*pattern);
  }

  const BufferRef& chunk(size_t index) const { return chunks_[index]; }
  std::span<float> operator[](size_t index) const { return chunks_[index]->as<float>(); }

 private:
  std::array<BufferRef, kChunks> chunks_;
};

using ChunkLoop = std::function<void(size_t chunk)>;

// In CPU time, which does not run while another program has the core.
double SecondsForTurn(const ChunkLoop& loop, size_t first) {
  const std::clock_t start = std::clock();
  for (size_t i = 0; i < kChunksPerTurn; ++i) loop((first + i) % kChunks);
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

// The two take short turns, so that a drift in the machine's speed slows both alike. They work half
// a tensor apart, so that neither finds what the other left in the cache.
void Compare(benchmark::State& bench, const ChunkLoop& kernel, const ChunkLoop& streaming) {
  double kernel_seconds = 0;
  double streaming_seconds = 0;
  while (bench.KeepRunning()) {
    const double before = kernel_seconds;
    for (size_t first = 0; first < kChunks; first += kChunksPerTurn) {
      kernel_seconds += SecondsForTurn(kernel, first);
      streaming_seconds += SecondsForTurn(streaming, first + kChunks / 2);
    }
    bench.SetIterationTime(kernel_seconds - before);
  }
  bench.counters["of_streaming"] = streaming_seconds / kernel_seconds;
  bench.SetItemsProcessed(bench.iterations() * static_cast<int64_t>(kChunks * kChunkElements));
}

v1::Optimizer Config(const std::string& text) {
  v1::Optimizer config;
  STEPWELL_CHECK(google::protobuf::TextFormat::ParseFromString(text, &config));
  return config;
}

std::unique_ptr<const optim::ChunkOptimizer> MakeChunkOptimizer(const v1::Optimizer& config) {
  return std::unique_ptr<const optim::ChunkOptimizer>(
      &dynamic_cast<const optim::ChunkOptimizer&>(*optim::MakeOptimizer(config).value().release()));
}

void Step(benchmark::State& bench, const char* config_text) {
  const v1::Optimizer config = Config(config_text);
  const auto optimizer = MakeChunkOptimizer(config);
  CpuDevice device;
  const Tensor param(device);
  const Tensor grad(device);
  std::vector<optim::State> states(kChunks);
  std::vector<std::vector<float*>> updated(kChunks);
  for (size_t i = 0; i < kChunks; ++i) {
    updated[i].push_back(param[i].data());
    for (const optim::SlotSpec& spec : optimizer->slots(1)) {
      states[i].slots.push_back({std::string(spec.name), device.Copy(*grad.chunk(i))});
      updated[i].push_back(states[i].slots.back().values->as<float>().data());
    }
  }
  Compare(
      bench,
      [&](size_t i) {
        ++states[i].steps;
        STEPWELL_CHECK(optimizer->Step({config.lr(), param[i], grad[i], states[i]}));
      },
      [&](size_t i) { StreamUpdate(grad[i].data(), updated[i]); });
}

void UpdateInPlace(benchmark::State& bench, void (*kernel)(std::span<float>, float)) {
  CpuDevice device;
  const Tensor values(device);
  Compare(
      bench, [&](size_t i) { kernel(values[i], 1); },
      [&](size_t i) { StreamUpdate(nullptr, std::array{values[i].data()}); });
}

void AddScaled(benchmark::State& bench) {
  CpuDevice device;
  const Tensor sum(device);
  const Tensor values(device);
  Compare(
      bench, [&](size_t i) { optim::AddScaled(sum[i], values[i], 0.5F); },
      [&](size_t i) { StreamUpdate(values[i].data(), std::array{sum[i].data()}); });
}

void SumOfSquares(benchmark::State& bench) {
  CpuDevice device;
  const Tensor values(device);
  Compare(
      bench, [&](size_t i) { benchmark::DoNotOptimize(optim::SumOfSquares(values[i])); },
      [&](size_t i) { StreamUpdate(values[i].data(), {}); });
}

std::span<std::byte> FirstHalf(std::span<float> chunk) {
  return std::as_writable_bytes(chunk.first(chunk.size() / 2));
}

void Encode(benchmark::State& bench, DType dtype) {
  CpuDevice device;
  const Tensor floats(device);
  const Tensor wire(device);
  Compare(
      bench, [&](size_t i) { EncodeFloats(floats[i], dtype, FirstHalf(wire[i])); },
      [&](size_t i) { StreamNarrowing(floats[i].data(), wire[i].data()); });
}

void Decode(benchmark::State& bench, DType dtype) {
  CpuDevice device;
  const Tensor floats(device);
  const Tensor wire(device);
  for (size_t i = 0; i < kChunks; ++i) EncodeFloats(floats[i], dtype, FirstHalf(wire[i]));
  Compare(
      bench, [&](size_t i) { DecodeFloats(FirstHalf(wire[i]), dtype, floats[i]); },
      [&](size_t i) { StreamWidening(wire[i].data(), floats[i].data()); });
}

// The server checks a chunk right after receiving it, while it is still in the cache.
void SumOfSquaresInCache(benchmark::State& bench) {
  CpuDevice device;
  const BufferRef chunk = device.Allocate(kChunkElements * sizeof(float));
  std::fill_n(chunk->as<float>().begin(), kChunkElements, 1.0F);
  while (bench.KeepRunning()) benchmark::DoNotOptimize(optim::SumOfSquares(chunk->as<float>()));
}

// The largest of Muon's products for a matrix of that many rows and columns, on every core.
void Multiply(benchmark::State& bench) {
  optim::Matrix left(bench.range(0), bench.range(0));
  optim::Matrix right(bench.range(0), bench.range(1));
  optim::Matrix product(right.rows(), right.columns());
  std::ranges::fill(left.values(), 0.5F);
  std::ranges::fill(right.values(), 0.25F);
  server::ComputePool pool(static_cast<int>(std::thread::hardware_concurrency()));
  const auto for_each = [&](auto... arguments) { pool.ForEach(arguments...); };
  while (bench.KeepRunning()) optim::Multiply(left.view(), right.view(), product, for_each);
}

// What every call costs, however small its tensor.
void StepTinyTensor(benchmark::State& bench) {
  const auto optimizer = MakeChunkOptimizer(Config("adam {}"));
  std::array<float, 16> param{};
  std::array<float, 16> grad{};
  grad.fill(1);
  CpuDevice device;
  optim::State state = {.steps = 10'000};
  for (const optim::SlotSpec& spec : optimizer->slots(1)) {
    state.slots.push_back({std::string(spec.name), device.Allocate(sizeof(param))});
    std::fill_n(state.slots.back().values->as<float>().begin(), param.size(), 1.0F);
  }
  while (bench.KeepRunning()) STEPWELL_CHECK(optimizer->Step({1e-3, param, grad, state}));
}

void MakeOptimizer(benchmark::State& bench) {
  const v1::Optimizer config = Config("adamw {}");
  while (bench.KeepRunning()) benchmark::DoNotOptimize(optim::MakeOptimizer(config));
}

template <typename... Args>
void AddComparison(const char* name, void (*function)(benchmark::State&, Args...), Args... args) {
  benchmark::RegisterBenchmark(name, function, args...)
      ->UseManualTime()
      ->Unit(benchmark::kMillisecond);
}

void RegisterBenchmarks() {
  AddComparison("Sgd", Step, "sgd {}");
  AddComparison("Sgd/nesterov", Step, "sgd { momentum: 0.9 nesterov: true weight_decay: 0.01 }");
  AddComparison("Adam", Step, "adam {}");
  AddComparison("Adam/amsgrad", Step, "adam { amsgrad: true weight_decay: 0.01 }");
  AddComparison("AdamW", Step, "adamw {}");
  AddComparison("AdamW/cautious", Step, "adamw { cautious: true }");
  AddComparison("Adagrad", Step, "adagrad {}");
  AddComparison("RmsProp", Step, "rmsprop {}");
  AddComparison("RmsProp/centered", Step, "rmsprop { centered: true momentum: 0.9 }");
  AddComparison("Adadelta", Step, "adadelta {}");
  AddComparison("Adamax", Step, "adamax {}");
  AddComparison("Adan", Step, "adan {}");
  AddComparison("Asgd", Step, "asgd { t0: 0 }");
  AddComparison("NAdam", Step, "nadam {}");
  AddComparison("RAdam", Step, "radam { beta2: 0.9 }");
  AddComparison("Rprop", Step, "rprop {}");
  AddComparison("Scale", UpdateInPlace, optim::Scale);
  AddComparison("Clamp", UpdateInPlace, optim::Clamp);
  AddComparison("AddScaled", AddScaled);
  AddComparison("SumOfSquares", SumOfSquares);
  AddComparison("Encode/bf16", Encode, DType::kBF16);
  AddComparison("Encode/f16", Encode, DType::kF16);
  AddComparison("Decode/bf16", Decode, DType::kBF16);
  AddComparison("Decode/f16", Decode, DType::kF16);
  benchmark::RegisterBenchmark("Multiply", Multiply)
      ->Args({256, 1024})
      ->Args({768, 3072})
      ->Args({1000, 1000})
      ->Args({2048, 2048})
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
  benchmark::RegisterBenchmark("SumOfSquaresInCache", SumOfSquaresInCache);
  benchmark::RegisterBenchmark("StepTinyTensor", StepTinyTensor);
  benchmark::RegisterBenchmark("MakeOptimizer", MakeOptimizer);
}

absl::Status ApplyFlag(std::string_view flag) {
  constexpr std::string_view kSimd = "--simd=";
  if (flag.starts_with(kSimd)) return SelectSimdTarget(std::string(flag.substr(kSimd.size())));
  return absl::InvalidArgumentError("unknown flag " + std::string(flag));
}

}  // namespace
}  // namespace stepwell::bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  for (int i = 1; i < argc; ++i) {
    if (const absl::Status status = stepwell::bench::ApplyFlag(argv[i]); !status.ok()) {
      std::cerr << status.message() << '\n';
      return 2;
    }
  }
  benchmark::AddCustomContext("simd", stepwell::SimdTargetName());
  stepwell::bench::RegisterBenchmarks();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
