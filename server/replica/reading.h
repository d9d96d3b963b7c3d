#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "server/partition/blob.h"
#include "server/partition/dense_partition.h"
#include "server/replica/log_writer.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// An update that is ready to be sent. It shows one step however long the sending takes.
struct Reading {
  v1::Update::Header header;  // Without `tensors`, which are the list's from `first_tensor` on.
  PinnedTensors tensors = {.list = std::make_shared<TensorList>()};
  std::optional<BlobReader> contents;  // Of the header's attachments, if they are to be sent.
  // If the header is `provisional`, the tensors before this position may be sent at once. All else
  // waits for the receipt.
  uint32_t provisional_tensors = 0;
  Receipt receipt;
};

// An update that only lists `tensors`.
inline Reading Listing(TensorListRef tensors, const v1::Version& version) {
  Reading reading{.tensors = {.list = std::move(tensors)}};
  *reading.header.mutable_version() = version;
  return reading;
}

// The answer to a lookup, whose `rows` are those of `version`.
inline Reading RowReading(PinnedTensors rows, const v1::Version& version) {
  Reading reading{.tensors = std::move(rows)};
  *reading.header.mutable_version() = version;
  reading.header.set_first_tensor(reading.tensors.list->size());
  return reading;
}

}  // namespace stepwell::server
