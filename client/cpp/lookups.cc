#include "client/cpp/lookups.h"

#include <algorithm>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "client/cpp/replica.h"
#include "client/cpp/shard_split.h"
#include "client/cpp/shared_call.h"
#include "proto/read_elements.h"

namespace stepwell {
inline namespace client {
namespace {

// The protocol's limit. A larger lookup goes to the lead, which refuses it as a lone server does.
constexpr size_t kMostLookupIds = size_t{1} << 22;
// How often shards that are behind are asked again, before the lead is asked for everything.
constexpr int kLookupRepeats = 2;
// Shared memory costs the server megabytes, so a stream asks for it only after an answer this
// large.
constexpr size_t kAnswerWorthSharing = size_t{64} << 10;

}  // namespace

// Where the rows of one lookup go. Several shards may fill in their own rows at once.
class Lookups::Answer {
 public:
  Answer(size_t tables, v1::Rows::Form form) : form_(form), found_(tables) {}

  v1::Rows::Form form() const { return form_; }

  // Takes the floats of `rows` from `data`. They answer the ids of `asked` from number `first`.
  absl::Status Store(size_t table, const RowSpan& asked, size_t first, const RowSpan& rows,
                     Payload& data) {
    if (rows.form != form_ || rows.ids.size() > asked.count() - first) return Unwanted();
    ASSIGN_OR_RETURN(FoundRows* const found, MakeRoom(table, asked.ids.size(), rows.width));
    for (size_t row = 0; row < rows.ids.size(); ++row) {
      const size_t place = asked.PlaceOf(first + row);
      if (rows.ids[row] != asked.ids[place]) return Unwanted();
      if (HasSteps(form_)) found->steps[place] = rows.steps[row];
    }
    const size_t run = asked.picks ? 1 : rows.ids.size();
    for (size_t row = 0; row < rows.ids.size(); row += run) {
      const auto floats = std::span(found->floats)
                              .subspan(asked.PlaceOf(first + row) * rows.width, run * rows.width);
      ReadElements(data, FromProto(rows.wire), std::as_writable_bytes(floats));
    }
    return absl::OkStatus();
  }

  // Leaves the answer empty, for another attempt.
  std::vector<FoundRows> Take() {
    const absl::MutexLock lock(&mutex_);
    return std::exchange(found_, std::vector<FoundRows>(found_.size()));
  }

 private:
  static absl::Status Unwanted() {
    return BrokenProtocol("a lookup has rows that were not asked for");
  }

  // Only the first rows to come say how wide a table is.
  absl::StatusOr<FoundRows*> MakeRoom(size_t table, size_t count, uint32_t width) {
    const absl::MutexLock lock(&mutex_);
    FoundRows& found = found_[table];
    if (found.width == 0) {
      found.width = width;
      found.floats.resize(count * width);
      found.steps.resize(HasSteps(form_) ? count : 0);
    }
    if (width == 0 || width != found.width) return BrokenProtocol("a table's rows differ in width");
    return &found;
  }

  const v1::Rows::Form form_;
  absl::Mutex mutex_;
  std::vector<FoundRows> found_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<std::vector<FoundRows>> Lookups::Find(const std::vector<NamedIds>& wanted,
                                                     v1::Rows::Form form, Wait& wait) {
  std::vector<RowSpan> tables;
  tables.reserve(wanted.size());
  size_t count = 0;
  for (const auto& [name, ids] : wanted) {
    tables.push_back({.name = name, .form = v1::Rows::FORM_IDS, .ids = ids});
    count += ids.size();
  }
  const bool direct = streams_.size() > 1 && subject_.checkpoint.empty() && count <= kMostLookupIds;

  Answer answer(tables.size(), form);
  RETURN_IF_ERROR(connection_.Retry(wait, [&] {
    answer.Take();
    if (direct) {
      absl::Status status = AskOwners(tables, answer, wait);
      if (status.ok() || absl::Now() >= wait.deadline) return status;
      answer.Take();
    }
    return Ask(0, {.tables = tables}, answer, wait);
  }));
  return answer.Take();
}

void Lookups::Drop() {
  for (Stream& stream : streams_) stream = {};
}

absl::Status Lookups::AskOwners(std::span<const RowSpan> tables, Answer& answer, Wait& wait) {
  const ShardSplit split(tables, streams_.size());
  std::vector<size_t> owners;
  for (size_t shard = 0; shard < streams_.size(); ++shard) {
    if (shard == 0 || std::ranges::any_of(split.of(shard), &RowSpan::count))
      owners.push_back(shard);
  }

  std::vector<size_t> behind = owners;
  uint64_t highest = 0;
  for (int repeat = 0; repeat <= kLookupRepeats; ++repeat) {
    RETURN_IF_ERROR(connection_.OnShards(behind, wait, [&](size_t shard) {
      Wait own = {.deadline = wait.deadline};
      return Ask(shard, {.tables = split.of(shard), .direct = true, .state = highest}, answer,
                 shard == 0 ? wait : own);
    }));
    for (const size_t shard : owners) highest = std::max(highest, streams_[shard].state);
    behind = owners;
    std::erase_if(behind, [&](size_t shard) { return streams_[shard].state == highest; });
    if (behind.empty()) return absl::OkStatus();
  }
  return Unavailable("the shards are at different steps");
}

absl::Status Lookups::Ask(size_t shard, const Question& question, Answer& answer, Wait& wait) {
  absl::Status status = Send(shard, question, answer.form(), wait.deadline);
  if (status.ok()) status = Receive(streams_[shard], question.tables, answer, wait);
  if (!status.ok()) streams_[shard] = {};
  return status;
}

absl::Status Lookups::Send(size_t shard, const Question& question, v1::Rows::Form form,
                           absl::Time deadline) {
  Stream& stream = streams_[shard];
  v1::LookupRequest frame;
  if (!stream.call) {
    stream.call = connection_.Start("Lookup", shard);
    subject_.NameIn(frame);
  } else if (stream.wants_sharing && connection_.transport() == Transport::kAuto &&
             !std::exchange(stream.asked_to_share, true)) {
    ASSIGN_OR_RETURN(stream.call, TryToShareMemory(std::move(stream.call), frame, deadline));
  }
  for (const RowSpan& ids : question.tables) {
    if (shard > 0 && ids.count() == 0) continue;
    RETURN_IF_ERROR(WriteRowFrames(ids, frame, *stream.call, deadline));
  }
  frame.set_last(true);
  frame.set_records(form == v1::Rows::FORM_RECORDS);
  frame.mutable_encoding()->set_wire(subject_.wire);
  frame.set_direct(question.direct);
  frame.set_state(question.state);
  return stream.call->Write(frame, deadline);
}

absl::Status Lookups::Receive(Stream& stream, std::span<const RowSpan> tables, Answer& answer,
                              Wait& wait) {
  size_t table = 0;
  size_t received = 0;  // Of that table's rows.
  const auto awaits_rows = [&] {
    for (; table < tables.size() && received == tables[table].count(); ++table) received = 0;
    return table < tables.size();
  };

  Call& call = *stream.call;
  v1::Update frame;
  ASSIGN_OR_RETURN(const v1::Update::Header header, ReadHeader(call, frame, wait));
  stream.state = header.state();
  while (true) {
    stream.wants_sharing |= call.payload().size() >= kAnswerWorthSharing;
    for (const v1::Slice& slice : frame.slices()) {
      if (slice.count() == 0) continue;
      if (!awaits_rows()) return BrokenProtocol("a lookup has too many rows");
      ASSIGN_OR_RETURN(const RowSpan rows, stream.decoder.DecodeIds(slice, call.payload()));
      RETURN_IF_ERROR(answer.Store(table, tables[table], received, rows, call.payload()));
      received += rows.ids.size();
    }
    if (frame.last()) break;
    RETURN_IF_ERROR(call.Read(frame, wait.deadline));
  }
  return awaits_rows() ? BrokenProtocol("a lookup lacks rows") : absl::OkStatus();
}

}  // namespace client
}  // namespace stepwell
