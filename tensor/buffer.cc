#include "tensor/buffer.h"

#include <algorithm>

namespace stepwell {

BufferRef Device::Allocate(size_t bytes) { return std::make_shared<Buffer>(*this, bytes); }

BufferRef Device::Copy(const Buffer& source) {
  BufferRef copy = Allocate(source.size());
  std::copy_n(source.bytes().data(), source.size(), copy->bytes().data());
  return copy;
}

}  // namespace stepwell
