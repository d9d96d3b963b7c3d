#include "client/cpp/step_streams.h"

#include <utility>

#include "base/status_macros.h"
#include "client/cpp/shard_split.h"
#include "client/cpp/shared_call.h"
#include "proto/frame_codec.h"
#include "proto/tensors.h"

namespace stepwell {
inline namespace client {
namespace {

bool IsLarge(std::span<const Outgoing> values, std::span<const RowSpan> rows) {
  size_t bytes = 0;
  for (const Outgoing& tensor : values) bytes += CountOf(tensor.values) * sizeof(float);
  for (const RowSpan& table : rows) bytes += table.MostBytes();
  return bytes > kUnannouncedBytes;
}

}  // namespace

absl::StatusOr<v1::Outcome> StepStreams::Exchange(const Push& push, Replica& replica, Wait& wait) {
  absl::StatusOr<v1::Outcome> outcome = Converse(push, replica, wait);
  // Either way, gRPC has let go of the user's values afterwards.
  for (Stream& stream : streams_) {
    if (!outcome.ok() || !stream.call->GiveBack(wait.deadline)) stream.call.reset();
  }
  return outcome;
}

void StepStreams::Drop() {
  for (Stream& stream : streams_) stream.call.reset();
}

absl::StatusOr<v1::Outcome> StepStreams::Converse(const Push& push, Replica& replica, Wait& wait) {
  if (streams_.size() == 1) {
    RETURN_IF_ERROR(WriteValues(0, push.tensors, push.rows, wait.deadline));
  } else {
    const ShardSplit split(push.rows, streams_.size());
    RETURN_IF_ERROR(connection_.OnEachShard(wait, [&](size_t shard) {
      return StagePart(shard, push, split.of(shard), replica, wait.deadline);
    }));
  }

  // This is what puts the push in its round, so it comes after every shard has its part.
  Stream& lead = streams_.front();
  *lead.frame.mutable_push() = push.header;
  if (const auto& held = replica.held()) *lead.frame.mutable_push()->mutable_held() = *held;
  RETURN_IF_ERROR(lead.call->Write(lead.frame, wait.deadline));

  return replica.Receive(*lead.call, wait, connection_,
                         [&](size_t shard, const std::string& claim, v1::Update& first) {
                           return ClaimPart(shard, claim, first, wait.deadline);
                         });
}

absl::StatusOr<Call*> StepStreams::ClaimPart(size_t shard, const std::string& claim,
                                             v1::Update& first, absl::Time deadline) {
  Stream& stream = streams_[shard];
  if (stream.answers_ahead) {
    Wait wait = {.deadline = deadline};
    ASSIGN_OR_RETURN(const v1::Update::Header header, ReadHeader(*stream.call, first, wait));
    if (header.claim() == claim) return stream.call.get();
    while (!first.last()) RETURN_IF_ERROR(stream.call->Read(first, deadline));
  }
  stream.frame.Clear();
  stream.frame.set_claim(claim);
  RETURN_IF_ERROR(stream.call->Write(stream.frame, deadline));
  RETURN_IF_ERROR(stream.call->Read(first, deadline));
  return stream.call.get();
}

// Leaves the last frame for the caller to complete and write.
absl::Status StepStreams::WriteValues(size_t shard, std::span<const Outgoing> values,
                                      std::span<const RowSpan> rows, absl::Time deadline) {
  std::unique_ptr<Call>& call = streams_[shard].call;
  v1::StepRequest& frame = streams_[shard].frame;
  frame.Clear();
  if (!call) {
    call = connection_.Start("Step", shard);
    *frame.mutable_session() = seat_.session();
    if (connection_.transport() == Transport::kAuto) {
      ASSIGN_OR_RETURN(call, TryToShareMemory(std::move(call), std::exchange(frame, {}), deadline));
    }
  }
  if (!call->shares_memory() && IsLarge(values, rows)) {
    RETURN_IF_ERROR(call->Write(frame, deadline));
    frame.Clear();
  }
  RETURN_IF_ERROR(WriteLeadingFrames(values, frame, *call, deadline));
  for (const RowSpan& table : rows) {
    // The lead needs a slice of each table, to know which ones the step reaches.
    if (shard > 0 && table.count() == 0) continue;
    RETURN_IF_ERROR(WriteRowFrames(table, frame, *call, deadline));
  }
  return absl::OkStatus();
}

absl::Status StepStreams::StagePart(size_t shard, const Push& push, std::span<const RowSpan> rows,
                                    const Replica& replica, absl::Time deadline) {
  std::vector<Outgoing> parts = push.tensors;
  for (Outgoing& each : parts) {
    const v1::Tensor& tensor = replica.tensor(each.index);
    if (std::cmp_not_equal(tensor.cuts_size(), streams_.size() + 1)) {
      return BrokenProtocol(Describe(tensor), " is not cut for ", streams_.size(), " shards");
    }
    const Part part = PartOf(tensor, shard);
    each.offset = part.offset;
    std::visit([&](auto& values) { values = values.subspan(part.offset, part.count); },
               each.values);
  }
  auto& [call, frame, answers_ahead] = streams_[shard];
  // A failure drops every stream, so one that is open has not had this push before.
  answers_ahead = call && seat_.mode().has_sync() && replica.held();
  RETURN_IF_ERROR(WriteValues(shard, parts, rows, deadline));

  if (shard > 0) {
    frame.mutable_push()->set_sequence(push.header.sequence());
    frame.mutable_push()->set_skip(push.header.skip());
    *frame.mutable_push()->mutable_encoding() = push.header.encoding();
    frame.mutable_push()->set_answer_ahead(answers_ahead);
    if (answers_ahead) *frame.mutable_push()->mutable_held() = *replica.held();
  }
  RETURN_IF_ERROR(call->Write(frame, deadline));
  frame.Clear();
  if (shard == 0) {
    // gRPC sends the frame only while this thread waits on it. The next write reports a failure.
    static_cast<void>(call->GiveBack(deadline));
    return absl::OkStatus();
  }
  v1::Update answer;
  RETURN_IF_ERROR(call->Read(answer, deadline));
  return answer.staged() ? absl::OkStatus() : BrokenProtocol("a follower answered with an update");
}

}  // namespace client
}  // namespace stepwell
