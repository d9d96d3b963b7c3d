// The C++ contestant of scripts/bench. It reads a job as JSON, runs a thread for each worker, and
// prints the first worker's step times and the start of its parameters for the harness to check.

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <thread>
#include <vector>

#include "base/status_macros.h"
#include "stepwell/client.h"

namespace {

using nlohmann::json;

// `size` floats that go through `pattern` over and over.
std::vector<float> Repeat(const std::vector<float>& pattern, size_t size) {
  std::vector<float> values(size);
  for (size_t i = 0; i < size; ++i) values[i] = pattern[i % pattern.size()];
  return values;
}

// The one pattern that every parameter repeats.
absl::StatusOr<std::vector<float>> PatternOf(const stepwell::ParamViews& params, size_t period) {
  std::vector<float> pattern;
  for (const auto& [name, values] : params) {
    for (size_t i = 0; i < values.size(); ++i) {
      if (i == pattern.size() && i < period) pattern.push_back(values[i]);
      if (values[i] != pattern[i % period]) return absl::DataLossError(name + " is wrong");
    }
  }
  return pattern;
}

absl::StatusOr<json> Work(const json& job, int worker) {
  const std::vector<size_t> sizes = job.at("sizes");
  const std::vector<float> initial = Repeat(job.at("initial"), std::ranges::max(sizes));
  std::vector<std::vector<float>>
      storage;  // Each gradient has memory of its own, as a real one does.
  std::vector<stepwell::Tensor> params;
  std::vector<stepwell::NamedValues> gradients;
  for (const size_t size : sizes) {
    const std::string name = std::to_string(params.size());
    params.push_back({name, {size}, std::span(initial).first(size)});
    gradients.push_back({name, storage.emplace_back(Repeat(job.at("gradient"), size))});
  }

  const bool tcp = job.at("transport") == "tcp";
  ASSIGN_OR_RETURN(const stepwell::Client client,
                   stepwell::Client::Connect(job.at("address"),
                                             {.transport = tcp ? stepwell::Transport::kTcp
                                                               : stepwell::Transport::kAuto}));
  ASSIGN_OR_RETURN(stepwell::Model model, client.Open("bench", params,
                                                      {.optimizer = stepwell::AdamW{},
                                                       .mode = stepwell::Sync{job.at("workers")},
                                                       .worker = std::to_string(worker)}));
  std::vector<double> seconds(job.at("steps").get<size_t>());
  for (double& elapsed : seconds) {
    const auto start = std::chrono::steady_clock::now();
    RETURN_IF_ERROR(model.Step(gradients).status());
    elapsed = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  ASSIGN_OR_RETURN(const auto pattern, PatternOf(model.params(), job.at("gradient").size()));
  return json{{"seconds", seconds}, {"pattern", pattern}};
}

}  // namespace

int main() {
  const json job = json::parse(std::cin);
  std::vector<std::jthread> threads(job.at("workers").get<size_t>());
  for (size_t worker = 0; worker < threads.size(); ++worker) {
    threads[worker] = std::jthread([&job, worker] {
      const absl::StatusOr<json> result = Work(job, static_cast<int>(worker));
      if (!result.ok()) {
        std::cerr << result.status() << '\n';
        std::_Exit(EXIT_FAILURE);  // The other workers would wait for this one.
      }
      if (worker == 0) std::cout << *result << '\n';
    });
  }
  threads.clear();
}
