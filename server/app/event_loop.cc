#include "server/app/event_loop.h"

#include <pthread.h>

#include <boost/asio/executor_work_guard.hpp>
#include <csignal>

namespace stepwell::server {
namespace {

// `how` is SIG_BLOCK or SIG_UNBLOCK. It holds for this thread, and those that it goes on to start.
void MaskStopSignals(int how) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGHUP);
  pthread_sigmask(how, &signals, nullptr);
}

bool IsIgnored(int signal) {
  struct sigaction action {};
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

}  // namespace

EventLoop::EventLoop() : signals_(io_, SIGTERM, SIGINT) {
  if (!IsIgnored(SIGHUP)) signals_.add(SIGHUP);  // Under nohup it stays ignored.
  signals_.async_wait([this](boost::system::error_code error, int) {
    if (!error) stop_requested_.Notify();
  });
  // Asio's handler does not restart system calls, so it must not interrupt a thread that writes.
  MaskStopSignals(SIG_BLOCK);
  thread_ = std::thread([this] {
    MaskStopSignals(SIG_UNBLOCK);
    const auto keep_running = boost::asio::make_work_guard(io_);
    io_.run();
  });
}

EventLoop::~EventLoop() {
  io_.stop();
  thread_.join();
}

}  // namespace stepwell::server
