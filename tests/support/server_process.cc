#include "tests/support/server_process.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <utility>

#include "base/check.h"
#include "base/errors.h"
#include "tests/support/eventually.h"

namespace stepwell::testing {
namespace {

constexpr const char* kData = "data";
constexpr const char* kLog = "log";
constexpr const char* kPorts = "ports";

// Any port on a loopback address that no other test process uses, so that none of them can take the
// port of a server that is down. A pid has at most 22 bits.
std::string PrivateAddress() {
  const pid_t pid = getpid();
  return absl::StrCat("127.", 64 + (pid >> 16), ".", (pid >> 8) & 0xff, ".", pid & 0xff, ":0");
}

}  // namespace

std::string ProgramPath(const std::string& name) {
  return std::filesystem::path(STEPWELL_PROGRAM_DIR) / name;
}

ServerProcess::ServerProcess(Options options)
    : options_(std::move(options)), address_(PrivateAddress()), admin_address_(address_) {
  std::filesystem::create_directory(dir_.path() / kData);
  Restart();
  std::ifstream(dir_.path() / kPorts) >> address_ >> admin_address_;
}

ServerProcess::ServerProcess(std::vector<std::string> flags)
    : ServerProcess(Options{.flags = std::move(flags)}) {}

ServerProcess::~ServerProcess() {
  Kill();
  const std::string log = Log();
  for (const char* report : {"Sanitizer:", "runtime error:"}) {
    EXPECT_EQ(log.find(report), std::string::npos) << "a sanitizer reported on the server";
  }
  if (::testing::Test::HasFailure()) std::cerr << "The server's log:\n" << log;
}

pid_t ServerProcess::pid() const {
  STEPWELL_CHECK(process_ != nullptr);
  return process_->pid();
}

std::filesystem::path ServerProcess::data_dir() const {
  if (options_.disk_bytes == 0) return dir_.path() / kData;
  return absl::StrCat("/proc/", pid(), "/root", (dir_.path() / kData).string());
}

void ServerProcess::Kill() {
  if (process_ == nullptr) return;
  process_->Signal(SIGKILL);
  EXPECT_EQ(process_->Wait(), 128 + SIGKILL) << "the server ended by itself";
  process_.reset();
}

int ServerProcess::Terminate() {
  STEPWELL_CHECK(process_ != nullptr);
  process_->Signal(SIGTERM);
  return std::exchange(process_, nullptr)->Wait();
}

void ServerProcess::Restart() {
  if (const absl::Status status = TryRestart(); !status.ok()) {
    std::cerr << status.message() << '\n';
    std::abort();
  }
}

void ServerProcess::Restart(std::vector<std::string> flags) {
  options_.flags = std::move(flags);
  Restart();
}

absl::Status ServerProcess::TryRestart() {
  Kill();
  const std::filesystem::path ports = dir_.path() / kPorts;
  const std::filesystem::path log = dir_.path() / kLog;
  std::filesystem::remove(ports);
  const size_t earlier_output = Log().size();

  auto process = std::make_unique<Subprocess>(Command(), log, log);
  if (!Eventually([&] { return std::filesystem::exists(ports) || !process->running(); })) {
    return Timeout("the server did not become ready: ", Log().substr(earlier_output));
  }
  if (!std::filesystem::exists(ports)) {
    return Unavailable("the server exited with code ", process->Wait(), ": ",
                       Log().substr(earlier_output));
  }
  process_ = std::move(process);
  return absl::OkStatus();
}

std::string ServerProcess::Log() const { return ReadFile(dir_.path() / kLog); }

uint64_t ServerProcess::PeakRssBytes() const {
  std::ifstream status(absl::StrCat("/proc/", pid(), "/status"));
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  uint64_t kibibytes = 0;
  STEPWELL_CHECK(status >> kibibytes);
  return kibibytes << 10;
}

std::vector<std::string> ServerProcess::Command() const {
  const std::string data = dir_.path() / kData;
  std::vector<std::string> command;
  if (options_.disk_bytes != 0) {
    const std::string mount_then_run =
        absl::StrCat("mount -t tmpfs -o size=", options_.disk_bytes, R"( tmpfs "$0" && exec "$@")");
    command = {"unshare", "--map-root-user", "--mount", "sh", "-c", mount_then_run, data};
  }
  command.insert(command.end(),
                 {ProgramPath("stepwell-server"), "--listen", address_, "--admin", admin_address_,
                  "--data-dir", data, "--port-file", dir_.path() / kPorts});
  command.insert(command.end(), options_.flags.begin(), options_.flags.end());
  return command;
}

}  // namespace stepwell::testing
