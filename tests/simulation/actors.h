// The clients of a schedule. Each Act is at most one message, so anything can come between two.

#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tests/simulation/job.h"
#include "tests/simulation/judge.h"

namespace stepwell::simulation {

struct Scene {
  Fate& fate;
  World& world;
  Judge& judge;
  uint32_t workers;
  bool with_table;
  uint64_t restores = 0;      // How many restores have been asked for.
  absl::Status last_setback;  // The latest error that any worker got.
};

// Trains to the last step as the protocol says, and then keeps pulling.
class Worker {
 public:
  Worker(Scene& scene, uint32_t rank) : scene_(scene), rank_(rank) {}

  void Act();

  // Whether the last update that the worker received has that generation and step.
  bool IsAt(uint64_t generation, uint64_t step) const;

 private:
  enum class Phase : uint8_t { kOpening, kPulling, kGrowing, kStaging, kWaiting, kFetching };

  absl::Status Advance();
  absl::Status Open();
  absl::Status Pull();
  absl::Status Grow();
  absl::Status Stage(size_t shard) const;
  absl::Status Push();
  absl::Status Wait();
  void TakeUpdate();
  void BeginAttempt();
  Filler Gradients() const;

  Scene& scene_;
  const uint32_t rank_;
  Phase phase_ = Phase::kOpening;
  v1::Session session_;
  v1::Version held_;
  bool pushing_ = false;
  uint64_t sequence_ = 0;
  size_t next_shard_ = 1;
  Incoming update_;
};

// Reads the model or its checkpoint, slowly, while it is trained.
class Reader {
 public:
  explicit Reader(Scene& scene) : scene_(scene) {}
  void Act();

 private:
  Scene& scene_;
  std::optional<Incoming> update_;
};

// Shows the judge all of the model, on one server with no faults.
void ShowJudge(Scene& scene);

// Creates the model unless it exists.
void CreateModel(Scene& scene, const std::string& name);

// Does one thing at random: takes a snapshot, creates, deletes or restores a checkpoint, unloads
// the model, or creates or deletes another model.
void Administer(Scene& scene);

}  // namespace stepwell::simulation
