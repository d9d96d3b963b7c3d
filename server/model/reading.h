#pragma once

#include <memory>
#include <optional>

#include "server/shard/blob.h"
#include "server/shard/shard.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// An update that is ready to be sent. It shows one step however long the sending takes.
struct Reading {
  v1::Update::Header header;  // Without `tensors`, which are the list's from `first_tensor` on.
  PinnedTensors tensors = {.list = std::make_shared<TensorList>()};
  std::optional<BlobReader> contents;  // Of the header's attachments, if they are to be sent.
};

}  // namespace stepwell::server
