// Seeded schedules of Elastic and Async jobs, on a simulated clock. Such a job has no single
// correct result. So each push changes its own element of every tensor, with SGD at rate 1, and the
// model becomes a ledger of which pushes counted and how often.

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <optional>

#include "base/locks.h"
#include "base/status_macros.h"
#include "proto/tensors.h"
#include "tests/simulation/job.h"
#include "tests/simulation/judge.h"
#include "tests/simulation/seeds.h"

namespace stepwell::simulation {
namespace {

constexpr uint64_t kLeasedSchedules = 1000;
constexpr size_t kPushesEach = 6;
constexpr size_t kSites = 3;
constexpr float kGradient = -6;  // Its mean with zeros is an integer, in a round of up to three.

// Gives element `own` of every tensor the gradient, and the others zero.
Filler OneHot(std::optional<size_t> own) {
  return [own](server::StagedValues& values) {
    server::Slices slices;
    for (uint32_t index = 0; index < values.tensors().size(); ++index) {
      const Part part = OwnPart(values.tensors()[index]);
      v1::Slice& slice = *slices.Add();
      slice.set_index(index);
      slice.set_offset(part.offset);
      for (size_t i = 0; i < part.count; ++i) slice.add_floats(i == own ? kGradient : 0);
    }
    Payload none;
    return values.Add(slices, none);
  };
}

// What each element must be. An element with no entry must be zero. An empty entry means that the
// push counted once, in a round of unknown size.
using Ledger = std::map<size_t, std::optional<float>>;

// A worker that makes its pushes and closes, and now and then is restarted.
class Site {
 public:
  Site(Fate& fate, World& world, Ledger& ledger, size_t rank)
      : fate_(fate), world_(world), ledger_(ledger), rank_(rank), element_(rank * kPushesEach) {}

  bool has_opened() const { return held_.generation() != 0; }
  bool has_pushed_all() const { return element_ == (rank_ + 1) * kPushesEach; }
  bool closed() const { return closed_; }

  void Act() {
    if (closed_) return;
    if (fate_.Below(4) == 0 && fate_.Strikes("worker restarted")) session_.Clear();
    const absl::Status status = session_.id() == 0 ? Open() : Advance();
    Judge::CheckError(fate_, status, {kStillWaiting, NotFound.code});
    if (!status.ok()) next_shard_ = 1;
    if (status.message().find("catch up") != std::string::npos) fate_.Note("held back");
  }

 private:
  absl::Status Open() {
    v1::OpenRequest request;
    request.set_worker(std::to_string(rank_));
    v1::OpenResponse::Opened opened;
    RETURN_IF_ERROR(OnJob(world_, [&](server::Job& job) {
      ASSIGN_OR_RETURN(opened, job.Open(request, server::TensorList()));
      return absl::OkStatus();
    }));
    // The cursor is how a new process learns the fate of the old one's last push.
    if (opened.cursor() == std::to_string(element_)) ledger_[element_++] = std::nullopt;
    mode_ = opened.mode();
    session_ = opened.session();
    held_.set_generation(session_.generation());
    held_.set_step(opened.step());
    sequence_ = next_shard_ = 1;
    return absl::OkStatus();
  }

  absl::Status Advance() {
    if (has_pushed_all()) {
      RETURN_IF_ERROR(OnJob(world_, [&](server::Job& job) { return job.Close(session_); }));
      closed_ = true;
      return absl::OkStatus();
    }
    if (next_shard_ < world_.shards()) {
      return StageOn(world_, next_shard_++, session_, sequence_, OneHot(element_));
    }
    v1::Push push;
    push.set_sequence(sequence_);
    push.set_cursor(std::to_string(element_));
    *push.mutable_held() = held_;
    ASSIGN_OR_RETURN(const Incoming update, PushToLead(world_, session_, push, OneHot(element_)));
    Acknowledge(update.header.outcome());
    held_.set_step(update.header.version().step());
    ++element_;
    ++sequence_;
    next_shard_ = 1;
    return absl::OkStatus();
  }

  void Acknowledge(const v1::Outcome& outcome) {
    fate_.Note(outcome.applied() ? "push applied" : "push turned away");
    if (!outcome.applied()) return;
    ledger_[element_] = -kGradient / static_cast<float>(outcome.contributors_size());
    const uint64_t staleness = outcome.step() - 1 - held_.step();
    const uint64_t bound = mode_.has_elastic() ? 0 : mode_.asynchronous().max_staleness();
    if (outcome.staleness() != staleness || staleness > bound) {
      throw Violation(absl::StrCat("Staleness: ", staleness, " told as ", outcome.staleness()));
    }
  }

  Fate& fate_;
  World& world_;
  Ledger& ledger_;
  const size_t rank_;
  size_t element_;
  v1::Mode mode_;
  v1::Session session_;
  v1::Version held_;
  uint64_t sequence_ = 1;
  size_t next_shard_ = 1;
  bool closed_ = false;
};

v1::ImportRequest NewLedgerModel(Fate& fate, bool elastic) {
  v1::ImportRequest request = NewModel(kModel, 1);
  for (v1::Tensor& tensor : *request.mutable_tensors()) tensor.set_shape(0, kSites * kPushesEach);
  v1::Hyperparameters& hyperparameters = *request.mutable_job()->mutable_hyperparameters();
  hyperparameters.clear_clip();
  hyperparameters.mutable_optimizer()->set_lr(1);
  hyperparameters.mutable_optimizer()->mutable_sgd();
  v1::Mode& mode = *request.mutable_job()->mutable_mode();
  if (elastic) {
    mode.mutable_elastic()->set_min_workers(1 + fate.Below(kSites));
    mode.mutable_elastic()->set_grace(0.05);
    mode.mutable_elastic()->set_lease(0.2);
  } else {
    mode.mutable_asynchronous()->set_max_staleness(fate.Below(4));
    mode.mutable_asynchronous()->set_max_ahead(fate.Below(4));
    mode.mutable_asynchronous()->set_pushes_per_step(1 + fate.Below(2));
    mode.mutable_asynchronous()->set_lease(0.2);
  }
  return request;
}

// Every tensor has the same pushes, wherever it is, so a whole step leaves them all alike.
absl::StatusOr<std::vector<float>> ReadLedger(World& world, Fate& fate) {
  Incoming update;
  RETURN_IF_ERROR(OnJob(world, [&](server::Job& job) {
    server::Waiter waiter = Impatient();
    ASSIGN_OR_RETURN(server::Reading reading, job.Pull({}, waiter));
    return update.Begin(std::move(reading));
  }));
  while (!update.complete(world)) RETURN_IF_ERROR(update.FetchNext(world, fate));
  for (const auto& [name, values] : update.values) {
    if (values != update.values["a"]) throw Violation("Atomic: a and " + name + " differ");
  }
  return update.values["a"];
}

void CheckLedger(const Ledger& ledger, const std::vector<float>& values) {
  for (size_t element = 0; element < values.size(); ++element) {
    const float value = values[element];
    const auto entry = ledger.find(element);
    const std::optional<float> expected = entry == ledger.end() ? 0 : entry->second;
    if (expected ? value == *expected : value == 6 || value == 3 || value == 2) continue;
    throw Violation(absl::StrCat("Once: push ", element, " added ", value));
  }
}

void PlayLeased(Fate& fate, bool elastic) {
  World world(fate, 1 + fate.Below(3), server::Durability::kJournal);
  const v1::ImportRequest creation = NewLedgerModel(fate, elastic);
  Ledger ledger;
  std::deque<Site> sites;
  for (size_t rank = 0; rank < kSites; ++rank) sites.emplace_back(fate, world, ledger, rank);

  for (int turn = 0; !std::ranges::all_of(sites, &Site::closed); ++turn) {
    if (turn == 400) fate.Calm();
    if (turn == 5000) throw Violation("Progress: the job is stuck");
    if (fate.calm()) world.Mend();
    world.Pass(absl::Milliseconds(fate.Below(20)));
    if (const size_t choice = fate.Below(40); choice < 10) {
      world.Stir();
    } else if (choice < 12) {
      Judge::CheckError(fate, ReadLedger(world, fate).status(), {NotFound.code});
    } else if (choice < 13) {
      Judge::CheckError(fate, OnModel(world, &server::Model::Snapshot), {NotFound.code});
    } else if (choice < 15) {
      Judge::CheckError(fate,
                        world.Call(0, [&] { return world.lead().Import(creation, OneHot({})); }));
    } else {
      // A site that opened after all had closed would start a new run, and wait for the others.
      Site& site = sites[fate.Below(kSites)];
      if (!site.has_pushed_all() || std::ranges::all_of(sites, &Site::has_opened)) site.Act();
    }
  }
  fate.Calm();
  for (int round = 0; round < 3; ++round) world.Mend();
  CheckLedger(ledger, ReadLedger(world, fate).value());
}

void PlayAllLeased(bool elastic) {
  TurnOffDeadlockDetection();
  Tally tally;
  const auto play = [&](uint64_t seed) {
    Fate fate(seed, Removed::kNothing, tally);
    PlayLeased(fate, elastic);
  };
  if (!PlaySeeds(0, kLeasedSchedules, play)) return;
  for (const char* event : {"push applied", "push turned away", "answer lost", "message duplicated",
                            "lead killed in mid-change", "write in doubt", "worker restarted"}) {
    EXPECT_GT(tally[event], kLeasedSchedules / 4) << event;
  }
  if (elastic) return;
  EXPECT_GT(tally["held back"], kLeasedSchedules / 4);
}

TEST(LeasedSimulation, ElasticEndsAtTheSumOfTheAcknowledgedPushes) { PlayAllLeased(true); }

TEST(LeasedSimulation, AsyncEndsAtTheSumOfTheAcknowledgedPushes) { PlayAllLeased(false); }

}  // namespace
}  // namespace stepwell::simulation
