#include <spdlog/spdlog.h>

#include <cstdlib>
#include <iostream>
#include <string>

#include "server/app/load_config.h"
#include "server/app/logging.h"
#include "server/app/run_server.h"

namespace {

// A mistake in the settings is reported plainly, as the log's format is one of them.
int RefuseSettings(const absl::Status& status) {
  constexpr int kUsageError = 2;
  std::cerr << "stepwell-server: " << status.message() << '\n';
  return kUsageError;
}

}  // namespace

int main(int argc, char** argv) {
  namespace server = stepwell::server;

  const auto line = server::ParseCommandLine({argv, argv + argc});
  if (!line.ok()) return RefuseSettings(line.status());
  if (!line->reply.empty()) {
    std::cout << line->reply;
    return EXIT_SUCCESS;
  }
  const auto config =
      server::LoadConfig(line->flags, [](const char* name) { return std::getenv(name); });
  if (!config.ok()) return RefuseSettings(config.status());

  server::StartLogging(config->log_format);
  if (const absl::Status status = server::RunServer(*config); !status.ok()) {
    spdlog::error("{}", std::string(status.message()));
    return EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}
