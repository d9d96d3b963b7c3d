#include "server/job/gathering.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::server {
namespace {

uint32_t PartsOf(const v1::PublishRequest& request) { return std::max(request.parts(), 1U); }

std::string DescribePart(const v1::PublishRequest& request) {
  return absl::StrCat(
      "part ", request.part(), " of ", PartsOf(request), " of ",
      request.version() == 0 ? "the next version" : absl::StrCat("version ", request.version()));
}

// Shares of different models would add up to neither of them.
absl::Status CheckSameLayout(std::span<const VersionPart> parts) {
  for (const VersionPart& part : parts) {
    if (part.request->layout() == parts.front().request->layout()) continue;
    return InvalidArgument("parts 0 and ", part.request->part(),
                           " are of models whose tensors differ in name, type or shape, so no "
                           "version was made; give every rank the same module and dtype");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<uint64_t> Gathering::Join(VersionPart part, Waiter& waiter, Find find,
                                         Commit commit) {
  Member member{.part = part, .waiter = &waiter};
  {
    const Turnstile::Turn turn(turnstile_);
    ASSIGN_OR_RETURN(const std::optional<uint64_t> earlier, find());
    if (earlier) return *earlier;
    DropAbandoned();
    ASSIGN_OR_RETURN(const std::vector<VersionPart> all, Enter(member));
    if (!all.empty()) {
      const absl::Status same = CheckSameLayout(all);
      AnswerAll(same.ok() ? commit(all) : same);
    }
  }
  const absl::Status waited = Await(member);
  // A commit may be using the part's values, which are the caller's.
  std::optional<Turnstile::Turn> turn;
  if (!waited.ok()) turn.emplace(turnstile_);
  const absl::MutexLock lock(&mu_);
  if (member.result) return *member.result;
  members_.erase(part.request->part());
  return waited;
}

void Gathering::DropAbandoned() {
  const absl::MutexLock lock(&mu_);
  const size_t dropped = std::erase_if(members_, [](const auto& entry) {
    Member& member = *entry.second;
    if (member.waiter->IsCancelled()) member.result = absl::CancelledError("the client has gone");
    return member.result.has_value();
  });
  if (dropped > 0) answered_.SignalAll();
}

absl::StatusOr<std::vector<VersionPart>> Gathering::Enter(Member& member) {
  const v1::PublishRequest& request = *member.part.request;
  const absl::MutexLock lock(&mu_);
  for (const auto& [number, other] : members_) {
    const v1::PublishRequest& theirs = *other->part.request;
    const bool agree = PartsOf(theirs) == PartsOf(request) && theirs.version() == request.version();
    if (agree || number == request.part()) continue;
    return InvalidArgument("this is ", DescribePart(request), ", but ", DescribePart(theirs),
                           " is waiting; have the publishers agree");
  }
  if (Member* const replaced = std::exchange(members_[request.part()], &member)) {
    replaced->result = Fenced("another call has published ", DescribePart(request),
                              " in place of this one; give each publisher a part of its own");
    answered_.SignalAll();
  }
  std::vector<VersionPart> all;
  if (members_.size() < PartsOf(request)) return all;
  for (const auto& [number, each] : members_) all.push_back(each->part);
  return all;
}

void Gathering::AnswerAll(const absl::StatusOr<uint64_t>& result) {
  const absl::MutexLock lock(&mu_);
  for (const auto& [number, member] : std::exchange(members_, {})) member->result = result;
  answered_.SignalAll();
}

absl::Status Gathering::Await(const Member& member) {
  const uint32_t parts = PartsOf(*member.part.request);
  const absl::MutexLock lock(&mu_);
  while (!member.result) {
    std::string reason = DescribeMissing(parts);
    RETURN_IF_ERROR(member.waiter->Wait(mu_, answered_, [&] { return reason; }));
  }
  return absl::OkStatus();
}

std::string Gathering::DescribeMissing(uint32_t parts) const {
  uint32_t missing = 0;
  while (members_.contains(missing)) ++missing;
  if (missing == parts) return "the version to be committed";
  return absl::StrCat("part ", missing, " of ", parts, " to be published");
}

std::string Gathering::DescribeAwaited() {
  const absl::MutexLock lock(&mu_);
  if (members_.empty()) return "";
  const uint32_t parts = PartsOf(*members_.begin()->second->part.request);
  return members_.size() < parts ? DescribeMissing(parts) : "";
}

void Gathering::Dismiss(const absl::Status& why) {
  const Turnstile::Turn turn(turnstile_);
  AnswerAll(why);
}

void Gathering::WakeWaiters() {
  const absl::MutexLock lock(&mu_);
  answered_.SignalAll();
}

}  // namespace stepwell::server
