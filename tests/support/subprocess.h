// Running other programs from a test.

#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/notification.h"

namespace stepwell::testing {

// A child process. It is killed with this object, and with the test if that crashes.
class Subprocess {
 public:
  // Starts `command`, looking on PATH, and appends its two output streams to files, which may be
  // the same. It inherits no STEPWELL_* variable, and gets those in `environment` ("NAME=value").
  Subprocess(std::vector<std::string> command, const std::filesystem::path& out,
             const std::filesystem::path& err, std::vector<std::string> environment = {});
  Subprocess(const Subprocess&) = delete;
  Subprocess& operator=(const Subprocess&) = delete;
  ~Subprocess();

  pid_t pid() const { return pid_; }
  bool running() const { return !exited_.HasBeenNotified(); }

  // Harmless after the exit.
  void Signal(int signal) const;

  // The exit code, or 128 plus the signal that ended it. If the process outlasts kPatience, the
  // test fails and the process is killed.
  int Wait() const;

 private:
  pid_t pid_ = 0;
  int exit_code_ = 0;
  absl::Notification started_;
  absl::Notification exited_;
  // Linux sends the parent-death signal when the forking *thread* ends, so each child has its own.
  std::thread parent_;
};

struct ProgramResult {
  int exit_code = 0;
  std::string out;
  std::string err;
};

// Runs `command` to its end, with nothing on its standard input.
ProgramResult RunProgram(std::vector<std::string> command,
                         std::vector<std::string> environment = {});

// Empty if there is no such file.
std::string ReadFile(const std::filesystem::path& path);

}  // namespace stepwell::testing
