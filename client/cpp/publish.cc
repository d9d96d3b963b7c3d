// Publishing a version of a model, as deltas from the one before where those are smaller.

#include "client/cpp/publish.h"

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "base/errors.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/messages.h"
#include "proto/delta.h"
#include "proto/error_detail.h"
#include "proto/tensors.h"
#include "stepwell/client.h"

namespace stepwell {
inline namespace client {
namespace {

// How a tensor of one of safetensors' types is held. Empty for any other name.
std::optional<v1::DType> BitsOf(std::string_view dtype) {
  const auto among = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, dtype) > 0;
  };
  if (among({"F64", "I64", "U64", "C64"})) return v1::DTYPE_BITS64;
  if (among({"F32", "I32", "U32"})) return v1::DTYPE_BITS32;
  if (among({"BF16", "F16", "I16", "U16"})) return v1::DTYPE_BITS16;
  if (among({"I8", "U8", "BOOL", "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0"})) {
    return v1::DTYPE_BITS8;
  }
  return std::nullopt;
}

absl::Status DescribePublished(const PublishedTensor& tensor, v1::Tensor& spec) {
  RETURN_IF_ERROR(CheckName("tensor", tensor.name));
  for (const std::string& alias : tensor.aliases) {
    RETURN_IF_ERROR(CheckName("tensor", alias));
    spec.add_aliases(alias);
  }
  const std::optional<v1::DType> bits = BitsOf(tensor.dtype);
  if (!bits) {
    return InvalidArgument("tensor ", Quoted(tensor.name), " is of type ", Quoted(tensor.dtype),
                           "; give one of safetensors' types of whole bytes, such as BF16 or U8");
  }
  spec.set_name(tensor.name);
  spec.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
  spec.set_role(v1::ROLE_PUBLISHED);
  spec.set_dtype(*bits);
  spec.set_file_dtype(tensor.dtype);
  if (CheckedElementCount(spec) && ByteCount(spec) == tensor.bytes.size()) return absl::OkStatus();
  return InvalidArgument("tensor ", Quoted(tensor.name), " has type ", tensor.dtype, " and shape ",
                         DescribeShape(spec), ", which its ", tensor.bytes.size(),
                         " bytes do not fit");
}

absl::StatusOr<v1::PublishRequest> NewPublishRequest(const std::string& model,
                                                     const std::vector<PublishedTensor>& tensors,
                                                     const PublishOptions& options) {
  RETURN_IF_ERROR(CheckName("model", model));
  if (options.part >= options.parts) {
    return InvalidArgument("there is no part ", options.part, " of ", options.parts,
                           "; count parts from 0");
  }
  if (options.version == 0U) return InvalidArgument("versions start at 1");
  v1::PublishRequest request;
  request.set_model(model);
  request.set_request_id(RandomId());
  request.set_part(options.part);
  request.set_parts(options.parts);
  request.set_version(options.version.value_or(0));
  for (const PublishedTensor& tensor : tensors) {
    RETURN_IF_ERROR(DescribePublished(tensor, *request.add_tensors()));
  }
  return request;
}

// The delta for `span`, which starts `at` bytes into `tensor`, if it has a base and is smaller.
std::optional<std::string> DeltaOfSpan(const PublishedTensor& tensor, size_t width, size_t at,
                                       std::span<const std::byte> span,
                                       const PublishedCopies::Copies& bases) {
  const auto base = bases.find(tensor.name);
  if (base == bases.end() || base->second.dtype != tensor.dtype ||
      base->second.shape != tensor.shape) {
    return std::nullopt;
  }
  DeltaEncoder encoder(width);
  encoder.Add(std::span(base->second.bytes).subspan(at, span.size()), span);
  return encoder.Finish();
}

// One attempt. `request` lists `tensors`.
absl::StatusOr<uint64_t> SendVersion(const Connection& connection,
                                     const v1::PublishRequest& request,
                                     const std::vector<PublishedTensor>& tensors,
                                     const PublishedCopies::Copies& bases, Wait& wait) {
  const std::unique_ptr<Call> call = connection.Start("Publish");
  RETURN_IF_ERROR(call->Write(request, wait.deadline));
  v1::PublishRequest frame;
  for (int index = 0; index < request.tensors_size(); ++index) {
    const PublishedTensor& tensor = tensors[index];
    const v1::DType bits = request.tensors(index).dtype();
    const size_t width = ElementBytes(FromProto(bits));
    for (size_t at = 0; at < tensor.bytes.size(); at += kSpanBytes) {
      const auto span = tensor.bytes.subspan(at, std::min(kSpanBytes, tensor.bytes.size() - at));
      const std::optional<std::string> delta = DeltaOfSpan(tensor, width, at, span, bases);
      if ((delta ? delta->size() : span.size()) > call->room()) {
        RETURN_IF_ERROR(call->Write(frame, wait.deadline));
        frame.Clear();
      }
      v1::Slice& slice = *frame.add_slices();
      slice.set_index(index);
      slice.set_offset(at / width);
      slice.set_count(span.size() / width);
      slice.set_dtype(bits);
      if (delta) {
        slice.set_encoded_bytes(delta->size());
        std::ranges::copy(std::as_bytes(std::span(*delta)), call->Extend(delta->size()).begin());
      } else {
        call->Borrow(span);
      }
    }
  }
  return ConcludePublish(*call, frame, wait);
}

// Reuses the memory of `old`.
PublishedCopies::Copies CopiesOf(const std::vector<PublishedTensor>& tensors,
                                 PublishedCopies::Copies old) {
  PublishedCopies::Copies copies;
  for (const PublishedTensor& tensor : tensors) {
    std::vector<std::byte> bytes = std::move(old[tensor.name].bytes);
    bytes.assign(tensor.bytes.begin(), tensor.bytes.end());
    copies[tensor.name] = {tensor.dtype, tensor.shape, std::move(bytes)};
  }
  return copies;
}

}  // namespace

PublishedCopies::Copies PublishedCopies::Take(const std::string& model, uint32_t part) {
  const absl::MutexLock lock(&mu_);
  return std::exchange(models_[model][part], {});
}

void PublishedCopies::Put(const std::string& model, uint32_t part, Copies copies) {
  const absl::MutexLock lock(&mu_);
  models_[model][part] = std::move(copies);
}

void PublishedCopies::Forget(const std::string& model) {
  const absl::MutexLock lock(&mu_);
  models_.erase(model);
}

absl::StatusOr<uint64_t> ConcludePublish(Call& call, const v1::PublishRequest& last, Wait& wait) {
  RETURN_IF_ERROR(call.WriteLast(last, wait.deadline));
  v1::PublishResponse response;
  while (true) {
    RETURN_IF_ERROR(call.Read(response, wait.deadline));
    if (!response.has_waiting()) break;
    wait.reason = response.waiting().reason();
  }
  if (response.version() == 0) return BrokenProtocol("a version has no number");
  call.AwaitEnd(wait.deadline);
  return response.version();
}

absl::StatusOr<uint64_t> Client::Publish(const std::string& model,
                                         const std::vector<PublishedTensor>& tensors,
                                         const PublishOptions& options) const {
  ASSIGN_OR_RETURN(const v1::PublishRequest request, NewPublishRequest(model, tensors, options));
  PublishedCopies::Copies bases = published_->Take(model, options.part);
  Wait wait = connection_->StartWait();
  absl::StatusOr<uint64_t> version;
  const absl::Status status = connection_->Retry(wait, [&] {
    version = SendVersion(*connection_, request, tensors, bases, wait);
    if (DetailOf(version.status()).reason() != v1::ErrorDetail::REASON_WRONG_BASE) {
      return version.status();
    }
    // Send the part again without deltas. If any part of the version had a wrong base, every part
    // gets this error.
    bases.clear();
    return Unavailable(version.status().message());
  });
  if (status.ok()) bases = CopiesOf(tensors, std::move(bases));
  published_->Put(model, options.part, std::move(bases));
  RETURN_IF_ERROR(status);
  return version;
}

}  // namespace client
}  // namespace stepwell
