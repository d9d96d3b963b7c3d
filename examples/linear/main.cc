// The first program of docs/cpp-client.md: it moves three weights towards a target.

#include <iostream>
#include <span>
#include <vector>

#include "stepwell/client.h"

absl::Status Train() {
  auto client = stepwell::Client::Connect();  // STEPWELL_ADDRESS, or 127.0.0.1:7450.
  if (!client.ok()) return client.status();
  const std::vector<float> w0(3), target = {1, -2, 3};
  auto model = client->Open("linear", {{"w", {3}, w0}}, {.optimizer = stepwell::SGD{.lr = 0.2}});
  if (!model.ok()) return model.status();

  const std::span<const float> w = model->params().at("w");  // Refreshed in place by each step.
  std::vector<float> gw(w.size());
  while (model->global_step() < 50) {
    for (size_t i = 0; i < w.size(); ++i) gw[i] = w[i] - target[i];
    if (auto reply = model->Step({{"w", gw}}); !reply.ok()) return reply.status();
  }
  return model->Close();
}

int main() {
  const absl::Status status = Train();
  std::cout << status << "\n";
  return status.ok() ? 0 : 1;
}
