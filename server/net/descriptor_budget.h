// Shares out the process's file descriptors, so that clients cannot take those that storage and the
// probes need.
//
// The kernel always hands out the lowest free number. So a use that gives back any number from its
// ceiling up leaves all of those to the others, and nothing has to be counted. The limit is read
// each time, since `prlimit` can change it.

#pragma once

#include <cstdint>

namespace stepwell::server {

// What holds a descriptor for as long as a client likes.
enum class DescriptorUse : uint8_t {
  kConnection,  // To the gRPC port, or its shared memory.
  kSpill,       // A scratch file. These get some more, so that those who are connected can push.
};

// Whether `descriptor`, which has just been opened, may be kept for that use.
bool MayKeepDescriptor(int descriptor, DescriptorUse use);

// Whether a connection to the gRPC port would be kept now.
bool HasRoomForConnection();

// How many connections the admin port may have at once. At least one.
int AdminConnectionShare();

}  // namespace stepwell::server
