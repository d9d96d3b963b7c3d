#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "stepwell/modes.h"
#include "stepwell/optimizers.h"
#include "stepwell/rows.h"
#include "stepwell/schedules.h"
#include "stepwell/tables.h"
#include "stepwell/tensors.h"

namespace stepwell {
inline namespace client {

struct OpenOptions {
  // Needed to create the model. On resuming, each of `optimizer`, `groups`, `clip` and `schedule`
  // that is given replaces the model's, and the model keeps the rest.
  std::optional<Optimizer> optimizer;
  std::vector<Group> groups;
  std::optional<Clip> clip;
  // Merged and never optimized: floats take the round's weighted mean, integers its maximum.
  std::vector<Tensor> buffers;
  // Default: the model's. But a new model or a Sync one gets $WORLD_SIZE workers if that is set,
  // and one if `worker` is not given either.
  std::optional<Mode> mode;
  // Default in Sync: $RANK, or "0". The other modes need it.
  std::string worker;
  Wire wire = Wire::kF32;
  // It must be the model's, or empty if that has none: a guard against resuming another run.
  std::string run_id;
  // Multiplies every learning rate, by the global step. A step may then change no rate.
  std::optional<Schedule> schedule;
  // A model of tables alone needs no `optimizer` if each has its own.
  Tables tables;
  // Where the server keeps the tensors that this handle creates, and by default its tables.
  // kDisk also moves those of `tables` that the model has and that name no device.
  DeviceKind device = DeviceKind::kCpu;
  // Takes the seat even if its worker is alive in another process.
  bool takeover = false;
  // These remove the groups, clipping or schedule that an earlier Open gave the model. Tables keep
  // their own optimizers.
  bool remove_groups = false;
  bool remove_clip = false;
  bool remove_schedule = false;
};

// Whether a step has left a value that is not finite, so that the model must be restored. The code
// of that error is kFailedPrecondition.
bool IsDiverged(const absl::Status& status);

// All of these but `values` are for one step only.
struct StepOptions {
  // The learning rate of every parameter and table that `groups` does not name.
  std::optional<double> lr;
  // Replaces the options of the parameters that it names.
  std::vector<Group> groups;
  std::vector<NamedValues> buffers;
  // This push's share of the round's mean, such as its batch size.
  double weight = 1;
  // Opaque bytes, such as a position in the data, that commit with the push. See Model::cursor.
  std::optional<std::string> cursor;
  // Numbers to average over the round, such as the loss.
  std::map<std::string, double> scalars;
  // New values for parameters and buffers, which replace the old just before the step, and commit
  // with it. They travel exactly, whatever the wire. If several workers set a tensor, the first
  // worker's values are used. In Sync, workers that set a parameter must set it alike. Elsewhere a
  // stale push that sets one is turned away.
  std::vector<NamedValues> values;
};

struct SkipOptions {
  std::optional<std::string> cursor;
};

// What became of a push.
struct Reply {
  // The step that its round made. If it was turned away, the step that the model was at.
  uint64_t global_step = 0;
  // Whether its values count in that step. False for a skip, and for a push that was turned away
  // as late or too stale, whose cursor is not kept. The views are refreshed all the same.
  bool applied = false;
  // The workers whose values count, in worker order.
  std::vector<std::string> contributors;
  // How many steps old the parameters behind the push were.
  uint64_t staleness = 0;
  // The L2 norm of the round's mean gradient, before clipping.
  double grad_norm = 0;
  std::map<std::string, double> scalars;
  // What the model's schedule multiplied the learning rates by, if it has one.
  std::optional<double> lr_scale;
  // Another worker vetoed the round, as after an overflow under loss scaling, so no gradient
  // counts.
  bool vetoed = false;
};

// One worker's seat in a job, and its copy of the model. For one thread at a time.
//
// Every call blocks, and rides out a server restart, for up to the client's timeout. A push that
// ends in Timeout or PermissionDenied is in doubt, and the next call settles it. Repeating the push
// returns its reply, and applies it once; any other push is InvalidArgument, and is not sent. After
// Pull, every push is a new one. Any other failure of a push but StateLost changes nothing, and the
// worker may push again or skip. Fenced is final, and RolledBack means that the model must be
// opened again.
class Model : public RowWriter {
 public:
  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;
  // Keeps the worker's seat, as a crash does: rounds go on waiting for it, though outside Sync only
  // until its lease runs out. See Close.
  ~Model();

  // Pushes gradients for any of the parameters and tables, waits for the round, and refreshes the
  // views. The values are read in place, and are the caller's again on return.
  absl::StatusOr<Reply> Step(const std::vector<NamedValues>& gradients,
                             const StepOptions& options = {});

  // Sits this round out, waits for it, and refreshes the views.
  absl::StatusOr<Reply> Skip(const SkipOptions& options = {});

  // Refreshes the views without joining a round.
  absl::Status Pull();

  // Grows the model, and refreshes the views, as DropTable does too. A tensor or table that it has
  // already is kept as it is, so every worker may add it.
  absl::Status Add(const std::vector<Tensor>& params, const std::vector<Tensor>& buffers = {},
                   const Tables& tables = {});

  // Says that this worker has finished, so that rounds stop waiting for it. The views stay
  // readable, closing again does nothing, and every other call fails.
  absl::Status Close();

  // The views stay valid for the life of the handle, also when it is moved, and are refreshed in
  // place. After a call that failed they may mix two steps, until a call succeeds. If another
  // client renames or removes a tensor, its old name leaves these maps.
  const ParamViews& params() const;
  const BufferViews& buffers() const;
  const Shapes& shapes() const;

  // The step that the views show.
  uint64_t global_step() const;
  uint64_t generation() const;
  // From this worker's last committed push that had one, in this process or an earlier one.
  const std::optional<std::string>& cursor() const;
  // Whether the model was there before it was opened.
  bool resumed() const;
  const std::string& worker() const;

 private:
  friend class Client;
  class Impl;
  explicit Model(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace client
}  // namespace stepwell
