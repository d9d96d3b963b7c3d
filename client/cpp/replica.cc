#include "client/cpp/replica.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <numeric>
#include <span>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/row_frames.h"
#include "proto/tensors.h"

namespace stepwell {
inline namespace client {
namespace {

// Vectorized code may sum in an order that depends on alignment, so every process gets the same.
constexpr size_t kAlignment = 64;

bool CanHold(const v1::Tensor& tensor) {
  if (IsTableSpec(tensor)) return tensor.dtype() == v1::DTYPE_F32 && HasTableShape(tensor);
  if (tensor.role() == v1::ROLE_PARAMETER) return tensor.dtype() == v1::DTYPE_F32;
  if (tensor.role() == v1::ROLE_PUBLISHED) return IsBits(tensor.dtype());
  return tensor.role() == v1::ROLE_BUFFER &&
         (tensor.dtype() == v1::DTYPE_F32 || tensor.dtype() == v1::DTYPE_I64);
}

bool CanTravelAs(const v1::Tensor& tensor, v1::DType dtype) {
  if (tensor.dtype() != v1::DTYPE_F32) return dtype == tensor.dtype();
  return IsElementType(dtype) && dtype != v1::DTYPE_I64;
}

}  // namespace

absl::StatusOr<v1::Update::Header> ReadHeader(Call& call, v1::Update& frame, Wait& wait) {
  do {
    RETURN_IF_ERROR(call.Read(frame, wait.deadline));
    wait.reason = frame.waiting().reason();
  } while (frame.has_waiting());
  if (!frame.has_header()) return BrokenProtocol("an update has no header");
  return std::move(*frame.mutable_header());
}

absl::StatusOr<std::unique_ptr<Call>> PullPart(const Connection& connection, size_t shard,
                                               const v1::PullRequest& request,
                                               const std::string& claim, absl::Time deadline) {
  v1::PullRequest part;
  part.set_model(request.has_session() ? request.session().model() : request.model());
  part.set_claim(claim);
  *part.mutable_encoding() = request.encoding();
  std::unique_ptr<Call> call = connection.Start("Pull", shard);
  RETURN_IF_ERROR(call->WriteLast(part, deadline));
  return call;
}

absl::StatusOr<v1::Outcome> Replica::Receive(Call& call, Wait& wait) {
  ASSIGN_OR_RETURN(v1::Update::Header header, ReadHeader(call, frame_, wait));
  RETURN_IF_ERROR(Begin(header, 1));
  RETURN_IF_ERROR(StorePart(0, call, frame_, wait.deadline));
  RETURN_IF_ERROR(Complete(header));
  return std::move(*header.mutable_outcome());
}

absl::StatusOr<v1::Outcome> Replica::Receive(Call& lead, Wait& wait, const Connection& connection,
                                             ClaimPart claim) {
  if (connection.shards() == 1) return Receive(lead, wait);
  ASSIGN_OR_RETURN(v1::Update::Header header, ReadHeader(lead, frame_, wait));
  RETURN_IF_ERROR(Begin(header, connection.shards()));
  RETURN_IF_ERROR(connection.OnEachShard(wait, [&](size_t shard) {
    if (shard == 0) return StorePart(0, lead, frame_, wait.deadline);
    v1::Update frame;
    ASSIGN_OR_RETURN(Call* const call, claim(shard, header.claim(), frame));
    return StorePart(shard, *call, frame, wait.deadline);
  }));
  RETURN_IF_ERROR(Complete(header));
  return std::move(*header.mutable_outcome());
}

absl::Status Replica::StorePart(size_t shard, Call& call, v1::Update& frame, absl::Time deadline) {
  while (true) {
    for (const v1::Slice& slice : frame.slices()) {
      RETURN_IF_ERROR(Store(shard, slice, call.payload()));
    }
    if (call.payload().size() > 0) return BrokenProtocol("a frame has more data than slices");
    if (frame.last()) return absl::OkStatus();
    RETURN_IF_ERROR(call.Read(frame, deadline));
  }
}

absl::Status Replica::Pull(const Connection& connection, v1::PullRequest request, Wait& wait) {
  return connection.Retry(wait, [&]() -> absl::Status {
    // If the last attempt emptied `held_`, the server had begun to answer, so the wait is over.
    if (request.has_held() && !held_) request.clear_after();
    request.clear_held();
    if (held_) *request.mutable_held() = *held_;
    request.clear_resend();
    for (uint32_t index = 0; uncommitted_ && index < size(); ++index) request.add_resend(index);
    std::vector<std::unique_ptr<Call>> calls(connection.shards());
    calls[0] = connection.Start("Pull");
    RETURN_IF_ERROR(calls[0]->WriteLast(request, wait.deadline));
    const auto claim = [&](size_t shard, const std::string& bytes,
                           v1::Update& first) -> absl::StatusOr<Call*> {
      ASSIGN_OR_RETURN(calls[shard], PullPart(connection, shard, request, bytes, wait.deadline));
      RETURN_IF_ERROR(calls[shard]->Read(first, wait.deadline));
      return calls[shard].get();
    };
    RETURN_IF_ERROR(Receive(*calls[0], wait, connection, claim).status());
    for (const std::unique_ptr<Call>& call : calls) call->AwaitEnd(wait.deadline);
    return absl::OkStatus();
  });
}

bool Replica::Holds(const void* memory) const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    const auto start = reinterpret_cast<uintptr_t>(entry.memory.get());
    return reinterpret_cast<uintptr_t>(memory) - start <
           entry.count * ElementBytes(FromProto(entry.tensor.dtype()));
  });
}

std::optional<uint32_t> Replica::Find(const std::string& name) const {
  const auto found = positions_.find(name);
  if (found == positions_.end()) return std::nullopt;
  return found->second;
}

absl::Status Replica::Begin(const v1::Update::Header& header, size_t shards) {
  staged_.assign(shards, {});
  if (shown_) entries_ = *std::exchange(shown_, std::nullopt);
  const v1::Version& next = header.version();
  const bool continues = held_ && next.generation() == held_->generation();
  // A staged update leaves the old generation whole. If it fails, the next pull still names that
  // generation, so the server answers at once and does not wait for a step after the old one.
  if (!continues && !StagesUpdate()) held_.reset();
  if (continues && next.step() < held_->step()) {
    return StateLost("the server is at step ", next.step(), ", but had reached step ",
                     held_->step(), "; check that it has its own data directory");
  }
  if (!header.tensors().empty() || next.tensors() != entries_.size()) {
    RETURN_IF_ERROR(Relist(header));
  }
  for (Entry& entry : entries_) std::ranges::fill(entry.received, 0);
  uncommitted_ |= header.provisional();
  return absl::OkStatus();
}

absl::Status Replica::Relist(const v1::Update::Header& header) {
  const size_t first = header.first_tensor();
  if (first > entries_.size() || first + header.tensors().size() != header.version().tensors()) {
    return BrokenProtocol("an update's list of tensors does not continue the client's");
  }

  // All that can fail comes first, so that a failure leaves every view as it was.
  const uint64_t generation = header.version().generation();
  std::vector<Entry> listed;
  absl::flat_hash_set<std::string> names;
  for (const v1::Tensor& tensor : header.tensors()) {
    if (!tensor.removed() &&
        (!names.insert(tensor.name()).second || Find(tensor.name()).value_or(first) < first)) {
      return BrokenProtocol("an update lists ", Describe(tensor), " twice");
    }
    ASSIGN_OR_RETURN(Entry entry,
                     NewEntry(tensor, Predecessor(tensor, first + listed.size(), generation)));
    listed.push_back(std::move(entry));
  }

  if (StagesUpdate()) shown_ = entries_;
  entries_.resize(first);
  std::ranges::move(listed, std::back_inserter(entries_));
  if (!shown_) RebuildViews(generation);
  return absl::OkStatus();
}

const Replica::Entry* Replica::Predecessor(const v1::Tensor& tensor, size_t index,
                                           uint64_t generation) const {
  // Within a generation a trained tensor keeps its position. Otherwise only a name is kept.
  if (generation != listed_generation_ || tensor.role() == v1::ROLE_PUBLISHED) {
    index = tensor.removed() ? entries_.size() : Find(tensor.name()).value_or(entries_.size());
  }
  if (index >= entries_.size()) return nullptr;
  const Entry& old = entries_[index];
  const bool alike = old.count == ElementCount(tensor) && old.tensor.dtype() == tensor.dtype();
  // A removed tensor keeps its memory, since the user may still hold a view of it.
  return alike || tensor.removed() ? &old : nullptr;
}

absl::StatusOr<Replica::Entry> Replica::NewEntry(const v1::Tensor& tensor,
                                                 const Entry* predecessor) {
  const std::optional<uint64_t> count = CheckedElementCount(tensor);
  if (!count || !CanHold(tensor) || !HasSoundCuts(tensor) || (tensor.removed() && *count > 0)) {
    return BrokenProtocol(Describe(tensor), " has an impossible shape, type or role");
  }
  Entry entry = {.tensor = tensor, .count = *count};
  entry.received.resize(std::max(tensor.cuts_size() - 1, 1));
  if (predecessor != nullptr) {
    entry.memory = predecessor->memory;
    return entry;
  }

  const size_t bytes =
      (*count * ElementBytes(FromProto(tensor.dtype())) / kAlignment + 1) * kAlignment;
  entry.memory.reset(static_cast<std::byte*>(std::aligned_alloc(kAlignment, bytes)), std::free);
  if (!entry.memory) {
    return ResourceExhausted("this process has no memory for the ", FormatBytes(bytes), " of ",
                             Describe(tensor));
  }
  std::memset(entry.memory.get(), 0, bytes);
  return entry;
}

void Replica::RebuildViews(uint64_t generation) {
  listed_generation_ = generation;
  positions_.clear();
  for (uint32_t index = 0; index < entries_.size(); ++index) {
    const auto& [tensor, count, memory, received] = entries_[index];
    if (tensor.removed()) continue;
    positions_[tensor.name()] = index;
    if (IsTableSpec(tensor)) continue;
    shapes_[tensor.name()].assign(tensor.shape().begin(), tensor.shape().end());
    const std::span floats(reinterpret_cast<const float*>(memory.get()), count);
    if (tensor.role() == v1::ROLE_PUBLISHED) {
      published_[tensor.name()] = {
          .name = tensor.name(),
          .dtype = tensor.file_dtype(),
          .shape = shapes_[tensor.name()],
          .bytes = {memory.get(), count * ElementBytes(FromProto(tensor.dtype()))},
          .aliases = {tensor.aliases().begin(), tensor.aliases().end()}};
    } else if (tensor.role() == v1::ROLE_PARAMETER) {
      params_[tensor.name()] = floats;
    } else if (tensor.dtype() == v1::DTYPE_F32) {
      buffers_[tensor.name()] = floats;
    } else {
      buffers_[tensor.name()] = std::span(reinterpret_cast<const int64_t*>(memory.get()), count);
    }
  }

  // The maps are edited and never cleared, since the user may hold references into them.
  const auto lacks = [this](const std::string& name, v1::Role role) {
    const std::optional<uint32_t> index = Find(name);
    return !index || tensor(*index).role() != role;
  };
  std::erase_if(params_, [&](const auto& view) { return lacks(view.first, v1::ROLE_PARAMETER); });
  std::erase_if(buffers_, [&](const auto& view) { return lacks(view.first, v1::ROLE_BUFFER); });
  std::erase_if(published_,
                [&](const auto& view) { return lacks(view.first, v1::ROLE_PUBLISHED); });
  std::erase_if(shapes_, [&](const auto& shape) {
    return !params_.contains(shape.first) && !buffers_.contains(shape.first) &&
           !published_.contains(shape.first);
  });
}

absl::Status Replica::Store(size_t shard, const v1::Slice& slice, Payload& data) {
  if (slice.index() >= entries_.size()) return BrokenProtocol("a slice is of no known tensor");
  Entry& entry = entries_[slice.index()];
  if (shard >= entry.received.size()) return BrokenProtocol("a slice is from no known shard");
  uint64_t& received = entry.received[shard];
  const Part part = PartOf(entry.tensor, shard);
  if (slice.offset() != part.offset + received || slice.count() > part.count - received) {
    return BrokenProtocol("a slice of ", Describe(entry.tensor), " is out of order or of range");
  }
  if (!CanTravelAs(entry.tensor, slice.dtype())) {
    return BrokenProtocol("a slice of ", Describe(entry.tensor), " has the wrong type");
  }
  const DType sent = FromProto(slice.dtype());
  const bool is_delta = slice.encoded_bytes() > 0;
  if (is_delta && !held_) return BrokenProtocol("a delta came to a client that holds no base");
  if ((is_delta ? slice.encoded_bytes() : slice.count() * ElementBytes(sent)) > data.size()) {
    return BrokenProtocol("a frame has less data than slices");
  }

  const DType held = FromProto(entry.tensor.dtype());
  const std::span target(entry.memory.get() + slice.offset() * ElementBytes(held),
                         slice.count() * ElementBytes(held));
  received += slice.count();
  if (is_delta || StagesUpdate()) return staged_[shard].Add(slice, data, held, target);
  StoreElements(data, sent, held, target);
  return absl::OkStatus();
}

absl::Status Replica::Complete(const v1::Update::Header& header) {
  std::vector<StagedSlices> staged = std::exchange(staged_, {});
  const bool revised = !held_ || held_->generation() != header.version().generation() ||
                       held_->revision() != header.version().revision();
  const size_t known = revised ? 0 : held_->tensors();
  for (size_t index = 0; index < entries_.size(); ++index) {
    const Entry& entry = entries_[index];
    const uint64_t received = std::reduce(entry.received.begin(), entry.received.end());
    const bool unchanged = index < known && received == 0;
    if (!unchanged && received != entry.count) {
      return BrokenProtocol("an update lacks values of ", Describe(entry.tensor));
    }
  }
  if (!std::ranges::all_of(staged, &StagedSlices::fits)) {
    held_.reset();
    return Unavailable("a delta failed its checksum, so the whole model is needed");
  }
  for (StagedSlices& slices : staged) slices.Apply();
  if (std::exchange(shown_, std::nullopt)) RebuildViews(header.version().generation());
  held_ = version_ = header.version();
  uncommitted_ = false;
  finished_ = header.finished();
  return absl::OkStatus();
}

}  // namespace client
}  // namespace stepwell
