#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "server/partition/blob.h"
#include "server/partition/dense_partition.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// An update that is ready to be sent. It shows one step however long the sending takes.
struct Reading {
  v1::Update::Header header;  // Without `tensors`, which are the list's from `first_tensor` on.
  PinnedTensors tensors = {.list = std::make_shared<TensorList>()};
  std::optional<BlobReader> contents;  // Of the header's attachments, if they are to be sent.
};

// The answer to a lookup, whose `rows` are those of `version`.
inline Reading RowReading(PinnedTensors rows, const v1::Version& version) {
  Reading reading{.tensors = std::move(rows)};
  *reading.header.mutable_version() = version;
  reading.header.set_first_tensor(reading.tensors.list->size());
  return reading;
}

}  // namespace stepwell::server
