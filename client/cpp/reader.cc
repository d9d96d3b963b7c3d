#include "stepwell/reader.h"

#include <utility>

#include "base/status_macros.h"
#include "client/cpp/connection.h"
#include "client/cpp/messages.h"
#include "client/cpp/replica.h"
#include "client/cpp/table_calls.h"
#include "stepwell/client.h"

namespace stepwell {
inline namespace client {
namespace {

// See v1::Encoding. Checking and applying a change takes as long as a few dozen bytes do on
// loopback. Elsewhere the figure suits a few Gbit/s, and still leaves out a step that changes every
// float, whose delta would save little.
constexpr float kLocalChangesPerByte = 0.04F;
constexpr float kRemoteChangesPerByte = 0.125F;

}  // namespace

struct Reader::Impl final : TableCalls {
  using TableCalls::TableCalls;

  absl::Status Pull(const PullOptions& options, bool awaits_model) {
    v1::PullRequest request = subject().NewPull();
    request.set_wait(awaits_model);
    if (options.after) request.set_after(*options.after);
    request.mutable_encoding()->set_changes_per_byte(
        connection().IsLocal() ? kLocalChangesPerByte : kRemoteChangesPerByte);
    Wait wait = connection().StartWait();
    return replica.Pull(connection(), std::move(request), wait);
  }

  Replica replica{Replica::Updates::kAtomic};
};

absl::StatusOr<Reader> Client::Read(const std::string& model, const ReadOptions& options) const {
  RETURN_IF_ERROR(CheckName("model", model));
  RETURN_IF_ERROR(CheckName("checkpoint", options.checkpoint));
  auto impl =
      std::make_unique<Reader::Impl>(connection_, Subject{.model = model,
                                                          .checkpoint = options.checkpoint,
                                                          .wire = ParameterType(options.wire)});
  RETURN_IF_ERROR(impl->Pull({}, options.wait));
  return Reader(std::move(impl));
}

Reader::Reader(std::unique_ptr<Impl> impl) : RowReader(impl.get()), impl_(std::move(impl)) {}
Reader::Reader(Reader&&) noexcept = default;
Reader& Reader::operator=(Reader&&) noexcept = default;
Reader::~Reader() = default;

absl::Status Reader::Pull(const PullOptions& options) {
  return impl_->Pull(options, /*awaits_model=*/false);  // A missing model has been deleted.
}

const ParamViews& Reader::params() const { return impl_->replica.params(); }
const BufferViews& Reader::buffers() const { return impl_->replica.buffers(); }
const PublishedViews& Reader::published() const { return impl_->replica.published(); }
const Shapes& Reader::shapes() const { return impl_->replica.shapes(); }
uint64_t Reader::global_step() const { return impl_->replica.version().step(); }
uint64_t Reader::generation() const { return impl_->replica.version().generation(); }
bool Reader::finished() const { return impl_->replica.finished(); }

}  // namespace client
}  // namespace stepwell
