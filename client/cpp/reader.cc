#include "stepwell/reader.h"

#include <utility>

#include "base/status_macros.h"
#include "client/cpp/connection.h"
#include "client/cpp/lookups.h"
#include "client/cpp/messages.h"
#include "client/cpp/replica.h"
#include "stepwell/client.h"

namespace stepwell {
inline namespace client {

struct Reader::Impl {
  std::shared_ptr<const Connection> connection;
  // What every pull has in common.
  v1::PullRequest request;
  Replica replica;
  Lookups lookups;
};

absl::StatusOr<Reader> Client::Read(const std::string& model, const ReadOptions& options) const {
  RETURN_IF_ERROR(CheckName("model", model));
  RETURN_IF_ERROR(CheckName("checkpoint", options.checkpoint));
  auto impl = std::make_unique<Reader::Impl>(Reader::Impl{
      .connection = connection_,
      .lookups = Lookups(*connection_, model, options.checkpoint, ParameterType(options.wire))});
  impl->request.set_model(model);
  impl->request.set_checkpoint(options.checkpoint);
  impl->request.set_wait(options.wait);
  impl->request.mutable_encoding()->set_wire(ParameterType(options.wire));

  Reader reader(std::move(impl));
  RETURN_IF_ERROR(reader.Pull());
  reader.impl_->request.set_wait(false);  // From here on, a missing model has been deleted.
  return reader;
}

Reader::Reader(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Reader::Reader(Reader&&) noexcept = default;
Reader& Reader::operator=(Reader&&) noexcept = default;
Reader::~Reader() = default;

absl::Status Reader::Pull(const PullOptions& options) {
  v1::PullRequest request = impl_->request;
  if (options.after) request.set_after(*options.after);
  Wait wait = impl_->connection->StartWait();
  return impl_->replica.Pull(*impl_->connection, std::move(request), wait);
}

absl::StatusOr<std::vector<float>> Reader::Lookup(const std::string& table,
                                                  std::span<const int64_t> ids) {
  ASSIGN_OR_RETURN(NamedFloats found, Lookup({NamedIds{table, ids}}));
  return std::move(found[table]);
}

absl::StatusOr<NamedFloats> Reader::Lookup(const std::vector<NamedIds>& tables) {
  Wait wait = impl_->connection->StartWait();
  return impl_->lookups.Find(tables, wait);
}

absl::StatusOr<RowRecords> Reader::GetRows(const std::string& table, std::span<const int64_t> ids) {
  Wait wait = impl_->connection->StartWait();
  return impl_->lookups.FindRecords(impl_->replica, table, ids, wait);
}

const ParamViews& Reader::params() const { return impl_->replica.params(); }
const BufferViews& Reader::buffers() const { return impl_->replica.buffers(); }
const Shapes& Reader::shapes() const { return impl_->replica.shapes(); }
uint64_t Reader::global_step() const { return impl_->replica.version().step(); }
uint64_t Reader::generation() const { return impl_->replica.version().generation(); }
bool Reader::finished() const { return impl_->replica.finished(); }

}  // namespace client
}  // namespace stepwell
