// Takes one step of SGD on the model that its argument names, and prints the weights.

#include <iostream>
#include <vector>

#include "stepwell/client.h"

absl::Status Train(const char* name) {
  const std::vector<float> initial = {1, 2};
  const std::vector<float> gradient = {1, -1};
  auto client = stepwell::Client::Connect();
  if (!client.ok()) return client.status();
  auto model = client->Open(name, {{"w", {2}, initial}}, {.optimizer = stepwell::SGD{.lr = 0.5}});
  if (!model.ok()) return model.status();
  if (auto reply = model->Step({{"w", gradient}}); !reply.ok()) return reply.status();
  std::cout << model->params().at("w")[0] << ' ' << model->params().at("w")[1] << '\n';
  return model->Close();
}

int main(int /*argc*/, char** argv) {
  const absl::Status status = Train(argv[1]);
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
