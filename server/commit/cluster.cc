#include "server/commit/cluster.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <string>
#include <utility>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "server/commit/membership.h"

namespace stepwell::server {
namespace {

constexpr uint64_t kWatchesPerStatus = 10;
constexpr absl::Duration kLongestSilenceInARequest = absl::Seconds(10);

// Keeps the first failure, but prefers one that waiting will not mend to an Unavailable.
void KeepGravest(absl::Status& gravest, absl::Status next) {
  if (!next.ok() &&
      (gravest.ok() || (absl::IsUnavailable(gravest) && !absl::IsUnavailable(next)))) {
    gravest = std::move(next);
  }
}

}  // namespace

Cluster::Cluster(Context& context, PeerLink* link)
    : context_(context),
      link_(link),
      boots_(followers()),
      statuses_(followers()),
      problems_(followers(), Unavailable("it has not been greeted yet")) {}

Cluster::Listener::Listener(Cluster& cluster, Hear hear) : cluster_(cluster) {
  if (cluster.followers() == 0) return;
  const absl::MutexLock lock(&cluster.listeners_mu_);
  if (const absl::Status health = cluster.health(); absl::IsUnavailable(health)) hear(health);
  place_ = cluster.listeners_.insert(cluster.listeners_.end(), std::move(hear));
}

Cluster::Listener::~Listener() {
  if (!place_) return;
  const absl::MutexLock lock(&cluster_.listeners_mu_);
  cluster_.listeners_.erase(*place_);
}

void Cluster::Watch() {
  if (!Greet()) return;
  const absl::MutexLock lock(&listeners_mu_);
  if (const absl::Status now = health(); absl::IsUnavailable(now)) {
    for (const Listener::Hear& hear : listeners_) hear(now);
  }
}

bool Cluster::Greet() {
  const absl::MutexLock watch_lock(&watch_mu_);
  peer::GreetRequest request;
  request.set_all_present(health().ok());
  if (!context_.options.manual && watches_++ % kWatchesPerStatus == 0) request.mutable_status();
  // A request that fills a slow link holds up the greetings too, and a late answer still shows that
  // the request is getting through.
  const bool queued = sending_ > 0 && last_greeting_took_ > kGreetingTime / 2;
  const absl::Time start = absl::Now();
  const std::vector<absl::StatusOr<peer::Greeting>> greetings =
      link_->Greet(request, queued ? kLongestSilenceInARequest - kGreetingTime : kGreetingTime);
  last_greeting_took_ = absl::Now() - start;
  const stored::VolumeLabel label = context_.volume.label();

  std::vector<absl::Status> found;
  bool wanted = false;
  for (size_t shard = 1; shard < greetings.size(); ++shard) {
    const absl::StatusOr<peer::Greeting>& greeting = greetings[shard];
    absl::Status& problem =
        found.emplace_back(greeting.ok() ? CheckFollower(*greeting, shard, label, context_.options)
                                         : greeting.status());
    // A name may point to the wrong server for a while, and a running job should outlast that.
    if (absl::IsInvalidArgument(problem) && label.has_membership()) {
      problem = Unavailable(problem.message());
    }
    // A deposed lead also looks older than the cluster, but its volume needs no repair.
    if (absl::IsDataLoss(problem)) {
      if (absl::Status current = context_.Confirm(); !current.ok()) problem = std::move(current);
    }
    if (!problem.ok()) continue;
    if (!greeting->storage_error().empty()) problem = Unavailable(greeting->storage_error());
    wanted |= greeting->wants_snapshots();
    heard_epoch_ = std::max<uint64_t>(heard_epoch_, greeting->heard_epoch());
    if (boots_[shard - 1].exchange(greeting->boot()) != greeting->boot()) ++starts_;
  }
  if (!label.has_membership() && std::ranges::all_of(found, &absl::Status::ok)) {
    std::ranges::fill(found, Enrol(greetings));
  }
  wants_snapshots_ = wanted;

  const absl::MutexLock lock(&problems_mu_);
  for (size_t index = 0; index < found.size(); ++index) {
    if (const auto& greeting = greetings[index + 1]; !greeting.ok()) {
      statuses_[index].Clear();
    } else if (greeting->has_status()) {
      statuses_[index] = greeting->status();
    }
    if (found[index] == problems_[index]) continue;
    spdlog::log(found[index].ok() ? spdlog::level::info : spdlog::level::warn, "{}: {}",
                DescribeShard(context_.options, index + 1),
                found[index].ok() ? "it is up" : std::string(found[index].message()));
  }
  if (std::ranges::all_of(found, &absl::Status::ok)) all_present_at_ = absl::Now();
  return std::exchange(problems_, found) != found;
}

absl::Status Cluster::Enrol(const std::vector<absl::StatusOr<peer::Greeting>>& greetings) {
  return context_.volume.EditLabel([&](stored::VolumeLabel& label) {
    stored::Membership& membership = *label.mutable_membership();
    membership.set_cluster(label.id());
    membership.set_shards(greetings.size());
    for (size_t shard = 1; shard < greetings.size(); ++shard) {
      membership.add_volumes(greetings[shard]->label().id());
    }
  });
}

absl::Status Cluster::health() const {
  const absl::MutexLock lock(&problems_mu_);
  absl::Status gravest;
  for (size_t index = 0; index < problems_.size(); ++index) {
    if (problems_[index].ok()) continue;
    KeepGravest(gravest, Annotate(problems_[index], DescribeShard(context_.options, index + 1)));
  }
  return gravest;
}

absl::Status Cluster::ConfirmHealth() {
  if (absl::Status known = health(); known.ok() || absl::IsUnavailable(known)) return known;
  Watch();
  return health();
}

std::vector<absl::Status> Cluster::problems() const {
  const absl::MutexLock lock(&problems_mu_);
  return problems_;
}

std::vector<v1::ShardStatus> Cluster::Survey(const v1::GetStatusResponse& own) const {
  if (followers() == 0) return {};
  std::vector<v1::ShardStatus> shards(followers() + 1);
  const absl::MutexLock lock(&problems_mu_);
  for (size_t index = 0; index < shards.size(); ++index) {
    v1::ShardStatus& shard = shards[index];
    shard.set_address(context_.options.AddressOf(index));
    FillInShard(index == 0 ? own : statuses_[index - 1], shard);
    if (index > 0) shard.set_problem(std::string(problems_[index - 1].message()));
  }
  return shards;
}

void Cluster::EndEpoch() {
  const absl::MutexLock lock(&tickets_mu_);
  next_ticket_ = 0;
}

absl::StatusOr<uint64_t> Cluster::NewTicket() {
  const absl::MutexLock lock(&tickets_mu_);
  if (next_ticket_ % (uint64_t{1} << kTicketBits) == 0) {
    RETURN_IF_ERROR(context_.volume.EditLabel([&](stored::VolumeLabel& label) {
      label.set_epoch(std::max<uint64_t>(label.epoch(), heard_epoch_) + 1);
    }));
    next_ticket_ = (context_.volume.label().epoch() << kTicketBits) + 1;
  }
  return next_ticket_++;
}

// A follower that misses some greetings may only be busy, and a request that was given up would be
// sent again from its start. One that has restarted will never answer.
bool Cluster::WorthWaiting(uint64_t starts) const {
  const absl::MutexLock lock(&problems_mu_);
  return starts == starts_ && absl::Now() < all_present_at_ + kLongestSilenceInARequest;
}

absl::StatusOr<Cluster::Responses> Cluster::Send(std::vector<peer::Request> requests,
                                                 Meanwhile meanwhile) {
  // While a commit of its own is in doubt, the lead does not know a model's commit point, so it
  // must not send one.
  absl::Status status = ConfirmHealth();
  if (!requests.empty()) status.Update(context_.volume.health());
  const absl::StatusOr<uint64_t> ticket =
      requests.empty() ? 0 : (status.ok() ? NewTicket() : status);
  if (requests.empty() || !ticket.ok()) {
    meanwhile(0);
    RETURN_IF_ERROR(ticket.status());
    return Responses();
  }

  const uint64_t starts = starts_;
  const uint64_t cluster = context_.volume.label().id();
  for (size_t index = 0; index < requests.size(); ++index) {
    requests[index].set_cluster(cluster);
    requests[index].set_boot(boots_[index]);
    requests[index].set_ticket(*ticket);
  }
  ++sending_;
  std::vector<absl::StatusOr<peer::Response>> answers = link_->Send(
      requests, [&] { meanwhile(*ticket); }, [&] { return WorthWaiting(starts); });

  --sending_;
  Responses responses{.ticket = *ticket};
  for (size_t index = 0; index < answers.size(); ++index) {
    if (answers[index].ok()) {
      responses.by_follower.push_back(*std::move(answers[index]));
    } else {
      KeepGravest(status,
                  Annotate(answers[index].status(), DescribeShard(context_.options, index + 1)));
    }
  }
  RETURN_IF_ERROR(status);
  return responses;
}

absl::StatusOr<Cluster::Responses> Cluster::SendToAll(const peer::Request& request,
                                                      Meanwhile meanwhile) {
  return Send(std::vector(followers(), request), meanwhile);
}

}  // namespace stepwell::server
