#pragma once

#include <bit>
#include <cstdint>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "server/optim/simple_optimizer.h"
#include "stepwell/v1/optimizer.pb.h"
#include "tensor/cpu_device.h"

namespace stepwell::optim {

// Parses protobuf's text format: "lr: 0.1 sgd { momentum: 0.9 }".
v1::Optimizer Config(const std::string& text);

// Every optimizer that has a scalar reference, with every combination of its options, in a fixed
// order.
std::vector<v1::Optimizer> EveryConfig();

// Values in [-1, 1). Unlike the standard distributions, the same with every C++ library.
std::vector<float> RandomFloats(size_t count, std::mt19937& random);

// Like RandomFloats, with zeros and magnitudes from 1e12 down to the denormals.
std::vector<float> WideRangingFloats(size_t count, std::mt19937& random);

// FNV-1a, a word at a time.
class Hash {
 public:
  void Add(uint64_t word) { value_ = (value_ ^ word) * 0x100000001b3; }
  void Add(std::span<const float> values) {
    for (const float value : values) Add(std::bit_cast<uint32_t>(value));
  }
  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 0xcbf29ce484222325;
};

// The state of one tensor, kept as the server's adaptor keeps it.
class Stepper {
 public:
  // Returns what the optimizer does. `config` has to be valid.
  bool Step(const v1::Optimizer& config, std::span<float> param, std::span<const float> grad);

  State& state() { return state_; }
  std::span<float> slot(const std::string& name) { return state_.Find(name)->values->as<float>(); }

 private:
  CpuDevice device_;
  State state_;
  Scalars scalars_;
};

}  // namespace stepwell::optim
