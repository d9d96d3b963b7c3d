// Shares out the process's file descriptors, so that clients cannot take those that storage and the
// probes need.
//
// The kernel always hands out the lowest free number. Each use has a ceiling, and closes any new
// descriptor at or above it. That leaves the higher numbers to the other uses, with nothing to
// count. The limit is read each time, since `prlimit` can change it.

#pragma once

#include <cstdint>

namespace stepwell::server {

// The uses for which a client can hold a descriptor for as long as it likes.
enum class DescriptorUse : uint8_t {
  kConnection,  // A connection to the gRPC port, or its shared memory.
  kSpill,       // A scratch file. Its ceiling is higher, so connected clients can still push.
};

// Whether `descriptor`, which has just been opened, may be kept for that use.
bool MayKeepDescriptor(int descriptor, DescriptorUse use);

// Whether a connection to the gRPC port would be kept now.
bool HasRoomForConnection();

// How many connections the admin port may have at once. At least one.
int AdminConnectionShare();

}  // namespace stepwell::server
