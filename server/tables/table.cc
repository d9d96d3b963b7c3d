#include "server/tables/table.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/error_detail.h"
#include "proto/tensors.h"

namespace stepwell::server {
namespace {

// Copying the rows of each step is worth it for this long after a lookup has met one.
constexpr absl::Duration kContentionLasts = absl::Seconds(10);
constexpr absl::Duration kQuickestLookUp = absl::Microseconds(100);

uint64_t RowsIn(const stored::Manifest& manifest, const RowMap& map) {
  const auto found = manifest.row_counts().find(map.store());
  return found == manifest.row_counts().end() ? 0 : found->second;
}

void Ignore(std::span<const Record> /*heads*/) {}

}  // namespace

absl::Status FeedBroken(const std::string& why) {
  return WithDetail(RolledBack(why, "; scan the whole table, and follow it from there"),
                    v1::ErrorDetail::REASON_FEED_BROKEN);
}

bool IsFeedBroken(const absl::Status& status) {
  return DetailOf(status).reason() == v1::ErrorDetail::REASON_FEED_BROKEN;
}

Table::Table(RowSpace& space, absl::Mutex& readers, uint32_t index, const v1::Tensor& spec,
             int64_t now, int64_t earliest_since)
    : readers_(readers),
      description_(Describe(spec)),
      records_(space, readers, index, spec),
      spec_(spec),
      now_(now),
      lifetime_(LifetimeAt(now)),
      history_(earliest_since, spec.table()) {
  if (spec.table().max_rows() > 0) ages_.emplace(now, lifetime_);
}

Lifetime Table::LifetimeAt(int64_t step) const {
  return Lifetime::At(step, spec_.table().expire_after(), spec_.table().cutoff());
}

absl::Status Table::MoveTo(v1::Device device, uint64_t cache_bytes) {
  if (device == v1::DEVICE_CPU) {
    for (RowMap* map : records_.maps()) {
      absl::Status moved = map->MoveToMemory();
      if (moved.ok()) continue;
      MoveTo(v1::DEVICE_DISK, spec_.table().cache_bytes()).IgnoreError();
      return moved;
    }
    return absl::OkStatus();
  }
  // Sightings get a tenth of the cache. Departed rows are seldom read again, and get none.
  const uint64_t for_counts = spec_.table().admit_after() > 1 ? (cache_bytes + 9) / 10 : 0;
  RETURN_IF_ERROR(records_.rows.MoveToDisk(
      std::max(cache_bytes - for_counts, std::min<uint64_t>(cache_bytes, 1))));
  RETURN_IF_ERROR(records_.sightings.MoveToDisk((cache_bytes + 9) / 10));
  return records_.departed.MoveToDisk(1);
}

absl::Status Table::Load(const stored::Manifest& manifest) {
  for (RowMap* map : records_.maps()) RETURN_IF_ERROR(map->Load(RowsIn(manifest, *map)));
  const auto state = manifest.tables().find(records_.index);
  if (state == manifest.tables().end()) return absl::OkStatus();
  history_.Load(state->second);
  return ages_ ? ages_->Merge(state->second) : absl::OkStatus();
}

uint64_t Table::MemoryFor(const stored::Manifest& manifest) const {
  uint64_t bytes = 0;
  for (const RowMap* map : {&records_.rows, &records_.sightings, &records_.departed}) {
    bytes += map->MemoryFor(RowsIn(manifest, *map));
  }
  return bytes;
}

void Table::Save(stored::TableState& state) const {
  history_.Save(state);
  if (ages_) ages_->Save(state);
}

void Table::Settle() {
  plan_.reset();
  if (before_) {
    std::optional<Before> dropped;  // Its rows are freed after the lock.
    const absl::MutexLock lock(&readers_);
    dropped.swap(before_);
  }
  for (RowMap* map : records_.maps()) map->ReleaseAll();
  // No steps may come to sweep what a lower bound or a large write has evicted.
  if (ages_ && !on_disk() && records_.rows.size() > 2 * ages_->rows() + 4096) {
    SweepRows(SIZE_MAX).IgnoreError();
  }
}

absl::Status Table::Sweep(size_t about) {
  if (about == SIZE_MAX) return SweepRows(SIZE_MAX);
  // Rows die about as fast as they come, or as fast as they can expire. At these paces a tour ends
  // before a half of them have.
  const uint64_t life = spec_.table().expire_after();
  const uint64_t dying = 3 * newcomers_ + (life == 0 ? 0 : 2 * records_.rows.size() / life);
  const size_t count = 256 + std::min<uint64_t>(dying, 3 * about);
  RETURN_IF_ERROR(SweepRows(count));
  return TrimHistory(2 * count + about);
}

absl::Status Table::SweepRows(size_t count) {
  if (lifetime_ == Lifetime()) return absl::OkStatus();
  const auto dead = [this](const Record& record) { return !lifetime_.Keeps(record); };
  if (records_.sightings.size() > 0) {
    RETURN_IF_ERROR(records_.sightings.Sweep(count, dead, Ignore).status());
  }
  return records_.rows.Sweep(count, dead, [this](auto heads) { NoteDepartures(heads); }).status();
}

RowSelection Table::Since(int64_t step) const {
  if (step < history_.earliest()) return {.now = lifetime_};
  return {lifetime_, step, history_.At(step)};
}

void Table::NoteDepartures(std::span<const Record> heads) {
  const RowSelection remembered = Since(history_.earliest());
  std::vector<Record> news;
  std::vector<int64_t> ids;
  for (const Record& head : heads) {
    if (remembered.HasLeft(head)) ids.push_back(news.emplace_back(head).id);
  }
  RowMap& departed = records_.departed;
  const auto slots = departed.Acquire(ids, RowMap::Intent::kWrite);
  if (slots.ok()) {
    const absl::MutexLock lock(&readers_);
    for (size_t i = 0; i < news.size(); ++i) {
      departed.SetHead((*slots)[i], news[i].touched, news[i].changed);
    }
  } else {
    ForgetHistoryBefore(now_ + 1);
  }
  departed.ReleaseAll();
}

// Bounds the history. A feed with more departures than the table has rows costs more than a whole
// scan.
absl::Status Table::TrimHistory(size_t count) {
  RowMap& departed = records_.departed;
  const auto too_many = [&] {
    return departed.size() > records_.rows.size() &&
           departed.MemoryFor(departed.size()) > records_.space.budget.limit() / 32;
  };
  if (!too_many()) return absl::OkStatus();
  const RowSelection remembered = Since(history_.earliest());
  const auto forgotten = [&](const Record& head) { return !remembered.HasLeft(head); };
  ASSIGN_OR_RETURN(const bool toured, departed.Sweep(count, forgotten, Ignore));
  if (toured && too_many()) ForgetHistoryBefore(std::midpoint(now_, history_.earliest()));
  return absl::OkStatus();
}

void Table::ForgetHistoryBefore(int64_t step) {
  const absl::MutexLock lock(&readers_);
  history_.ForgetBefore(step);
}

void Table::Begin(int64_t now, int64_t next) {
  if (now != now_) {  // A follower learns from its first change where an imported model started.
    const absl::MutexLock lock(&readers_);
    lifetime_ = LifetimeAt(now_ = now);
  }
  plan_.emplace(Plan{.next = next});
  if (ages_) plan_->ages = ages_->At(next, LifetimeAt(next));
  plan_->setting = {
      .now = now,
      .changed = now + 1,
      .lifetime = lifetime_,
      .oldest_unexpired = Lifetime::OldestUnexpired(now, spec_.table().expire_after()),
      .ages = ages_ ? &*plan_->ages : nullptr};
}

absl::Status Table::CheckFits(const RowBatch& batch) const {
  if (batch.shape().width == WidthOf(spec_, batch.shape().form)) return absl::OkStatus();
  return StateLost("a batch of rows has the wrong width");
}

absl::Status Table::PlanStep(RowBatch gradients) {
  RETURN_IF_ERROR(CheckFits(gradients));
  if (gradients.shape().form != v1::Rows::FORM_VALUES) return StateLost("a step has no gradients");
  Plan& plan = plan_.value();
  ASSIGN_OR_RETURN(RowStep step, RowStep::Plan(records_, spec_, std::move(gradients), now_,
                                               lifetime_, plan.setting.ages));
  plan.steps.push_back(std::move(step));
  return absl::OkStatus();
}

absl::Status Table::PlanWrite(RowBatch batch, bool initial) {
  RETURN_IF_ERROR(CheckFits(batch));
  Plan& plan = plan_.value();
  if (initial) plan.setting.changed = 0;
  ASSIGN_OR_RETURN(RowWrite write, RowWrite::Plan(records_, std::move(batch), plan.setting));
  plan.writes.push_back(std::move(write));
  return absl::OkStatus();
}

absl::Status Table::PlanOptions(const v1::Tensor& spec, bool moved) {
  Plan& plan = plan_.value();
  v1::Table& options = *plan.spec.emplace(spec).mutable_table();
  *options.mutable_cutoff() = spec_.table().cutoff();
  // Without this, raising expire_after would bring back rows that have expired but have not been
  // swept.
  options.mutable_cutoff()->set_oldest(lifetime_.oldest);
  if (moved || on_disk()) {
    RETURN_IF_ERROR(MoveTo(moved ? spec.device() : v1::DEVICE_DISK, options.cache_bytes()));
  }

  const Lifetime lifetime = Lifetime::At(now_, options.expire_after(), options.cutoff());
  plan.setting.ages = nullptr;
  plan.ages.reset();
  if (options.max_rows() == 0) return absl::OkStatus();
  RowAges& ages = plan.ages.emplace(ages_.value_or(RowAges(now_, lifetime)).At(now_, lifetime));
  if (ages_) return absl::OkStatus();
  return records_.rows.ForEachHead([&](const Record& head) { ages.Add(head.id, head.touched); });
}

const v1::Table& Table::planned_options() const {
  return plan_ && plan_->spec ? plan_->spec->table() : spec_.table();
}

std::span<const RowStep> Table::StartApplying() {
  Plan& plan = plan_.value();
  std::vector<std::span<const uint32_t>> slots;
  slots.reserve(plan.steps.size() + plan.writes.size());
  for (const RowStep& step : plan.steps) slots.push_back(step.slots());
  for (const RowWrite& write : plan.writes) slots.push_back(write.slots());
  Before before{.lifetime = lifetime_, .changes_rows = !slots.empty()};
  if (before.changes_rows && absl::Now() < absl::FromUnixNanos(contended_at_) + kContentionLasts) {
    before.rows = OldRows::Copy(records_, slots);
  }
  {
    const absl::MutexLock lock(&readers_);
    before_ = std::move(before);
  }

  for (const RowWrite& write : plan.writes) write.Apply(plan.setting);
  if (!plan.steps.empty()) newcomers_ = 0;
  for (RowStep& step : plan.steps) {
    step.Admit();
    newcomers_ += step.strangers();
  }
  return plan.steps;
}

void Table::FinishApplying(const v1::Table::Cutoff* cutoff) {
  Plan plan = std::exchange(plan_, std::nullopt).value();
  if (plan.spec) spec_ = *plan.spec;
  if (cutoff != nullptr) *spec_.mutable_table()->mutable_cutoff() = *cutoff;
  {
    const absl::MutexLock lock(&readers_);
    if (plan.spec || cutoff != nullptr) history_.Note(now_ + 1, spec_.table());
    if (plan.setting.lost_departures) history_.ForgetBefore(now_ + 1);
    lifetime_ = LifetimeAt(now_ = plan.next);
  }
  ages_ = std::move(plan.ages);
  if (cutoff == nullptr || !ages_) return;
  const uint64_t rows = ages_->rows();
  ages_ = ages_->At(now_, lifetime_);
  evictions_ += rows - ages_->rows();
}

absl::Status Table::Warm(std::span<const int64_t> ids) {
  records_.rows.ReleaseAll();
  return records_.rows.Acquire(ids, RowMap::Intent::kRead).status();
}

std::vector<std::shared_ptr<RowPin>> Table::PinAll() {
  const auto pin = [&](RowMap& map, v1::Rows::Form form) {
    return map.Pin({{records_.index, form, WidthOf(spec_, form)}, {spec_, form}, Since(kNoStep)});
  };
  return {pin(records_.rows, v1::Rows::FORM_RECORDS),
          pin(records_.sightings, v1::Rows::FORM_SIGHTINGS)};
}

absl::StatusOr<std::vector<std::shared_ptr<RowPin>>> Table::PinScan(
    const v1::PullRequest::Scan& scan) {
  if (scan.has_since() && std::cmp_less(scan.since(), history_.earliest())) {
    return FeedBroken(absl::StrCat("its history reaches back to step ", history_.earliest(),
                                   ", and not to step ", scan.since()));
  }
  const int64_t since = scan.has_since() ? static_cast<int64_t>(scan.since()) : kNoStep;
  const RowPin::Wanted wanted{
      {records_.index, v1::Rows::FORM_VALUES, records_.dim}, records_.layout, Since(since)};
  std::vector pins = {records_.rows.Pin(wanted)};
  if (scan.has_since()) pins.push_back(records_.departed.Pin(wanted));
  return pins;
}

std::optional<RowView> Table::View(bool before, int64_t since) const {
  if (!before) return RowView{Since(since)};
  if (!before_) return RowView{{lifetime_}};
  if (before_->changes_rows) contended_at_ = absl::GetCurrentTimeNanos();
  if (before_->changes_rows && !before_->rows) return std::nullopt;
  return RowView{{before_->lifetime}, before_->rows.get()};
}

void Table::CountLookUp(absl::Duration elapsed) const {
  const uint64_t quickest = std::max(elapsed, absl::ZeroDuration()) / kQuickestLookUp;
  ++lookups_[std::min<size_t>(std::bit_width(quickest), lookups_.size() - 1)];
  lookup_nanoseconds_ += absl::ToInt64Nanoseconds(elapsed);
}

v1::TableStatus Table::Status() const {
  const RowMap& rows = records_.rows;
  v1::TableStatus status;
  status.set_device(on_disk() ? v1::DEVICE_DISK : v1::DEVICE_CPU);
  status.set_rows(ages_ ? std::min(ages_->rows(), rows.size()) : rows.size());
  status.set_bytes(rows.bytes() + records_.sightings.bytes());
  status.set_memory_bytes(records_.Sum(&RowMap::memory_bytes));
  status.set_cache_hits(rows.hits());
  status.set_cache_misses(rows.misses());
  status.set_earliest_since(history_.earliest());
  status.set_evictions(evictions_);
  status.mutable_lookups()->Add(lookups_.begin(), lookups_.end());
  status.set_lookup_seconds(absl::ToDoubleSeconds(absl::Nanoseconds(lookup_nanoseconds_.load())));
  return status;
}

}  // namespace stepwell::server
