#include "server/commit/held_records.h"

#include <utility>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::server {
namespace {

constexpr absl::Duration kLongestUnusedHold = absl::Minutes(10);

}  // namespace

absl::StatusOr<std::unique_ptr<storage::HeldRecord>> HoldIfIntact(storage::ModelFolder& folder,
                                                                  const std::string& key) {
  auto held = folder.records().Hold(key);
  if (absl::IsNotFound(held.status()) || absl::IsDataLoss(held.status())) return nullptr;
  return held;
}

HeldRecords::HeldRecords(Context& context, storage::ModelFolder& folder)
    : folder_(folder),
      expiry_(context.scheduler, Scheduler::Lane::kSnapshots, [this] { Expire(); }) {}

absl::Status HeldRecords::Hold(const peer::Request::Hold& hold, peer::Response& response) {
  const Turnstile::Turn turn(turnstile_);
  records_.clear();
  used_at_ = absl::Now();
  expiry_.RingWithin(kLongestUnusedHold);
  for (const uint64_t record : hold.records()) {
    ASSIGN_OR_RETURN(auto held, HoldIfIntact(folder_, storage::ModelFolder::StateKey(record)));
    if (!held) continue;
    *response.add_held() = held->files();
    records_[record] = std::move(held);
  }
  return absl::OkStatus();
}

absl::Status HeldRecords::ReadFile(const peer::Request::ReadFile& part, peer::Response& response) {
  const Turnstile::Turn turn(turnstile_);
  used_at_ = absl::Now();
  if (part.bytes() == 0 && !part.verify()) return absl::OkStatus();
  const auto held = records_.find(part.record());
  if (held == records_.end()) return Unavailable("the record that was held for a backup is gone");
  if (std::cmp_greater_equal(part.file(), held->second->files().files_size()) ||
      part.bytes() > kMostFilePartBytes) {
    return InvalidArgument(
        "the request is for a file that the record lacks, or for too many bytes");
  }
  if (part.verify()) return held->second->Verify(static_cast<int>(part.file()));
  std::string& bytes = *response.mutable_file_part();
  bytes.resize(part.bytes());
  return held->second->Read(static_cast<int>(part.file()), part.offset(),
                            std::as_writable_bytes(std::span(bytes)));
}

void HeldRecords::Expire() {
  const Turnstile::Turn turn(turnstile_);
  const absl::Duration left = used_at_ + kLongestUnusedHold - absl::Now();
  if (left <= absl::ZeroDuration()) records_.clear();
  if (!records_.empty()) expiry_.RingWithin(left);
}

}  // namespace stepwell::server
