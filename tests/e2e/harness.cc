#include "tests/e2e/harness.h"

#include <algorithm>

namespace stepwell::testing {

absl::StatusOr<Reply> Step(Model& worker, const Tensors& gradients, const StepOptions& options) {
  return worker.Step(AsGradients(gradients), options);
}

Reply StepAll(std::vector<Model>& workers, const std::vector<Tensors>& gradients) {
  std::vector<PendingReply> replies;
  replies.reserve(workers.size());
  for (size_t i = 0; i < workers.size(); ++i) {
    replies.push_back(InBackground([&, i] { return Step(workers[i], gradients.at(i)); }));
  }
  for (size_t i = 1; i < replies.size(); ++i) Must(replies[i].get());
  return Must(replies[0].get());
}

Model TestServer::Create(const Tensors& params, OpenOptions options,
                         const std::string& model) const {
  return std::move(CreateSync(1, params, std::move(options), model).front());
}

std::vector<Model> TestServer::CreateSync(uint32_t workers, const Tensors& params,
                                          OpenOptions options, const std::string& model) const {
  if (!options.optimizer) options.optimizer = SGD{.lr = 1};
  options.mode = Sync{workers};
  std::vector<std::future<Model>> opening;
  opening.reserve(workers);
  for (uint32_t i = 0; i < workers; ++i) {
    options.worker = std::to_string(i);
    opening.push_back(InBackground(
        [&, options] { return Must(client_.Open(model, AsParams(params), options)); }));
  }
  std::vector<Model> opened;
  opened.reserve(workers);
  for (std::future<Model>& worker : opening) opened.push_back(worker.get());
  return opened;
}

Model TestServer::Resume(const std::string& worker, const std::string& model) const {
  return Must(client_.Open(model, {}, {.mode = Status(model).mode, .worker = worker}));
}

Tensors TestServer::Read(const std::string& model, const std::string& checkpoint) const {
  return Copy(Must(client_.Read(model, {.checkpoint = checkpoint})).params());
}

ModelStatus TestServer::Status(const std::string& model) const {
  return Must(client_.Status(model)).models.at(0);
}

PendingReply TestServer::Stage(Model& worker, Tensors gradients, StepOptions options) const {
  const std::string name = worker.worker();
  PendingReply reply =
      InBackground([&worker, gradients = std::move(gradients), options = std::move(options)] {
        return Step(worker, gradients, options);
      });
  AwaitPush(name);
  return reply;
}

void TestServer::AwaitPush(const std::string& worker) const {
  const auto has_pushed = [&] {
    const std::vector<WorkerStatus> seats = Status().workers;
    return std::any_of(seats.begin(), seats.end(), [&](const WorkerStatus& seat) {
      return seat.name == worker && seat.pushed;
    });
  };
  if (!Eventually(has_pushed)) Must(Timeout("no round holds a push from worker ", worker));
}

}  // namespace stepwell::testing
