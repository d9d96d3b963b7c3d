#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/connection.h"
#include "client/cpp/row_frames.h"
#include "client/cpp/subject.h"
#include "stepwell/tables.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// What a lookup finds in one table: a row for each id, in order.
struct FoundRows {
  uint32_t width = 0;
  std::vector<float> floats;
  std::vector<int64_t> steps;  // In FORM_RECORDS.
};

// A handle's Lookup calls, one to each shard, kept from one lookup to the next. For one thread at a
// time.
class Lookups {
 public:
  // The arguments must outlive it.
  Lookups(const Connection& connection, const Subject& subject)
      : connection_(connection), subject_(subject), streams_(connection.shards()) {}

  // The rows of each table, all of one step, in FORM_VALUES or FORM_RECORDS. Retries until `wait`
  // ends.
  absl::StatusOr<std::vector<FoundRows>> Find(const std::vector<NamedIds>& wanted,
                                              v1::Rows::Form form, Wait& wait);

  void Drop();

 private:
  class Answer;

  struct Stream {
    std::unique_ptr<Call> call;
    RowDecoder decoder;
    // Whether it has had an answer that was large enough to be worth shared memory.
    bool wants_sharing = false;
    bool asked_to_share = false;
    uint64_t state = 0;  // Update.Header.state of its last direct answer.
  };

  // What one shard is asked.
  struct Question {
    std::span<const RowSpan> tables;
    bool direct = false;
    uint64_t state = 0;
  };

  // Asks each shard for its own rows. Unavailable if they do not show the same step.
  absl::Status AskOwners(std::span<const RowSpan> tables, Answer& answer, Wait& wait);
  // One attempt. Different shards may be asked at once.
  absl::Status Ask(size_t shard, const Question& question, Answer& answer, Wait& wait);
  absl::Status Send(size_t shard, const Question& question, v1::Rows::Form form,
                    absl::Time deadline);
  static absl::Status Receive(Stream& stream, std::span<const RowSpan> tables, Answer& answer,
                              Wait& wait);

  const Connection& connection_;
  const Subject& subject_;
  std::vector<Stream> streams_;
};

}  // namespace client
}  // namespace stepwell
