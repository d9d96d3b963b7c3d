#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/cpp/connection.h"
#include "client/cpp/replica.h"
#include "client/cpp/row_frames.h"
#include "stepwell/tables.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// A handle's Lookup call, kept from one lookup to the next. For one thread at a time.
class Lookups {
 public:
  // For a worker, and for a reader. `connection` must outlive it.
  Lookups(const Connection& connection, const v1::Session& session, v1::DType wire)
      : connection_(connection), wire_(wire) {
    *opening_.mutable_session() = session;
  }
  Lookups(const Connection& connection, const std::string& model, const std::string& checkpoint,
          v1::DType wire)
      : connection_(connection), wire_(wire) {
    opening_.set_model(model);
    opening_.set_checkpoint(checkpoint);
  }

  // The rows of each table, all of one step. These retry until `wait` ends.
  absl::StatusOr<NamedFloats> Find(const std::vector<NamedIds>& wanted, Wait& wait);
  absl::StatusOr<RowRecords> FindRecords(const Replica& replica, const std::string& table,
                                         std::span<const int64_t> ids, Wait& wait);

  void Drop() { call_.reset(); }

 private:
  // Given the rows as they come, and which of the wanted tables they are of.
  using Take = absl::FunctionRef<absl::Status(const NamedIds& table, const RowSpan& rows)>;

  // One attempt.
  absl::Status Exchange(const std::vector<NamedIds>& wanted, v1::Rows::Form form, Take take,
                        Wait& wait);
  absl::Status Send(const std::vector<NamedIds>& wanted, v1::Rows::Form form, absl::Time deadline);
  absl::Status Receive(const std::vector<NamedIds>& wanted, v1::Rows::Form form, Take take,
                       Wait& wait);

  const Connection& connection_;
  const v1::DType wire_;
  v1::LookupRequest opening_;  // What a stream's first message needs.
  std::unique_ptr<Call> call_;
  RowDecoder decoder_;
};

}  // namespace client
}  // namespace stepwell
