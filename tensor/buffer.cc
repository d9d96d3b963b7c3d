#include "tensor/buffer.h"

#include <algorithm>

namespace stepwell {

BufferRef Device::Allocate(size_t bytes, const Origin& origin) {
  return std::make_shared<Buffer>(*this, bytes, origin);
}

BufferRef Device::Copy(const Buffer& source, const Origin& origin) {
  BufferRef copy = Allocate(source.size(), origin);
  std::copy_n(source.bytes().data(), source.size(), copy->bytes().data());
  source.device().Rest(source);
  Rest(*copy);
  return copy;
}

}  // namespace stepwell
