#pragma once

#include <cstdint>

namespace stepwell::server {

// What one model has reserved on this server.
struct ModelMemory {
  uint64_t total() const { return parameters + optimizer_state + gradient + tables; }

  uint64_t parameters = 0;  // And buffers.
  uint64_t optimizer_state = 0;
  uint64_t gradient = 0;
  uint64_t tables = 0;
};

}  // namespace stepwell::server
