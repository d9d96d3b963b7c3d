// A real server, and a short way to drive it through the C++ client.
//
// Unless a test says otherwise, its model is named "m" and is stepped by SGD with a learning rate
// of 1. A parameter that starts at zero is then minus the sum of the gradients that were applied.

#pragma once

#include <future>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "stepwell/client.h"
#include "tests/e2e/tensors.h"
#include "tests/support/eventually.h"
#include "tests/support/server_process.h"
#include "tests/support/status_matchers.h"

namespace stepwell::testing {

inline const Tensors kOne = {{"w", {1}}};

// For the calls that set a scene: an error ends the test, from any depth and through any future.
inline void Must(const absl::Status& status, int line = __builtin_LINE(),
                 const char* file = __builtin_FILE()) {
  if (!status.ok()) throw std::runtime_error(Annotate(status, file, ":", line).ToString());
}
template <typename T>
T Must(absl::StatusOr<T> result, int line = __builtin_LINE(), const char* file = __builtin_FILE()) {
  Must(result.status(), line, file);
  return *std::move(result);
}

// Runs `function` on a thread of its own.
template <typename Function>
auto InBackground(Function function) {
  return std::async(std::launch::async, std::move(function));
}

using PendingReply = std::future<absl::StatusOr<Reply>>;

absl::StatusOr<Reply> Step(Model& worker, const Tensors& gradients,
                           const StepOptions& options = {});

// Pushes `gradients[i]` from `workers[i]`, all at once, and returns the first worker's reply.
Reply StepAll(std::vector<Model>& workers, const std::vector<Tensors>& gradients);

class TestServer : public ServerProcess {
 public:
  using ServerProcess::ServerProcess;

  const Client& client() const { return client_; }

  // Creates the model with one worker, "0".
  Model Create(const Tensors& params, OpenOptions options = {},
               const std::string& model = "m") const;

  // Creates the model with the workers "0", "1" and so on.
  std::vector<Model> CreateSync(uint32_t workers, const Tensors& params, OpenOptions options = {},
                                const std::string& model = "m") const;

  // Opens the model as a restarted worker does.
  Model Resume(const std::string& worker = "0", const std::string& model = "m") const;

  // The parameters as a new reader finds them.
  Tensors Read(const std::string& model = "m", const std::string& checkpoint = "") const;

  ModelStatus Status(const std::string& model = "m") const;

  // Starts a step in a round that cannot close yet, and returns once the server holds the push.
  PendingReply Stage(Model& worker, Tensors gradients, StepOptions options = {}) const;

  // Waits until the open round holds a push from `worker`.
  void AwaitPush(const std::string& worker) const;

 private:
  Client client_ =
      Must(Client::Connect(address(), {.timeout = kPatience, .connect_timeout = kPatience}));
};

}  // namespace stepwell::testing
