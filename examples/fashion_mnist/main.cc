// One worker of a job that trains a perceptron on Fashion-MNIST. scripts/demo runs two.
//
//   [STEPWELL_ADDRESS=HOST:PORT] [RANK=0 WORLD_SIZE=1] fashion-mnist [DATA_DIRECTORY]
//
// A worker keeps no state: its batch and learning rate follow from the model's step. So one that is
// killed and started again carries on exactly where it was.

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <numbers>
#include <span>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "examples/fashion_mnist/dataset.h"
#include "examples/fashion_mnist/mlp.h"
#include "examples/fashion_mnist/progress.h"
#include "stepwell/client.h"

namespace fashion_mnist {
namespace {

constexpr uint64_t kEpochs = 8;
constexpr size_t kGlobalBatch = 256;
constexpr double kPeakLr = 2e-3;

struct Place {
  size_t rank = 0;
  size_t workers = 1;
};

absl::StatusOr<Place> PlaceFromEnvironment() {
  const auto read = [](const char* variable, size_t& value) {
    const char* text = std::getenv(variable);
    return text == nullptr || absl::SimpleAtoi(text, &value);
  };
  Place place;
  if (!read("RANK", place.rank) || !read("WORLD_SIZE", place.workers) ||
      place.rank >= place.workers || place.workers > kGlobalBatch) {
    return absl::InvalidArgumentError("RANK must be below WORLD_SIZE, which is at most 256");
  }
  return place;
}

// This worker's share of a global batch.
std::span<const uint32_t> Share(std::span<const uint32_t> batch, Place place) {
  const size_t begin = batch.size() * place.rank / place.workers;
  const size_t end = batch.size() * (place.rank + 1) / place.workers;
  return batch.subspan(begin, end - begin);
}

double CosineLr(uint64_t step, uint64_t steps) {
  const double elapsed = static_cast<double>(step) / static_cast<double>(steps);
  return kPeakLr * (1 + std::cos(std::numbers::pi * elapsed)) / 2;
}

// FNV-1a, over every bit of every parameter.
uint64_t Hash(const stepwell::ParamViews& params) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const auto& [name, values] : params) {
    for (const std::byte byte : std::as_bytes(values)) {
      hash = (hash ^ static_cast<uint64_t>(byte)) * 0x100000001b3;
    }
  }
  return hash;
}

absl::Status Train(stepwell::Model& model, Mlp& mlp, const Dataset& train, Place place) {
  const uint64_t steps_per_epoch = train.size() / kGlobalBatch;
  const uint64_t steps = kEpochs * steps_per_epoch;
  Progress progress(kEpochs, steps_per_epoch);
  std::vector<uint32_t> order;

  while (model.global_step() < steps) {
    const uint64_t step = model.global_step();
    const size_t position = step % steps_per_epoch * kGlobalBatch;
    if (position == 0 || order.empty()) order = Shuffled(train.size(), step / steps_per_epoch);
    const Dataset batch =
        Select(train, Share(std::span(order).subspan(position, kGlobalBatch), place));

    const double loss = mlp.Backward(model.params(), batch);
    const stepwell::StepOptions options = {.lr = CosineLr(step, steps),
                                           .weight = static_cast<double>(batch.size()),
                                           .scalars = {{"loss", loss}}};
    ASSIGN_OR_RETURN(const stepwell::Reply reply, model.Step(mlp.Gradients(), options));
    if (place.rank == 0) progress.Report(reply.global_step, reply.scalars.at("loss"));
  }
  return absl::OkStatus();
}

absl::Status Run(const std::filesystem::path& data) {
  ASSIGN_OR_RETURN(const Place place, PlaceFromEnvironment());
  ASSIGN_OR_RETURN(const Dataset train, LoadDataset(data, "train"));
  ASSIGN_OR_RETURN(const Dataset test, LoadDataset(data, "t10k"));

  Mlp mlp;
  ASSIGN_OR_RETURN(const stepwell::Client client, stepwell::Client::Connect());
  ASSIGN_OR_RETURN(stepwell::Model model,
                   client.Open("fashion-mnist", mlp.InitialParams(),
                               {.optimizer = stepwell::AdamW{.lr = kPeakLr}}));
  RETURN_IF_ERROR(Train(model, mlp, train, place));
  RETURN_IF_ERROR(model.Close());

  absl::PrintF("test accuracy   %.2f%%\n", 100 * mlp.Accuracy(model.params(), test));
  absl::PrintF("parameter hash  %016x\n", Hash(model.params()));
  return absl::OkStatus();
}

}  // namespace
}  // namespace fashion_mnist

int main(int argc, char** argv) {
  const absl::Status status =
      fashion_mnist::Run(argc > 1 ? argv[1] : "/usr/share/datasets/fashion-mnist");
  if (!status.ok()) std::cerr << "fashion-mnist: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
