#include "tests/simulation/actors.h"

#include <memory>
#include <utility>

#include "base/status_macros.h"

namespace stepwell::simulation {
namespace {

constexpr const char* kCheckpoint = "kept";

absl::Status FillInitial(server::StagedValues& values) { return Fill(values, 0); }

absl::Status BeginPull(Scene& scene, const v1::PullRequest& request, Incoming& update) {
  return OnModel(scene.world, [&](server::Model& model) {
    if (scene.fate.removed != Removed::kReadsConfirmThePrimary) {
      RETURN_IF_ERROR(scene.world.lead().context().Confirm());
    }
    if (!request.checkpoint().empty()) {
      ASSIGN_OR_RETURN(server::Reading reading, model.checkpoints().Read(request));
      return update.Begin(std::move(reading));
    }
    ASSIGN_OR_RETURN(const auto job, model.job());
    server::Waiter waiter = Impatient();
    ASSIGN_OR_RETURN(server::Reading reading, job->Pull(request, waiter));
    const v1::Version& version = reading.header.version();
    scene.judge.CheckVersion(version.generation(), version.step());
    return update.Begin(std::move(reading));
  });
}

}  // namespace

void Worker::Act() {
  if (scene_.fate.Below(4) == 0 && scene_.fate.Strikes("worker restarted"))
    phase_ = Phase::kOpening;
  const absl::Status status = Advance();
  if (status.ok() || (phase_ == Phase::kOpening && absl::IsNotFound(status))) return;
  Judge::CheckError(scene_.fate, status, {kStillWaiting, RolledBack.code});
  if (status.code() != kStillWaiting) scene_.last_setback = status;
  if (status.code() == RolledBack.code) {
    scene_.fate.Note("worker rolled back");
    if (scene_.world.journaling() && scene_.restores == 0) throw Violation("Durable: rolled back");
    phase_ = Phase::kOpening;
  } else if (status.code() == kStillWaiting) {
    phase_ = Phase::kWaiting;
  } else if (phase_ != Phase::kOpening && phase_ != Phase::kGrowing) {
    if (pushing_ && phase_ == Phase::kFetching &&
        scene_.fate.removed == Removed::kRetriesKeepTheirNumber) {
      ++sequence_;
    }
    BeginAttempt();
  }
}

bool Worker::IsAt(uint64_t generation, uint64_t step) const {
  return held_.generation() == generation && held_.step() == step;
}

void Worker::BeginAttempt() {
  next_shard_ = 1;
  phase_ = pushing_ ? Phase::kStaging : Phase::kPulling;
}

absl::Status Worker::Advance() {
  if (phase_ == Phase::kOpening) return Open();
  if (phase_ == Phase::kPulling) return Pull();
  if (phase_ == Phase::kGrowing) return Grow();
  if (phase_ == Phase::kWaiting) return Wait();
  if (phase_ == Phase::kFetching) {
    if (!update_.complete(scene_.world)) return update_.FetchNext(scene_.world, scene_.fate);
    TakeUpdate();
    return absl::OkStatus();
  }
  return next_shard_ < scene_.world.shards() ? Stage(next_shard_++) : Push();
}

absl::Status Worker::Open() {
  v1::OpenRequest request;
  request.set_worker(std::to_string(rank_));
  v1::OpenResponse::Opened opened;
  RETURN_IF_ERROR(OnJob(scene_.world, [&](server::Job& job) {
    ASSIGN_OR_RETURN(opened, job.Open(request, server::TensorList()));
    return absl::OkStatus();
  }));
  scene_.judge.CheckVersion(opened.session().generation(), opened.step());
  if (opened.cursor() != (opened.step() == 0 ? "" : std::to_string(opened.step()))) {
    throw Violation(absl::StrCat("Atomic: cursor ", opened.cursor(), " at step ", opened.step()));
  }
  session_ = opened.session();
  held_.Clear();
  sequence_ = 0;
  pushing_ = false;
  BeginAttempt();
  return absl::OkStatus();
}

absl::Status Worker::Pull() {
  v1::PullRequest request;
  *request.mutable_session() = session_;
  request.set_rows(true);
  RETURN_IF_ERROR(BeginPull(scene_, request, update_));
  phase_ = Phase::kFetching;
  return absl::OkStatus();
}

absl::Status Worker::Grow() {
  RETURN_IF_ERROR(scene_.world.Deliver(0, [&world = scene_.world, session = session_] {
    ASSIGN_OR_RETURN(const auto model, world.lead().Find(session));
    ASSIGN_OR_RETURN(const auto job, model->JobWithRoom());
    return job->Upload(session, LateTensor(), FillInitial);
  }));
  BeginAttempt();
  return absl::OkStatus();
}

absl::Status Worker::Stage(size_t shard) const {
  return StageOn(scene_.world, shard, session_, sequence_, Gradients());
}

Filler Worker::Gradients() const {
  return [salt = held_.step() * 5 + rank_](auto& values) { return Fill(values, salt); };
}

absl::Status Worker::Push() {
  v1::Push push;
  push.set_sequence(sequence_);
  push.set_weight(1 + rank_);
  push.set_cursor(std::to_string(held_.step() + 1));
  *push.mutable_held() = held_;
  ASSIGN_OR_RETURN(update_, PushToLead(scene_.world, session_, push, Gradients()));
  Judge::CheckOutcome(update_.header.outcome(), held_.step());
  scene_.judge.CheckVersion(update_.header.version().generation(), update_.header.version().step());
  phase_ = Phase::kFetching;
  return absl::OkStatus();
}

// Waits until the push has left its round. Repeating the push then shows whether it was applied.
absl::Status Worker::Wait() {
  return OnModel(scene_.world, [&](server::Model& model) {
    const v1::ModelStatus status = model.Status();
    for (const v1::WorkerStatus& seat : status.workers()) {
      if (seat.name() == session_.worker() && seat.pushed()) return absl::OkStatus();
    }
    BeginAttempt();
    return absl::OkStatus();
  });
}

void Worker::TakeUpdate() {
  scene_.judge.CheckValues(update_);
  if (pushing_) scene_.fate.Note("push answered");
  held_ = update_.header.version();
  const bool growing = held_.step() == kGrowthStep && !update_.values.contains("late");
  pushing_ = !growing && held_.step() < kLastStep;
  if (pushing_) ++sequence_;
  BeginAttempt();
  if (growing) phase_ = Phase::kGrowing;
}

void Reader::Act() {
  absl::Status status;
  if (!update_) {
    v1::PullRequest request;
    request.set_rows(scene_.fate.Below(2) == 0);
    if (scene_.fate.Below(4) == 0) request.set_checkpoint(kCheckpoint);
    status = BeginPull(scene_, request, update_.emplace());
  } else if (!update_->complete(scene_.world)) {
    status = update_->FetchNext(scene_.world, scene_.fate);
  } else {
    scene_.judge.CheckValues(*update_);
    scene_.fate.Note("read checked");
    update_.reset();
  }
  Judge::CheckError(scene_.fate, status, {NotFound.code});
  if (!status.ok()) update_.reset();
}

void ShowJudge(Scene& scene) {
  v1::PullRequest request;
  request.set_rows(true);
  Incoming update;
  Judge::CheckError(scene.fate, BeginPull(scene, request, update));
  scene.judge.CheckValues(update);
}

void CreateModel(Scene& scene, const std::string& name) {
  v1::ImportRequest request = NewModel(name, scene.workers);
  if (scene.with_table) AddTable(request);
  Judge::CheckError(scene.fate, scene.world.Call(0, [&] {
    return scene.world.lead().Import(request, FillInitial);
  }));
}

void Administer(Scene& scene) {
  const size_t choice = scene.fate.Below(12);
  if (choice == 0) return CreateModel(scene, "other");
  const absl::Status status = OnModel(scene.world, [&](server::Model& model) {
    v1::DeleteRequest removal;
    removal.set_model("other");
    if (choice == 1) return scene.world.lead().Delete(removal);
    if (choice == 4 && model.UnloadIfIdle()) scene.fate.Note("model unloaded");
    if (choice == 2) return model.DeleteCheckpoint(kCheckpoint);
    if (choice == 3) {
      if (model.checkpoints().List().empty()) return absl::OkStatus();
      return model.Restore(kCheckpoint, ++scene.restores).status();
    }
    return choice < 7 ? model.CreateCheckpoint(kCheckpoint, 0).status() : model.Snapshot();
  });
  Judge::CheckError(scene.fate, status, {NotFound.code, AlreadyExists.code});
  if (status.ok() && choice >= 7) scene.fate.Note("snapshot");
}

}  // namespace stepwell::simulation
