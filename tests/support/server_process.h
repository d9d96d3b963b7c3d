// The real stepwell-server, for tests. Link stepwell_live_server, which also builds the binary.

#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/config.h"
#include "absl/status/status.h"
#include "tests/support/http.h"
#include "tests/support/subprocess.h"
#include "tests/support/temp_dir.h"

namespace stepwell::testing {

// Whether this build runs under a sanitizer that keeps shadow memory.
#if defined(ABSL_HAVE_ADDRESS_SANITIZER) || defined(ABSL_HAVE_THREAD_SANITIZER)
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

// The path of one of this build's programs: "stepwell-server", "stepwell".
std::string ProgramPath(const std::string& name);

// A server with a temporary data directory, and addresses that it keeps across restarts.
//
// The test fails if the server ends without being asked to, or if a sanitizer reports on it. A
// failing test prints the server's log. Only address() and admin_address() are thread-safe.
class ServerProcess {
 public:
  struct Options {
    std::vector<std::string> flags;
    // If set, the data directory is a file system of this size, which lasts until the server ends.
    // Needs unprivileged user namespaces, or root.
    uint64_t disk_bytes = 0;
  };

  // Starts the server and waits until it is ready. Aborts, with its log, if it cannot.
  explicit ServerProcess(Options options);
  explicit ServerProcess(std::vector<std::string> flags = {});
  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;
  ~ServerProcess();

  const std::string& address() const { return address_; }
  const std::string& admin_address() const { return admin_address_; }

  // Of the running server.
  pid_t pid() const;

  // Where this process finds the server's files.
  std::filesystem::path data_dir() const;

  // Ends the server with SIGKILL, if it is running.
  void Kill();

  // Ends the server with SIGTERM, and returns its exit code.
  int Terminate();

  // Kills the server if it is running, starts it again and waits until it is ready.
  void Restart();
  void Restart(std::vector<std::string> flags);

  // Restart, for a server that may refuse to start: the error has its exit code and its output.
  absl::Status TryRestart();

  // Standard output and error, of every run so far.
  std::string Log() const;

  // A request to the admin port.
  HttpResponse Get(const std::string& path) const { return HttpGet(admin_address_, path); }

  // The most memory that the running server has had resident.
  uint64_t PeakRssBytes() const;

 private:
  std::vector<std::string> Command() const;

  Options options_;
  TempDir dir_;
  std::string address_;
  std::string admin_address_;
  std::unique_ptr<Subprocess> process_;  // Null while the server is meant to be down.
};

}  // namespace stepwell::testing
