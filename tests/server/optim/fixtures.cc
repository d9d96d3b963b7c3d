#include "tests/server/optim/fixtures.h"

#include <google/protobuf/text_format.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/check.h"
#include "server/optim/optimizers.h"

namespace stepwell::optim {

v1::Optimizer Config(const std::string& text) {
  v1::Optimizer config;
  STEPWELL_CHECK(google::protobuf::TextFormat::ParseFromString(text, &config));
  return config;
}

std::vector<v1::Optimizer> EveryConfig() {
  std::vector<v1::Optimizer> configs;
  const auto add_subsets = [&](const char* kind, std::vector<std::string> options) {
    options.insert(options.end(), {"weight_decay: 0.3", "maximize: true"});
    for (unsigned subset = 0; subset < 1U << options.size(); ++subset) {
      std::string text = absl::StrCat("lr: 0.01 ", kind, " {");
      for (size_t i = 0; i < options.size(); ++i) {
        if ((subset >> i) % 2 == 1) absl::StrAppend(&text, " ", options[i]);
      }
      configs.push_back(Config(text + " }"));
    }
  };
  add_subsets("sgd", {"momentum: 0.9", "dampening: 0.2"});
  add_subsets("sgd", {"momentum: 0.8 nesterov: true dampening: 0.1"});
  add_subsets("adam", {"beta1: 0.3 beta2: 0.7 eps: 0.01", "amsgrad: true"});
  add_subsets("adamw", {"beta1: 0.3 beta2: 0.7 eps: 0.01", "amsgrad: true", "cautious: true"});
  add_subsets("adagrad", {"lr_decay: 0.1", "initial_accumulator_value: 0.5 eps: 0.01"});
  add_subsets("rmsprop", {"alpha: 0.4 eps: 0.01", "momentum: 0.9", "centered: true"});
  add_subsets("lion", {"beta1: 0.3 beta2: 0.7"});
  for (const char* rule : {"from_zero: true", ""}) {
    configs.push_back(Config(absl::StrCat("lr: 0.01 ftrl { ", rule, " }")));
    configs.push_back(Config(absl::StrCat("lr: 0.01 ftrl { l1: 0.5 l2: 0.3 beta: 1 ", rule, " }")));
  }
  return configs;
}

std::vector<float> RandomFloats(size_t count, std::mt19937& random) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() >> 8) * 0x1p-23F - 1;
  return values;
}

std::vector<float> WideRangingFloats(size_t count, std::mt19937& random) {
  std::vector<float> values = RandomFloats(count, random);
  for (float& value : values) {
    if (random() % 2 == 0) value = std::ldexp(value, 40 - static_cast<int>(random() % 210));
  }
  return values;
}

bool Stepper::Step(const v1::Optimizer& config, std::span<float> param,
                   std::span<const float> grad) {
  const auto optimizer = MakeOptimizer(config).value();
  for (const SlotSpec& spec : optimizer->slots(1)) {
    if (state_.Find(spec.name) != nullptr) continue;
    const BufferRef values = device_.Allocate(param.size_bytes());
    std::fill_n(values->as<float>().begin(), param.size(), spec.initial_value);
    state_.slots.push_back({std::string(spec.name), values, /*fresh=*/true});
  }
  ++state_.steps;
  const auto& by_chunk = dynamic_cast<const ChunkOptimizer&>(*optimizer);
  const bool finite = by_chunk.Step({config.lr(), param, grad, state_, &scalars_});
  by_chunk.Advance(config.lr(), state_.steps, scalars_);
  for (Slot& slot : state_.slots) slot.fresh = false;
  return finite;
}

}  // namespace stepwell::optim
