// Plays what a lead and its clients might send against a follower. Besides not crashing, the
// follower must keep its volume healthy, and give back all of its memory and disk when every model
// is swept away. The seeds are recorded from a real lead.

#include <array>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <utility>

#include "base/check.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"
#include "server/catalog/catalog.h"
#include "server/commit/follower.h"
#include "tests/fuzz/targets/small_disk.h"
#include "tests/fuzz/targets/target.h"

namespace stepwell::fuzz {
namespace {

enum PeerKind : uint8_t {
  kPeerRequest,  // With no `boot`, it is given the follower's.
  kPartOfPush,
  kClaim,
  kPowerCut,
  kCleanRestart,
};

const google::protobuf::Message* PeerMessageOf(uint8_t kind) {
  if (kind == kPeerRequest) return &peer::Request::default_instance();
  if (kind == kPartOfPush) return &v1::StepRequest::default_instance();
  return kind == kClaim ? &peer::Claim::default_instance() : nullptr;
}

server::ModelOptions OptionsOfShard(uint32_t shard) {
  server::ModelOptions options;
  options.cluster = {"lead:7450", "follower:7450"};
  options.shard = shard;
  options.tensor_memory = uint64_t{32} << 20;
  options.scratch_dir = std::filesystem::temp_directory_path();
  options.idle_after = absl::ZeroDuration();
  options.manual = true;
  return options;
}

class FollowerUnderTest {
 public:
  FollowerUnderTest() { Restart(); }

  peer::Greeting Greet() { return follower_->Greet({}); }

  absl::StatusOr<peer::Response> Handle(peer::Request request) {
    if (request.boot() == 0) request.set_boot(Greet().boot());
    return follower_->Handle(request);
  }

  absl::Status Play(const Piece& piece) {
    if (piece.kind == kPeerRequest) {
      peer::Request request;
      if (!request.ParseFromString(piece.bytes)) return InvalidArgument("it is no request");
      return Handle(std::move(request)).status();
    }
    if (piece.kind == kPartOfPush) return Stage(piece.bytes);
    if (piece.kind == kClaim) return Fetch(piece.bytes);
    if (piece.kind == kCleanRestart) RETURN_IF_ERROR(follower_->Stop());
    if (piece.kind <= kCleanRestart) Restart();
    return absl::OkStatus();
  }

  void CheckThatNothingIsLeft() {
    peer::Request request;
    request.mutable_sweep()->set_last_id(UINT64_MAX);
    STEPWELL_CHECK(Handle(request).ok());
    STEPWELL_CHECK(disk_.volume().health().ok());
    STEPWELL_CHECK(disk_.volume().ListModels()->empty());
    STEPWELL_CHECK(follower_->context().workspace.budget.reserved() == 0);
  }

 private:
  void Restart() {
    follower_.reset();
    disk_.CutPower();
    follower_ = server::Follower::Start(
                    std::make_shared<server::Context>(disk_.volume(), OptionsOfShard(1), observer_))
                    .value();
  }

  absl::Status Stage(const std::string& bytes) {
    v1::StepRequest request;
    if (!request.ParseFromString(bytes)) return InvalidArgument("it is no push");
    const auto part = follower_->Find(request.session());
    auto values = part ? part->BeginPush(request.session()) : nullptr;
    if (!values) return Unavailable("the model is not loaded");
    Payload none;
    RETURN_IF_ERROR(values->Add(request.slices(), none));
    RETURN_IF_ERROR(values->Finish());
    part->Stage(request.session(), request.push().sequence(), std::move(values));
    return absl::OkStatus();
  }

  absl::Status Fetch(const std::string& claim) {
    ASSIGN_OR_RETURN(const server::Reading reading, follower_->Fetch("m", claim));
    const server::PinnedTensors& part = reading.tensors;
    for (const uint32_t index : part.included) {
      for (size_t chunk = 0; chunk < ChunkCount(part.list->elements(index)); ++chunk) {
        RETURN_IF_ERROR(part.chunks->Next().status());
      }
    }
    for (bool more = part.with_rows; more;) {
      ASSIGN_OR_RETURN(const BufferRef rows, part.chunks->NextRows());
      more = rows != nullptr;
    }
    return absl::OkStatus();
  }

  SmallDisk disk_{/*id=*/2};
  server::Observer observer_;
  std::unique_ptr<server::Follower> follower_;
};

bool RunPeer(const Input& script) {
  FollowerUnderTest follower;
  bool accepted = true;
  for (const Piece& piece : script) accepted &= Accepted(follower.Play(piece));
  follower.CheckThatNothingIsLeft();
  return accepted;
}

template <typename Message>
Message Parsed(const std::string& text) {
  const Prototype prototype = [](uint8_t) -> const google::protobuf::Message* {
    return &Message::default_instance();
  };
  Message message;
  STEPWELL_CHECK(message.ParseFromString(PieceOf(prototype, 0, 0, text).bytes));
  return message;
}

// A server's part of every dense tensor.
server::Slices DenseSlices(const server::TensorList& tensors, std::optional<size_t> shard = {}) {
  server::Slices slices;
  for (uint32_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].role() == v1::ROLE_TABLE) continue;
    const Part part = shard ? PartOf(tensors[index], *shard) : OwnPart(tensors[index]);
    v1::Slice& slice = *slices.Add();
    slice.set_index(index);
    slice.set_offset(part.offset);
    slice.mutable_floats()->Resize(static_cast<int>(part.count), 0.5F);
  }
  return slices;
}

absl::Status AddDense(server::StagedValues& values) {
  Payload none;
  return values.Add(DenseSlices(values.tensors()), none);
}

// Some of the ids of the model's first tensor, which is its table, with rows if `width` is not 0.
server::Slices RowSlices(uint32_t width, Payload& data) {
  static constexpr std::array<int64_t, 6> kIds = {1, 2, 3, 4, 5, 6};
  static constexpr std::array<float, 6> kRows = {1, 2, 3, 4, 5, 6};
  server::Slices slices;
  v1::Slice& slice = *slices.Add();
  slice.set_count(kIds.size());
  slice.mutable_rows()->set_width(width);
  data.Append(std::as_bytes(std::span(kIds)));
  if (width > 0) {
    data.Append(std::as_bytes(std::span(kRows)));
  } else {
    slice.set_name("t");
    slice.mutable_rows()->set_form(v1::Rows::FORM_IDS);
  }
  return slices;
}

absl::Status AddRows(server::StagedValues& values) {
  Payload data;
  const server::Slices slices = RowSlices(1, data);
  return values.Add(slices, data);
}

// Takes a real lead through the life of a model, and writes down all that its follower gets.
class Rehearsal final : private server::PeerLink {
 public:
  explicit Rehearsal(const std::string& device) {
    lead_ =
        server::Catalog::Start(
            std::make_shared<server::Context>(disk_.volume(), OptionsOfShard(0), observer_), this)
            .value();
    lead_->Watch();
    const absl::Status status = Perform(device);
    if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
    STEPWELL_CHECK(status.ok());
  }

  const Input& script() const { return script_; }

 private:
  absl::Status Perform(const std::string& device) {
    RETURN_IF_ERROR(lead_->Import(Parsed<v1::ImportRequest>(R"(model: 'm'
        tensors { name: 't' shape: [0, 1] role: ROLE_TABLE table {} device: )" +
                                                            device + R"( }
        tensors { name: 'a' shape: 2 } tensors { name: 'b' shape: 2 }
        job { hyperparameters { optimizer { adam {} } clip { norm: 1 } } })"),
                                  AddDense));
    ASSIGN_OR_RETURN(const auto model, lead_->Find("m"));
    RETURN_IF_ERROR(Train(*model));
    RETURN_IF_ERROR(model->CreateCheckpoint("c", 0).status());
    RETURN_IF_ERROR(Train(*model));
    RETURN_IF_ERROR(Restart(kPowerCut));
    RETURN_IF_ERROR(
        Claim(model->checkpoints().Read(Parsed<v1::PullRequest>("checkpoint: 'c' rows: true"))));
    RETURN_IF_ERROR(model->Restore("c", 0).status());
    STEPWELL_CHECK(model->UnloadIfIdle());
    RETURN_IF_ERROR(Train(*model));
    RETURN_IF_ERROR(Restart(kCleanRestart));
    return lead_->Delete(Parsed<v1::DeleteRequest>("model: 'm' force: true"));
  }

  absl::Status Train(server::Model& model) {
    ASSIGN_OR_RETURN(const auto job, model.job());
    ASSIGN_OR_RETURN(const auto opened,
                     job->Open(Parsed<v1::OpenRequest>("worker: '0' takeover: true"), {}));
    const v1::Session& session = opened.session();
    ASSIGN_OR_RETURN(const auto late,
                     server::TensorList::Create(std::vector{Parsed<v1::Tensor>(
                         absl::StrCat("shape: 3 name: 'late", opened.step(), "'"))}));
    RETURN_IF_ERROR(job->Upload(session, late, AddDense));
    RETURN_IF_ERROR(model.WriteRows(&session, AddRows));

    ASSIGN_OR_RETURN(auto values, job->BeginPush(session));
    v1::StepRequest part;
    *part.mutable_session() = session;
    *part.mutable_slices() = DenseSlices(values->tensors(), /*shard=*/1);
    part.mutable_push()->set_sequence(1);
    RETURN_IF_ERROR(Play({.kind = kPartOfPush, .bytes = part.SerializeAsString()}));
    RETURN_IF_ERROR(AddDense(*values));
    RETURN_IF_ERROR(AddRows(*values));
    server::Waiter waiter([](const std::string& reason) { return absl::InternalError(reason); });
    RETURN_IF_ERROR(Claim(model.Push(session, part.push(), std::move(values), waiter)));
    RETURN_IF_ERROR(Claim(job->Pull(Parsed<v1::PullRequest>("rows: true"), waiter)));

    server::RowQuery query(lead_->context().workspace.budget);
    Payload ids;
    const server::Slices slices = RowSlices(0, ids);
    RETURN_IF_ERROR(query.Add(slices, ids));
    return job->LookUp({}, query).status();
  }

  absl::Status Play(Piece piece) { return follower_.Play(script_.emplace_back(std::move(piece))); }

  absl::Status Claim(const absl::StatusOr<server::Reading>& reading) {
    RETURN_IF_ERROR(reading.status());
    return Play({.kind = kClaim, .bytes = reading->header.claim()});
  }

  absl::Status Restart(PeerKind how) {
    RETURN_IF_ERROR(Play({.kind = how}));
    lead_->Watch();
    lead_->Tend();
    return absl::OkStatus();
  }

  std::vector<absl::StatusOr<peer::Greeting>> Greet(const peer::GreetRequest& /*request*/,
                                                    absl::Duration /*patience*/) override {
    return {Unavailable("that is this server"), follower_.Greet()};
  }

  std::vector<absl::StatusOr<peer::Response>> Send(
      std::span<const peer::Request> requests, absl::FunctionRef<void()> meanwhile,
      absl::FunctionRef<bool()> /*worth_waiting*/) override {
    meanwhile();
    peer::Request request = requests.front();
    request.clear_boot();
    script_.push_back({.kind = kPeerRequest, .bytes = request.SerializeAsString()});
    return {follower_.Handle(std::move(request))};
  }

  Input script_;
  FollowerUnderTest follower_;
  SmallDisk disk_;
  server::Observer observer_;
  std::unique_ptr<server::Catalog> lead_;
};

std::vector<Input> PeerSeeds() {
  return {Rehearsal("DEVICE_CPU").script(), Rehearsal("DEVICE_DISK").script()};
}

}  // namespace

Target PeerTarget() { return {"peer", RunPeer, PeerSeeds, PeerMessageOf}; }

}  // namespace stepwell::fuzz
