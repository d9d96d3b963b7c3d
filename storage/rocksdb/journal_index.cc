#include "storage/rocksdb/journal_index.h"

#include <algorithm>

namespace stepwell::storage {
namespace {

// Bounds the space that a truncation cannot free when no Cut came before it.
constexpr uint64_t kFullSegmentBytes = uint64_t{256} << 20;

}  // namespace

void JournalIndex::Add(uint64_t model, uint64_t position, Tail tail) {
  const absl::MutexLock lock(&mu_);
  Log& log = logs_[model];
  const Range held = log.positions.value_or(Range{position, position});
  log.positions = {std::min(held.first, position), std::max(held.last, position)};
  if (tail.segment == 0) return;

  log.segments[tail.segment] = position;
  if (log.claimed) log.open = tail;
  log.claimed = false;
  last_segment_ = std::max(last_segment_, tail.segment);
}

JournalIndex::Tail JournalIndex::Claim(uint64_t model) {
  const absl::MutexLock lock(&mu_);
  Log& log = logs_[model];
  if (log.open.segment == 0 || log.open.size >= kFullSegmentBytes) {
    log.open = {.segment = ++last_segment_};
  }
  log.claimed = true;
  return log.open;
}

void JournalIndex::Abandon(uint64_t model) {
  const absl::MutexLock lock(&mu_);
  Log& log = logs_[model];
  log.open = {};
  log.claimed = false;
}

void JournalIndex::Seal(uint64_t model) {
  const absl::MutexLock lock(&mu_);
  if (const auto log = logs_.find(model); log != logs_.end()) log->second.open = {};
}

std::optional<JournalIndex::Range> JournalIndex::Held(uint64_t model, uint64_t through) const {
  const absl::MutexLock lock(&mu_);
  const auto log = logs_.find(model);
  if (log == logs_.end()) return std::nullopt;
  const std::optional<Range>& held = log->second.positions;
  if (!held || held->first > through) return std::nullopt;
  return Range{held->first, std::min(held->last, through)};
}

std::vector<uint64_t> JournalIndex::Drop(uint64_t model, uint64_t through) {
  const absl::MutexLock lock(&mu_);
  Log& log = logs_[model];
  if (log.positions && log.positions->last > through) {
    log.positions->first = std::max(log.positions->first, through + 1);
  } else {
    log.positions.reset();
  }

  std::vector<uint64_t> unused;
  for (const auto& [segment, last_position] : log.segments) {
    const bool in_use = log.positions && last_position >= log.positions->first;
    if (!in_use && !(log.claimed && segment == log.open.segment)) unused.push_back(segment);
  }
  for (const uint64_t segment : unused) {
    log.segments.erase(segment);
    if (segment == log.open.segment) log.open = {};
  }
  if (!log.positions && !log.claimed) logs_.erase(model);
  return unused;
}

std::vector<uint64_t> JournalIndex::Models() const {
  const absl::MutexLock lock(&mu_);
  std::vector<uint64_t> models;
  for (const auto& [model, log] : logs_) {
    if (log.positions) models.push_back(model);
  }
  return models;
}

std::set<uint64_t> JournalIndex::Segments() const {
  const absl::MutexLock lock(&mu_);
  std::set<uint64_t> segments;
  for (const auto& [model, log] : logs_) {
    for (const auto& [segment, last_position] : log.segments) segments.insert(segment);
  }
  return segments;
}

}  // namespace stepwell::storage
