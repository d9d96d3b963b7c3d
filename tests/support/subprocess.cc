#include "tests/support/subprocess.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <fstream>
#include <sstream>
#include <string_view>
#include <utility>

#include "base/check.h"
#include "tests/support/eventually.h"
#include "tests/support/temp_dir.h"

namespace stepwell::testing {
namespace {

constexpr int kCannotExecute = 127;  // As a shell reports it.
constexpr int kSignalBase = 128;

std::vector<char*> NullTerminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& string : strings) pointers.push_back(string.data());
  pointers.push_back(nullptr);
  return pointers;
}

void Redirect(int descriptor, const char* path, int flags) {
  const int opened = open(path, flags | O_CLOEXEC, 0600);
  if (opened < 0 || dup2(opened, descriptor) < 0) _exit(kCannotExecute);
}

pid_t Spawn(char* const* arguments, char* const* variables, const char* out, const char* err) {
  const pid_t test = getpid();
  const pid_t child = fork();
  STEPWELL_CHECK(child >= 0);
  if (child > 0) return child;

  // The test has other threads, so nothing here may allocate or take a lock.
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != test) _exit(kCannotExecute);
  Redirect(STDIN_FILENO, "/dev/null", O_RDONLY);
  Redirect(STDOUT_FILENO, out, O_WRONLY | O_CREAT | O_APPEND);
  Redirect(STDERR_FILENO, err, O_WRONLY | O_CREAT | O_APPEND);
  execvpe(arguments[0], arguments, variables);
  _exit(kCannotExecute);
}

// Leaves the child a zombie, so that its pid cannot pass to a process that Signal would then hit.
int AwaitExit(pid_t child) {
  siginfo_t info{};
  while (waitid(P_PID, child, &info, WEXITED | WNOWAIT) != 0) STEPWELL_CHECK(errno == EINTR);
  return info.si_code == CLD_EXITED ? info.si_status : kSignalBase + info.si_status;
}

}  // namespace

Subprocess::Subprocess(std::vector<std::string> command, const std::filesystem::path& out,
                       const std::filesystem::path& err, std::vector<std::string> environment) {
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with("STEPWELL_")) environment.emplace_back(*variable);
  }
  const std::vector<char*> arguments = NullTerminated(command);
  const std::vector<char*> variables = NullTerminated(environment);
  parent_ = std::thread([&] {
    pid_ = Spawn(arguments.data(), variables.data(), out.c_str(), err.c_str());
    started_.Notify();
    exit_code_ = AwaitExit(pid_);
    exited_.Notify();
  });
  started_.WaitForNotification();
}

Subprocess::~Subprocess() {
  Signal(SIGKILL);
  parent_.join();
  waitpid(pid_, nullptr, 0);
}

void Subprocess::Signal(int signal) const { kill(pid_, signal); }

int Subprocess::Wait() const {
  if (!exited_.WaitForNotificationWithTimeout(kPatience)) {
    ADD_FAILURE() << "process " << pid_ << " did not exit";
    Signal(SIGKILL);
    exited_.WaitForNotification();
  }
  return exit_code_;
}

ProgramResult RunProgram(std::vector<std::string> command, std::vector<std::string> environment) {
  const TempDir dir;
  const std::filesystem::path out = dir.path() / "out";
  const std::filesystem::path err = dir.path() / "err";
  const int exit_code = Subprocess(std::move(command), out, err, std::move(environment)).Wait();
  return {.exit_code = exit_code, .out = ReadFile(out), .err = ReadFile(err)};
}

std::string ReadFile(const std::filesystem::path& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

}  // namespace stepwell::testing
