// The C++ contestant of scripts/bench, with a thread for each worker. It reads and writes lines of
// JSON. The first line is the job, and each further one asks for some steps and gets their times.
// When the input ends, it prints the start of each model's parameters for the harness to check.

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/status_macros.h"
#include "stepwell/client.h"

namespace {

using nlohmann::json;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

struct Worker {
  std::optional<stepwell::Model> model;
  std::vector<std::vector<float>> storage;  // As with real gradients, each has memory of its own.
  std::vector<stepwell::NamedValues> gradients;
  std::vector<double> seconds;  // Of its latest steps.
};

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

// The workers of the first model have the first indexes, and so on.
absl::Status Open(const json& job, size_t index, Worker& worker) {
  const std::vector<size_t> sizes = job.at("sizes");
  const std::vector<float> initial = Repeat(job.at("initial"), std::ranges::max(sizes));
  std::vector<stepwell::Tensor> params;
  for (const size_t size : sizes) {
    const std::string name = std::to_string(params.size());
    params.push_back({name, {size}, std::span(initial).first(size)});
    worker.gradients.push_back(
        {name, worker.storage.emplace_back(Repeat(job.at("gradient"), size))});
  }

  const bool tcp = job.at("transport") == "tcp";
  ASSIGN_OR_RETURN(const stepwell::Client client,
                   stepwell::Client::Connect(job.at("address"),
                                             {.transport = tcp ? stepwell::Transport::kTcp
                                                               : stepwell::Transport::kAuto}));
  const uint32_t workers = job.at("workers");
  stepwell::Mode mode = stepwell::Sync{workers};
  if (job.at("mode") == "async") mode = stepwell::Async{};
  ASSIGN_OR_RETURN(worker.model, client.Open(job.at("models").at(index / workers), params,
                                             {.optimizer = stepwell::AdamW{},
                                              .mode = mode,
                                              .worker = std::to_string(index % workers)}));
  return absl::OkStatus();
}

absl::Status TakeSteps(size_t count, Worker& worker) {
  worker.seconds.resize(count);
  for (double& elapsed : worker.seconds) {
    const auto start = Clock::now();
    RETURN_IF_ERROR(worker.model->Step(worker.gradients).status());
    elapsed = Seconds(Clock::now() - start).count();
  }
  return absl::OkStatus();
}

void InParallel(size_t count, const std::function<absl::Status(size_t)>& work) {
  std::vector<std::jthread> threads(count);
  for (size_t index = 0; index < count; ++index) {
    threads[index] = std::jthread([&work, index] {
      if (const absl::Status status = work(index); !status.ok()) {
        std::cerr << status << '\n';
        std::_Exit(EXIT_FAILURE);  // The other workers would wait for this one.
      }
    });
  }
}

}  // namespace

int main() {
  std::string line;
  std::getline(std::cin, line);
  const json job = json::parse(line);
  const size_t models = job.at("models").size();
  const size_t workers_each = job.at("workers");
  std::vector<Worker> workers(models * workers_each);
  InParallel(workers.size(), [&](size_t index) { return Open(job, index, workers[index]); });

  while (std::getline(std::cin, line)) {  // This flushes the last answer, as cin is tied to cout.
    const json request = json::parse(line);
    InParallel(workers.size(), [&](size_t index) {
      if (index == 0) std::this_thread::sleep_for(Seconds(request.at("delay").get<double>()));
      return TakeSteps(request.at("steps"), workers[index]);
    });
    std::cout << json(workers.front().seconds) << '\n';
  }

  std::vector<std::vector<float>> patterns(models);
  InParallel(models, [&](size_t index) -> absl::Status {
    stepwell::Model& model = *workers[index * workers_each].model;
    // In Async, other workers may have stepped since this one did.
    if (job.at("mode") == "async") RETURN_IF_ERROR(model.Pull());
    ASSIGN_OR_RETURN(patterns[index], PatternOf(model.params(), job.at("gradient").size()));
    return absl::OkStatus();
  });
  std::cout << json(patterns) << '\n';
}
