#pragma once

#include "server/shard/shard.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// An update that is ready to be sent. It shows one step however long the sending takes.
struct Reading {
  v1::Update::Header header;  // Without `tensors`, which are the list's from `first_tensor` on.
  PinnedTensors tensors;
};

}  // namespace stepwell::server
