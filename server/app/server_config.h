#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "server/app/logging.h"
#include "server/net/host_port.h"
#include "server/replica/options.h"
#include "server/rpc/security.h"

namespace stepwell::server {

// What a user can choose about a server. settings.cc says how each field is set.
struct ServerConfig {
  HostPort listen = {"127.0.0.1", 7450};
  HostPort admin = {"127.0.0.1", 7451};
  std::filesystem::path data_dir = "stepwell-data";
  std::filesystem::path port_file;  // Empty for none.

  SecurityOptions security;
  // Allows what CheckExposure would refuse, and changes nothing else.
  bool insecure = false;

  // Its memory, threads and scratch directory are filled in at start-up, from the other fields.
  ModelOptions models;
  // If unset, what the machine allows.
  std::optional<uint64_t> memory_limit;
  std::optional<int> threads;

  std::filesystem::path memory_log;  // Empty for none.
  uint64_t memory_log_limit = uint64_t{256} << 20;

  std::string simd = "auto";
  LogFormat log_format = LogFormat::kText;
};

}  // namespace stepwell::server
