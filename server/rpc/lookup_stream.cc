#include "server/rpc/lookup_stream.h"

#include <utility>

#include "base/status_macros.h"
#include "server/job/requests.h"
#include "server/rpc/calls.h"
#include "server/rpc/shared_lane.h"

namespace stepwell::server {
namespace {

// The client chooses the size of the shared memory's slots to suit its lookups.
constexpr uint64_t kUsualSlots = 4;
constexpr uint64_t kLargestAnswer = uint64_t{16} << 20;

absl::Status Serve(FrameStream& stream, Workspace& workspace, v1::LookupRequest& frame,
                   AnswerLookup answer) {
  v1::LookupRequest subject;
  subject.set_model(frame.model());
  subject.set_checkpoint(frame.checkpoint());
  if (frame.has_session()) *subject.mutable_session() = frame.session();
  const auto usual_bytes = [&]() -> uint64_t {
    const uint64_t slot =
        std::clamp<uint64_t>(frame.preferred_slot_bytes(), 1, kLargestAnswer / kUsualSlots);
    return stream.is_tight() ? 0 : slot * kUsualSlots;
  };

  SharedLane lane(stream, workspace);
  RowQuery query(workspace.budget);
  for (bool more = true; more;) {
    ASSIGN_OR_RETURN(const bool negotiated, lane.Negotiate(frame, usual_bytes));
    if (!negotiated) {
      RETURN_IF_ERROR(lane.Receive(frame, frame.last(),
                                   [&](Payload& data) { return query.Add(frame.slices(), data); }));
    }
    if (!negotiated && frame.last()) {
      RETURN_IF_ERROR(CheckEncoding(frame.encoding()));
      // The token was checked only against the first message, so later ones must not name another
      // model.
      frame.clear_model();
      frame.clear_session();
      frame.clear_checkpoint();
      frame.MergeFrom(subject);
      ASSIGN_OR_RETURN(Reading reading,
                       answer(frame, std::exchange(query, RowQuery(workspace.budget))));
      RETURN_IF_ERROR(lane.Send<v1::LookupRequest>(std::move(reading), frame.encoding()));
    }
    ASSIGN_OR_RETURN(more, stream.Read(frame));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ServeLookups(FrameStream& stream, Workspace& workspace, AnswerLookup answer) {
  v1::LookupRequest frame;
  RETURN_IF_ERROR(ReadFirst(stream, frame));
  const std::string model = ModelOf(frame);
  const std::string worker = frame.session().worker();
  return About(model, worker, Serve(stream, workspace, frame, answer));
}

}  // namespace stepwell::server
