#include "server/replica/row_readers.h"

#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::server {
namespace {

// A shard that is behind another is applying the same step, unless it has missed the decision.
constexpr absl::Duration kLongestCatchUp = absl::Milliseconds(250);

}  // namespace

void RowReaders::BeginChange() {
  const absl::MutexLock lock(&tables_.readers());
  before_ = current_;
  applying_ = true;
}

void RowReaders::Show(State state) {
  const absl::MutexLock lock(&tables_.readers());
  current_ = std::move(state);
  applying_ = false;
}

void RowReaders::Settle() {
  const absl::MutexLock lock(&tables_.readers());
  before_.reset();
}

void RowReaders::Close() {
  const absl::MutexLock lock(&tables_.readers());
  current_ = before_ = std::nullopt;
}

bool RowReaders::HasCacheFor(std::span<const RowRequest> requests) const {
  const absl::ReaderMutexLock lock(&tables_.readers());
  return tables_.HasCacheFor(requests);
}

absl::StatusOr<RowReaders::Found> RowReaders::LookUp(std::span<const RowRequest> requests,
                                                     const Options& options) const {
  Found found;
  Receipt receipt;
  {
    absl::Mutex& mu = tables_.readers();
    const absl::ReaderMutexLock lock(&tables_.readers());
    const auto reached = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return !current_ || current_->ticket >= options.ticket;
    };
    const auto applied = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return !applying_; };
    if (!reached()) mu.AwaitWithTimeout(absl::Condition(&reached), kLongestCatchUp);
    bool before = before_ && (applying_ || !current_->receipt.durable());
    if (before && !tables_.CanShowBefore(requests)) {
      mu.Await(absl::Condition(&applied));
      before = false;
    }
    if (!current_) return Unavailable("the model is leaving memory");
    const State& state = before ? *before_ : *current_;
    if (!state.committed) return Unavailable("rows are being written");

    const uint64_t held = options.since.value_or(UINT64_MAX);
    const int64_t since = held <= state.version.step() ? static_cast<int64_t>(held) : kNoStep;
    ASSIGN_OR_RETURN(found.batches,
                     tables_.LookUp(requests, {options.form, before, since, options.counted}));
    found.version = state.version;
    found.ticket = state.ticket;
    receipt = state.receipt;
  }
  RETURN_IF_ERROR(receipt.Await());
  return found;
}

}  // namespace stepwell::server
