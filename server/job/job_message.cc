#include "server/job/job_message.h"

#include <set>
#include <string>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/known_fields.h"
#include "server/job/requests.h"
#include "server/partition/limits.h"
#include "server/rounds/mode.h"

namespace stepwell::server {

absl::StatusOr<v1::Job> JobOf(const stored::ModelHeader& header) {
  v1::Job job;
  job.set_run_id(header.run_id());
  job.set_structure(header.structure());
  *job.mutable_metadata() = header.metadata();
  *job.mutable_hyperparameters() = header.hyperparameters();
  *job.mutable_mode() = header.rounds().mode();
  job.set_step(header.rounds().step());
  for (const stored::Seat& seat : header.rounds().seats()) {
    v1::Job::Worker& worker = *job.add_workers();
    worker.set_name(seat.worker());
    worker.set_finished(seat.standing() == stored::Seat::STANDING_FINISHED);
    worker.set_absent(seat.standing() == stored::Seat::STANDING_ABSENT);
    if (seat.has_cursor()) worker.set_cursor(seat.cursor());
  }
  if (job.ByteSizeLong() <= kMaxJobBytes) return job;
  return InvalidArgument("the workers' cursors and the module's tree take ",
                         FormatBytes(job.ByteSizeLong()), ", and a copy or an export can carry ",
                         FormatBytes(kMaxJobBytes), "; have the workers push smaller cursors");
}

absl::StatusOr<stored::ModelHeader> HeaderOf(const v1::Job& job) {
  if (!job.run_id().empty()) RETURN_IF_ERROR(CheckName("run", job.run_id()));
  RETURN_IF_ERROR(CheckMode(job.mode()));
  RETURN_IF_ERROR(CheckKnown("the optimizer", job.hyperparameters()));
  if (job.step() >> 63 != 0) return InvalidArgument("a job cannot be at step ", job.step());

  size_t kept_bytes = job.structure().size();
  for (const auto& [key, value] : job.metadata()) kept_bytes += key.size() + value.size();
  if (kept_bytes > kMaxStructureBytes) {
    return InvalidArgument("the file's metadata and the module's tree are over ",
                           FormatBytes(kMaxStructureBytes));
  }

  stored::ModelHeader header;
  header.set_structure(job.structure());
  *header.mutable_metadata() = job.metadata();
  header.set_run_id(job.run_id());
  *header.mutable_hyperparameters() = job.hyperparameters();
  stored::Rounds& rounds = *header.mutable_rounds();
  *rounds.mutable_mode() = WithDefaults(job.mode());
  rounds.set_step(job.step());
  if (job.step() > 0) rounds.add_outcomes()->set_step(job.step());

  std::set<std::string> names;
  size_t present = 0;
  for (const v1::Job::Worker& worker : job.workers()) {
    RETURN_IF_ERROR(CheckName("worker", worker.name()));
    RETURN_IF_ERROR(CheckCursor(worker.cursor()));
    present += worker.absent() ? 0 : 1;
    if (!names.insert(worker.name()).second || names.size() > 2 * kMaxWorkers ||
        present > (HasLeases(job.mode()) ? kMaxWorkers : rounds.mode().sync().workers())) {
      return InvalidArgument("the job lists a worker twice, or more of them than its mode has");
    }
    stored::Seat& seat = *rounds.add_seats();
    seat.set_worker(worker.name());
    if (!worker.absent()) {
      seat.set_standing(worker.finished() ? stored::Seat::STANDING_FINISHED
                                          : stored::Seat::STANDING_ACTIVE);
    }
    if (worker.has_cursor()) seat.set_cursor(worker.cursor());
  }
  return header;
}

}  // namespace stepwell::server
