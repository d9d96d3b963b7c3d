#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/commit/participant.h"

namespace stepwell::server {

// A server of a cluster other than its lead. It has a Participant for each model. Thread-safe. A
// participant that it returns must not outlive it.
class Follower {
 public:
  // Fails if the context's volume is another shard's.
  static absl::StatusOr<std::unique_ptr<Follower>> Start(std::shared_ptr<Context> context);

  Context& context() { return context_; }

  // All that an operator is shown. Never waits for a request.
  Overview Survey() const;

  // Never blocks for long.
  peer::Greeting Greet(const peer::GreetRequest& request);

  // Blocks until the request has been carried out.
  absl::StatusOr<peer::Response> Handle(const peer::Request& request);

  // The participant whose replica is in the session's generation, or null. Only the lead can say
  // why there is none.
  std::shared_ptr<Participant> Find(const v1::Session& session) const;

  // The participant of the latest model with this name, or null.
  std::shared_ptr<Participant> Find(const std::string& model) const;

  // This shard's part of the update that `claim` stands for. Fails unless the claim is for the
  // model named `model`.
  absl::StatusOr<Reading> Fetch(const std::string& model, const std::string& claim) const;

  // Refuses new changes. Without a log, it then waits for the lead to snapshot the changes so far,
  // so requests must still be served meanwhile. Returns false if it gave up, and steps will be
  // lost.
  bool PrepareToStop();

  // Call this after the last request. It logs each model's latest decision, by which a lead on an
  // older volume can be detected.
  absl::Status Stop();

 private:
  explicit Follower(std::shared_ptr<Context> context);

  absl::Status NoteLead(const peer::Request& request, bool changed);
  absl::Status Sweep(const peer::Request& request);
  std::vector<std::shared_ptr<Participant>> Participants() const;

  const std::shared_ptr<Context> shared_context_;
  Context& context_ = *shared_context_;
  const uint64_t boot_;
  std::atomic<bool> stopping_ = false;

  mutable absl::Mutex mu_;
  std::map<uint64_t, std::shared_ptr<Participant>> participants_
      ABSL_GUARDED_BY(mu_);  // By model id.
  absl::CondVar handled_;    // Signalled after each request while stopping.
  uint64_t heard_epoch_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Time all_present_at_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
};

}  // namespace stepwell::server
