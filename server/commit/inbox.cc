#include "server/commit/inbox.h"

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/partition/limits.h"

namespace stepwell::server {

void Inbox::Put(const v1::Session& session, uint64_t sequence,
                std::unique_ptr<StagedValues> values) {
  if (pushes_.size() > 2 * kMaxWorkers) Clear();  // Only made-up sessions can fill it so far.
  Push& push = pushes_[{session.worker(), session.id()}];
  // A retry that found no room must not displace the copy that did.
  const bool worse = push.values && sequence == push.sequence && !values->kept().ok();
  if (sequence >= push.sequence && !worse) push = {sequence, std::move(values)};
}

absl::StatusOr<std::unique_ptr<StagedValues>> Inbox::Take(
    const peer::Request::PrepareStep::Member& member) {
  const auto found = pushes_.find({member.worker(), member.session()});
  if (found == pushes_.end() || found->second.sequence != member.sequence()) {
    if (found != pushes_.end())
      pushes_.erase(found);  // Otherwise a higher sequence would block the retry.
    return Unavailable("it lacks its part of the push of worker ", Quoted(member.worker()));
  }
  std::unique_ptr<StagedValues> values = std::move(found->second.values);
  pushes_.erase(pushes_.lower_bound({member.worker(), 0}), std::next(found));
  RETURN_IF_ERROR(values->kept());
  return values;
}

void Inbox::Prune(const peer::Request::Prune& prune) {
  std::map<uint64_t, uint64_t> committed;  // By session.
  for (const stored::Seat& seat : prune.seats()) committed[seat.session()] = seat.sequence();
  std::erase_if(pushes_, [&](const auto& entry) {
    const uint64_t session = entry.first.second;
    if (session > prune.last_session()) return false;
    return !committed.contains(session) || entry.second.sequence <= committed[session];
  });
}

}  // namespace stepwell::server
