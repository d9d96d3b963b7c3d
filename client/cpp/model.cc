#include "stepwell/model.h"

#include <cstdio>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/connection.h"
#include "client/cpp/heartbeat.h"
#include "client/cpp/messages.h"
#include "client/cpp/push.h"
#include "client/cpp/replica.h"
#include "client/cpp/seat.h"
#include "client/cpp/step_streams.h"
#include "client/cpp/table_calls.h"
#include "proto/error_detail.h"
#include "stepwell/client.h"

namespace stepwell {
inline namespace client {

bool IsDiverged(const absl::Status& status) {
  return DetailOf(status).reason() == v1::ErrorDetail::REASON_DIVERGED;
}

class Model::Impl final : public TableCalls {
 public:
  Impl(std::shared_ptr<const Connection> connection, v1::OpenResponse::Opened seat,
       const OpenOptions& options)
      : TableCalls(std::move(connection), {.model = seat.session().model(),
                                           .session = seat.session(),
                                           .wire = ParameterType(options.wire)}),
        wire_(options.wire),
        device_(options.device),
        seat_(std::move(seat)) {
    if (seat_.has_cursor()) cursor_ = seat_.cursor();
    heartbeat_.emplace(this->connection(), seat_.session());
  }

  // Every call of the user's starts here, by settling any push in doubt.
  absl::StatusOr<Wait> Begin() override {
    RETURN_IF_ERROR(final_);
    Wait wait = connection().StartWait();
    if (unanswered_ && !unanswered_->reply) {
      Push push = std::move(unanswered_->push);
      unanswered_.reset();
      absl::StatusOr<Reply> reply = CarryThrough(push, wait);
      RETURN_IF_ERROR(Annotate(reply.status(), "settling the push in doubt failed"));
      unanswered_ = Unanswered{std::move(push), *std::move(reply)};
    }
    return wait;
  }

  absl::StatusOr<Reply> Step(const std::vector<NamedValues>& gradients,
                             const StepOptions& options) {
    ForgetDroppedTables();
    return Submit(NewPush(gradients, options, replica_, seat_, wire_));
  }

  // Call it once, after the first pull.
  void NoteOpenedTables() {
    for (uint32_t index = 0; index < replica_.size(); ++index) {
      const v1::Tensor& tensor = replica_.tensor(index);
      if (IsTableSpec(tensor)) opened_tables_.emplace_back(index, tensor.name());
    }
  }

  absl::StatusOr<Reply> Submit(absl::StatusOr<Push> push) {
    // Compare before Begin settles the earlier push, since that refreshes the views that this push
    // may borrow from.
    const bool repeats = unanswered_ && push.ok() && push->Repeats(unanswered_->push);
    ASSIGN_OR_RETURN(Wait wait, Begin());
    if (unanswered_) {
      Reply reply = *std::exchange(unanswered_, std::nullopt)->reply;
      if (repeats) return reply;
      return Blame(InvalidArgument(
          "an earlier push was in doubt, and is now settled at step ", reply.global_step,
          "; this one differs and was not sent, so go on from the current parameters"));
    }
    if (!push.ok()) return Blame(push.status());
    push->header.set_sequence(++sequence_);
    push->header.mutable_encoding()->set_wire(ParameterType(wire_));
    push->header.mutable_encoding()->set_provisional(true);
    push->header.set_known_contributors(contributors_step_);
    return CarryThrough(*push, wait);
  }

  // After this, any push is a new one.
  void ForgetSettledPush() { unanswered_.reset(); }

  absl::Status Pull(Wait& wait) {
    return NoteAnswer(replica_.Pull(connection(), subject().NewPull(), wait));
  }

  absl::Status Upload(const std::vector<Tensor>& params, const std::vector<Tensor>& buffers,
                      const Tables& tables, Wait& wait) {
    v1::UploadRequest request;
    *request.mutable_session() = seat_.session();
    RETURN_IF_ERROR(Blame(AddTableGroups(tables, *request.mutable_groups())));
    const auto values =
        ListNewTensors(params, buffers, tables, device_, *request.mutable_tensors());
    if (!values.ok()) return Blame(values.status());

    return NoteAnswer(connection().Retry(wait, [&]() -> absl::Status {
      const std::unique_ptr<Call> call = connection().Start("Upload");
      v1::UploadRequest frame = request;
      RETURN_IF_ERROR(WriteLeadingFrames(*values, frame, *call, wait.deadline));
      v1::UploadResponse response;
      return Conclude(*call, frame, response, wait.deadline);
    }));
  }

  absl::Status Close(const Wait& wait) {
    streams_.Drop();
    DropLookups();
    v1::CloseRequest request;
    *request.mutable_session() = seat_.session();
    v1::CloseResponse response;
    RETURN_IF_ERROR(NoteAnswer(connection().Ask("Close", request, response, wait)));
    heartbeat_.reset();
    ForgetSettledPush();
    closed_ = true;
    final_ = Blame(InvalidArgument("the model is closed; open it again"));
    return absl::OkStatus();
  }

  const Replica& replica() const { return replica_; }
  const v1::OpenResponse::Opened& seat() const { return seat_; }
  const std::optional<std::string>& cursor() const { return cursor_; }
  bool closed() const { return closed_; }

 private:
  // A push whose reply the user has not had.
  struct Unanswered {
    Push push;
    std::optional<Reply> reply;  // None while it is in doubt.
  };

  // Sends `push` until its outcome is known. If the deadline passes or the token is refused first,
  // the push is in doubt, and this moves it into `unanswered_`.
  absl::StatusOr<Reply> CarryThrough(Push& push, Wait& wait) {
    absl::StatusOr<v1::Outcome> outcome;
    const absl::Status status = connection().Retry(wait, [&] {
      if (const absl::Status pulled = replica_.uncommitted() ? Pull(wait) : absl::OkStatus();
          !pulled.ok()) {
        // This must not be taken for a refusal of the push.
        return absl::IsResourceExhausted(pulled) ? Unavailable(pulled.message()) : pulled;
      }
      outcome = streams_.Exchange(push, replica_, wait);
      return outcome.status();
    });

    if (absl::IsDeadlineExceeded(status) || absl::IsPermissionDenied(status) ||
        absl::IsUnauthenticated(status) || (replica_.uncommitted() && final_.ok())) {
      push.OwnValues(replica_);
      unanswered_ = Unanswered{std::move(push), std::nullopt};
      return Blame(
          Restate(status, status.code(),
                  absl::StrCat(status.message(), "; the push is in doubt, so repeat it or pull")));
    }
    RETURN_IF_ERROR(NoteAnswer(status));
    if (push.header.has_cursor() && (outcome->applied() || push.header.skip())) {
      cursor_ = push.header.cursor();
    }
    Reply reply = FromMessage(*outcome);
    if (outcome->same_contributors()) {
      reply.contributors = contributors_;
    } else if (!reply.contributors.empty()) {
      contributors_ = reply.contributors;
      contributors_step_ = reply.global_step;
    }
    return reply;
  }

  // Pushes echo the hyperparameters that the model was opened with, and the server fills in the
  // groups of tables that those do not name. So a table that is added needs nothing here, but the
  // group of one that is dropped must go, since another may take its name.
  void ForgetDroppedTables() {
    std::erase_if(opened_tables_, [&](const auto& table) {
      if (table.first < replica_.size() && !replica_.tensor(table.first).removed()) return false;
      RemoveFromGroups(table.second, *seat_.mutable_hyperparameters());
      return true;
    });
  }

  absl::Status NoteDroppedTable(Wait& wait) override { return Pull(wait); }

  absl::Status NoteAnswer(absl::Status status) override {
    if (status.code() == Fenced.code && !IsDiverged(status)) {
      final_ = status;
      heartbeat_.reset();
      streams_.Drop();
      DropLookups();
    }
    return status;
  }

  absl::Status Blame(const absl::Status& status) const override {
    return Annotate(status, "model ", Quoted(seat_.session().model()), ", worker ",
                    Quoted(seat_.session().worker()));
  }

  const Wire wire_;
  const DeviceKind device_;

  v1::OpenResponse::Opened seat_;
  Replica replica_{Replica::Updates::kInPlace};
  std::vector<std::pair<uint32_t, std::string>> opened_tables_;  // Their positions and names.
  std::optional<std::string> cursor_;
  uint64_t sequence_ = 0;
  std::vector<std::string> contributors_;  // The last that the server listed, and their step.
  uint64_t contributors_step_ = 0;
  std::optional<Unanswered> unanswered_;
  // Once it is an error, every call returns it.
  absl::Status final_;
  bool closed_ = false;
  StepStreams streams_{connection(), seat_};
  std::optional<Heartbeat> heartbeat_;
};

absl::StatusOr<Model> Client::Open(const std::string& model, const std::vector<Tensor>& params,
                                   const OpenOptions& options) const {
  Wait wait = connection_->StartWait();
  ASSIGN_OR_RETURN(auto seat, TakeSeat(*connection_, model, params, options, wait));
  Model opened(std::make_unique<Model::Impl>(connection_, std::move(seat), options));
  RETURN_IF_ERROR(opened.impl_->Pull(wait));
  opened.impl_->NoteOpenedTables();
  if (opened.resumed()) {
    absl::FPrintF(stderr, "resumed %s at step %d\n", model, opened.global_step());
  }
  return opened;
}

Model::Model(std::unique_ptr<Impl> impl) : RowWriter(impl.get()), impl_(std::move(impl)) {}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

absl::StatusOr<Reply> Model::Step(const std::vector<NamedValues>& gradients,
                                  const StepOptions& options) {
  return impl_->Step(gradients, options);
}

absl::StatusOr<Reply> Model::Skip(const SkipOptions& options) {
  Push skip;
  skip.header.set_skip(true);
  if (options.cursor) skip.header.set_cursor(*options.cursor);
  return impl_->Submit(std::move(skip));
}

absl::Status Model::Pull() {
  ASSIGN_OR_RETURN(Wait wait, impl_->Begin());
  RETURN_IF_ERROR(impl_->Pull(wait));
  impl_->ForgetSettledPush();
  return absl::OkStatus();
}

absl::Status Model::Add(const std::vector<Tensor>& params, const std::vector<Tensor>& buffers,
                        const Tables& tables) {
  ASSIGN_OR_RETURN(Wait wait, impl_->Begin());
  RETURN_IF_ERROR(impl_->Upload(params, buffers, tables, wait));
  return impl_->Pull(wait);
}

absl::Status Model::Close() {
  if (impl_->closed()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Wait wait, impl_->Begin());
  return impl_->Close(wait);
}

const ParamViews& Model::params() const { return impl_->replica().params(); }
const BufferViews& Model::buffers() const { return impl_->replica().buffers(); }
const Shapes& Model::shapes() const { return impl_->replica().shapes(); }
uint64_t Model::global_step() const { return impl_->replica().version().step(); }
uint64_t Model::generation() const { return impl_->replica().version().generation(); }
const std::optional<std::string>& Model::cursor() const { return impl_->cursor(); }
bool Model::resumed() const { return impl_->seat().resumed(); }
const std::string& Model::worker() const { return impl_->seat().session().worker(); }

}  // namespace client
}  // namespace stepwell
