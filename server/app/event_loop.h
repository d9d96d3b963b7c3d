#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/signal_set.hpp>
#include <thread>

#include "absl/synchronization/notification.h"

namespace stepwell::server {

// The thread for signals and admin HTTP, which keeps answering while the main thread recovers or
// drains. Create it before any other thread: those then leave the stop signals to this one.
class EventLoop {
 public:
  EventLoop();
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;
  // Waits for the handler that is running, and drops the others.
  ~EventLoop();

  boost::asio::io_context& context() { return io_; }

  // Notified by the first SIGTERM, SIGINT or SIGHUP. Later ones are ignored, so that a stop is
  // never cut short because both a terminal and a parent process asked for it.
  const absl::Notification& stop_requested() const { return stop_requested_; }

 private:
  absl::Notification stop_requested_;
  boost::asio::io_context io_;
  boost::asio::signal_set signals_;
  std::thread thread_;
};

}  // namespace stepwell::server
