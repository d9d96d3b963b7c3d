#include "storage/log/log.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::storage {
namespace {

// Changing files costs two more syncs, which is not worth it for less than this.
constexpr uint64_t kWorthFreeing = uint64_t{256} << 10;
// A file that has this much takes no more frames.
constexpr uint64_t kFullFile = uint64_t{4} << 30;
constexpr size_t kMostSpares = 4;

absl::Status InDoubt(const absl::Status& cause) {
  return Unavailable("the log takes no more until it is opened again, after: ", cause.message());
}

}  // namespace

Log::Log(FileSystem& files, FileSystem::Path directory, uint64_t after)
    : files_(files), directory_(std::move(directory)), last_(after), truncated_(after) {}

Log::~Log() = default;

absl::StatusOr<std::unique_ptr<Log>> Log::Create(FileSystem& files,
                                                 const FileSystem::Path& directory,
                                                 uint64_t after) {
  // A log's directory is created and removed by renaming it. One that lacks files has therefore
  // lost them, and was not just left half made.
  const FileSystem::Path draft = directory.string() + ".new";
  RETURN_IF_ERROR(files.Remove(draft));
  if (const absl::Status moved = files.Rename(directory, draft); !absl::IsNotFound(moved)) {
    RETURN_IF_ERROR(moved);
    RETURN_IF_ERROR(files.SyncDirectory(directory.parent_path()));
    RETURN_IF_ERROR(files.Remove(draft));
  }
  RETURN_IF_ERROR(files.MakeDirectory(draft));
  Segment segment(files, draft, 1);
  RETURN_IF_ERROR(segment.Create());
  RETURN_IF_ERROR(segment.Begin(after, 0));
  RETURN_IF_ERROR(files.Rename(draft, directory));
  return Open(files, directory, after);
}

absl::StatusOr<std::unique_ptr<Log>> Log::Open(FileSystem& files, const FileSystem::Path& directory,
                                               uint64_t after) {
  std::unique_ptr<Log> log(new Log(files, directory, after));
  ASSIGN_OR_RETURN(Segments segments, log->LoadSegments());
  RETURN_IF_ERROR(log->FindFrames(segments));
  RETURN_IF_ERROR(log->Resume(std::move(segments)));
  return log;
}

absl::StatusOr<std::unique_ptr<Log>> Log::OpenWhole(FileSystem& files,
                                                    const FileSystem::Path& directory,
                                                    bool read_only) {
  ASSIGN_OR_RETURN(Segments segments, Log(files, directory, 0).LoadSegments());
  // Only a sealed file is sure to be followed by the next, and a spare may have lost its successor.
  uint64_t first = 1;
  for (const std::unique_ptr<Segment>& segment : std::views::reverse(segments)) {
    const bool leads_on = segment->sealed() ? segment->last() + 1 == first : segment->first() != 0;
    if (segment != segments.back() && !leads_on) break;
    first = std::max<uint64_t>(segment->first(), 1);
  }
  if (!read_only) return Open(files, directory, first - 1);
  std::unique_ptr<Log> log(new Log(files, directory, first - 1));
  RETURN_IF_ERROR(log->FindFrames(segments));
  log->Close();
  return log;
}

absl::StatusOr<Log::Segments> Log::LoadSegments() {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, files_.List(directory_));
  Segments segments;
  for (const std::string& name : names) {
    uint64_t number = 0;
    if (!absl::SimpleAtoi(name, &number) || name != std::to_string(number)) continue;
    last_number_ = std::max(last_number_, number);
    segments.push_back(std::make_unique<Segment>(files_, directory_, number));
    RETURN_IF_ERROR(segments.back()->Load());
  }
  std::ranges::stable_sort(segments, {}, &Segment::first);
  return segments;
}

absl::Status Log::FindFrames(Segments& segments) {
  const uint64_t after = last_;
  const auto lacks_frame = [&] {
    return StateLost("the file in ", directory_.string(), " that has frame ", last_ + 1,
                     " is missing or damaged");
  };
  auto it = std::ranges::upper_bound(segments, after + 1, {}, &Segment::first);
  if (it == segments.begin() || (*--it)->first() == 0) return lacks_frame();
  std::deque<FramePlace> places;
  for (const auto start = it; it != segments.end(); ++it) {
    if (it != start && (*it)->first() != last_ + 1) return lacks_frame();
    RETURN_IF_ERROR((*it)->Scan(after, places));
    if ((*it)->last() < after) return lacks_frame();
    last_ = (*it)->last();
  }
  if (segments.back()->sealed()) return lacks_frame();
  const absl::MutexLock lock(&mu_);
  places_ = std::move(places);
  return absl::OkStatus();
}

absl::Status Log::Resume(Segments segments) {
  // The previous process may have died before any of these syncs.
  current_ = std::move(segments.back());
  segments.pop_back();
  RETURN_IF_ERROR(files_.SyncDirectory(directory_.parent_path()));
  if (!segments.empty()) RETURN_IF_ERROR(files_.SyncDirectory(directory_));
  RETURN_IF_ERROR(current_->Resume());
  for (const std::unique_ptr<Segment>& segment : segments) {
    if (segment->sealed() || segment->first() == 0) continue;
    RETURN_IF_ERROR(segment->Resume());
    RETURN_IF_ERROR(segment->Seal());
  }
  {
    const absl::MutexLock lock(&mu_);
    sealed_ = std::move(segments);
  }
  return Truncate(0);
}

uint64_t Log::truncated() const {
  const absl::MutexLock lock(&mu_);
  return truncated_;
}

absl::StatusOr<uint64_t> Log::TermAt(uint64_t position) {
  std::optional<uint64_t> term;
  const absl::Status read = Read(position - 1, [&](const Frame& frame, LoadChunks /*load*/) {
    term = frame.term;
    return absl::CancelledError("one frame is enough");
  });
  if (term) return *term;
  return read.ok() ? NotFound("the log has no frame ", position) : read;
}

uint64_t Log::unsynced_bytes() const {
  const absl::MutexLock lock(&mu_);
  uint64_t bytes = 0;
  for (const Queued& frame : queue_) bytes += frame.bytes;
  return bytes;
}

void Log::AwaitIdle() {
  const auto idle = [&]() ABSL_SHARED_LOCKS_REQUIRED(mu_) { return !writing_; };
  mu_.Await(absl::Condition(&idle));
}

absl::Status Log::AsWriter(absl::FunctionRef<absl::Status()> work) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  RETURN_IF_ERROR(health_);
  absl::Status status = absl::AbortedError("a write was cut short");
  {
    writing_ = true;
    mu_.Unlock();
    const absl::Cleanup relock = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      mu_.Lock();
      writing_ = false;
      if (!status.ok()) room_ = 0;
      if (!status.ok() && !absl::IsResourceExhausted(status)) status = health_ = InDoubt(status);
    };
    status = work();
  }
  return status;
}

bool Log::HasRoom(uint64_t bytes) const { return health_.ok() && bytes <= room_ && !cut_; }

absl::Status Log::MakeRoom(uint64_t bytes) {
  room_ = 0;
  RETURN_IF_ERROR(AsWriter([&] {
    // Without room for another file, the one in use may yet have some.
    if (absl::Status status = ChangeFileIfDue(); !absl::IsResourceExhausted(status)) {
      RETURN_IF_ERROR(status);
    }
    const absl::Status status = current_->Reserve(bytes);
    const bool freed = absl::IsResourceExhausted(status) && RemoveSpares(0) > 0;
    return freed ? current_->Reserve(bytes) : status;
  }));
  room_ = current_->file_bytes() - current_->used_bytes();
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Log::Add(uint64_t term, const stored::LogEntry& entry,
                                  std::span<const BufferRef> chunks) {
  Queued frame = {term, entry.SerializeAsString(), {chunks.begin(), chunks.end()}, 0};
  frame.bytes = MeasureFrame(frame.entry, chunks).bytes();
  const absl::MutexLock lock(&mu_);
  if (!HasRoom(frame.bytes)) {
    RETURN_IF_ERROR(SyncLocked(last_ + queue_.size()));
    AwaitIdle();
    RETURN_IF_ERROR(MakeRoom(frame.bytes));
  }
  room_ -= frame.bytes;
  queue_.push_back(std::move(frame));
  return last_ + queue_.size();
}

absl::StatusOr<uint64_t> Log::Append(uint64_t term, const stored::LogEntry& entry,
                                     std::span<const BufferRef> chunks) {
  ASSIGN_OR_RETURN(const uint64_t position, Add(term, entry, chunks));
  const absl::MutexLock lock(&mu_);
  const absl::Status status = SyncLocked(position);
  if (absl::IsResourceExhausted(status)) queue_.pop_back();
  RETURN_IF_ERROR(status);
  return position;
}

absl::Status Log::Sync(uint64_t position) {
  if (last_ >= position) return absl::OkStatus();
  const absl::MutexLock lock(&mu_);
  return SyncLocked(position);
}

absl::Status Log::SyncLocked(uint64_t position) {
  const auto ready = [&]()
                         ABSL_SHARED_LOCKS_REQUIRED(mu_) { return last_ >= position || !writing_; };
  mu_.Await(absl::Condition(&ready));
  if (last_ >= position) return absl::OkStatus();

  std::vector<const Queued*> batch;  // Adding to a deque moves none of its elements.
  batch.reserve(queue_.size());
  for (const Queued& frame : queue_) batch.push_back(&frame);
  std::vector<FramePlace> places;
  const absl::Status status = AsWriter([&] { return WriteBatch(batch, places); });
  if (!health_.ok()) {
    queue_.clear();
    return health_;
  }
  places_.insert(places_.end(), places.begin(), places.end());
  queue_.erase(queue_.begin(), queue_.begin() + std::ssize(places));
  last_ += places.size();
  return last_ >= position ? absl::OkStatus() : status;
}

absl::Status Log::WriteBatch(std::span<const Queued* const> batch,
                             std::vector<FramePlace>& places) {
  absl::Status full;
  for (const Queued* frame : batch) {
    const auto add = [&] { return current_->Add(frame->term, frame->entry, frame->chunks); };
    absl::StatusOr<FramePlace> place = add();
    if (absl::IsResourceExhausted(place.status()) && RemoveSpares(0) > 0) place = add();
    if (absl::IsResourceExhausted(place.status())) {
      full = place.status();
      break;
    }
    RETURN_IF_ERROR(place.status());
    places.push_back(*place);
  }
  if (!places.empty()) RETURN_IF_ERROR(current_->Commit());
  return full;
}

void Log::WriteAhead(uint64_t position, std::span<const BufferRef> chunks,
                     uint64_t expected_bytes) {
  const absl::MutexLock lock(&mu_);
  AwaitIdle();
  if (!queue_.empty() || position != last_ + 1) return;
  if (!HasRoom(expected_bytes) && !MakeRoom(expected_bytes).ok()) return;
  AsWriter([&] {
    current_->WriteAhead(chunks, expected_bytes);
    return absl::OkStatus();
  }).IgnoreError();
}

void Log::Close() {
  const absl::MutexLock lock(&mu_);
  AwaitIdle();
  queue_.clear();
  current_.reset();
  health_.Update(absl::CancelledError("the log has been closed"));
}

// Starting the same file again needs no room, so a log that fills the disk can always be emptied.
absl::StatusOr<bool> Log::RewindIfUnneeded() {
  if (current_->last() < current_->first()) return false;
  {
    const absl::MutexLock lock(&mu_);
    if (Unneeded() < last_) return false;
    places_.clear();
  }
  RETURN_IF_ERROR(current_->Begin(last_, current_->term()));
  return true;
}

absl::Status Log::ChangeFileIfDue() {
  const uint64_t used = current_->used_bytes();
  const bool cut = cut_.exchange(false);
  if (used < kWorthFreeing && used < current_->file_bytes() / 2) return absl::OkStatus();
  ASSIGN_OR_RETURN(const bool rewound, RewindIfUnneeded());
  if (!rewound) {
    if (used < (cut ? kWorthFreeing : kFullFile)) return absl::OkStatus();
    std::unique_ptr<Segment> next;
    if (const absl::MutexLock lock(&mu_); !spares_.empty()) {
      next = std::move(spares_.back());
      spares_.pop_back();
    }
    absl::Status status;
    if (next == nullptr) {
      next = std::make_unique<Segment>(files_, directory_, ++last_number_);
      status = next->Create();
    }
    if (status.ok()) status = next->Begin(last_, current_->term());
    if (absl::IsResourceExhausted(status)) next->Remove().IgnoreError();
    RETURN_IF_ERROR(status);
    // The seal is what shows that a newer file is missing. There is no way back from here.
    if (status = current_->Seal(); !status.ok()) return Unavailable(status.message());
    const absl::MutexLock lock(&mu_);
    sealed_.push_back(std::exchange(current_, std::move(next)));
  }
  if (current_->file_bytes() > 4 * used) current_->Shrink(2 * used);  // A burst has passed.
  return absl::OkStatus();
}

absl::Status Log::Read(uint64_t after, Visitor visit) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Tail> tail, Follow(after));
  return tail->Read(absl::ZeroDuration(), visit);
}

absl::StatusOr<std::unique_ptr<Log::Tail>> Log::Follow(uint64_t after) {
  const absl::MutexLock lock(&mu_);
  if (after < last_ - places_.size()) {
    return StateLost("the log in ", directory_.string(), " no longer has frame ", after + 1);
  }
  return std::unique_ptr<Tail>(new Tail(*this, holds_.insert(after)));
}

Log::Tail::~Tail() {
  const absl::MutexLock lock(&log_.mu_);
  log_.holds_.erase(hold_);
}

void Log::Tail::Cancel() {
  const absl::MutexLock lock(&log_.mu_);
  cancelled_ = true;
}

absl::Status Log::Tail::Read(absl::Duration patience, Visitor visit) {
  uint64_t position = 0;
  std::vector<FramePlace> places;
  {
    const absl::MutexLock lock(&log_.mu_);
    const auto ready = [&]() ABSL_SHARED_LOCKS_REQUIRED(log_.mu_) {
      return cancelled_ || log_.last_ > *hold_;
    };
    if (!log_.mu_.AwaitWithTimeout(absl::Condition(&ready), patience)) return absl::OkStatus();
    if (cancelled_) return absl::CancelledError("the log is no longer followed");
    position = *hold_;
    places.assign(log_.places_.end() - (log_.last_ - position), log_.places_.end());
  }
  std::unique_ptr<File> file;
  std::optional<uint64_t> opened;
  for (const FramePlace& place : places) {
    const FileSystem::Path path = log_.directory_ / std::to_string(place.file);
    const auto explain = [&](const absl::Status& status) {
      return Annotate(absl::IsNotFound(status) ? StateLost(status.message()) : status, "frame ",
                      position, " in ", path.string());
    };
    ++position;
    if (std::exchange(opened, place.file) != place.file) {
      auto next = log_.files_.Open(path, FileSystem::Mode::kRead);
      RETURN_IF_ERROR(explain(next.status()));
      file = *std::move(next);
    }
    const absl::StatusOr<FrameReader> reader = FrameReader::Open(*file, place);
    RETURN_IF_ERROR(explain(reader.status()));
    Frame frame = {position, reader->header().term, {}, &*reader};
    if (reader->header().position != position || !frame.entry.ParseFromString(reader->entry())) {
      return explain(StateLost("it is malformed"));
    }
    RETURN_IF_ERROR(visit(std::move(frame), [&](Device& device) {
      auto chunks = reader->LoadChunks(device);
      if (!chunks.ok()) chunks = explain(chunks.status());
      return chunks;
    }));
    const absl::MutexLock lock(&log_.mu_);
    log_.holds_.erase(std::exchange(hold_, log_.holds_.insert(position)));
  }
  return absl::OkStatus();
}

void Log::Cut() { cut_ = true; }

uint64_t Log::Unneeded() const {
  return holds_.empty() ? truncated_ : std::min(truncated_, *holds_.begin());
}

absl::Status Log::Truncate(uint64_t through) {
  {
    const absl::MutexLock lock(&mu_);
    room_ = 0;
    truncated_ = std::max(truncated_, std::min<uint64_t>(through, last_));
    for (; !sealed_.empty() && sealed_.front()->last() <= Unneeded(); sealed_.pop_front()) {
      while (last_ - places_.size() < sealed_.front()->last()) places_.pop_front();
      spares_.push_back(std::move(sealed_.front()));
    }
    // What is left in the file in use can go only once later frames are in another.
    if (sealed_.empty() && last_ - places_.size() < truncated_) cut_ = true;
  }
  RemoveSpares(kMostSpares);
  return absl::OkStatus();
}

uint64_t Log::RemoveSpares(size_t keep) {
  std::vector<std::unique_ptr<Segment>> extra;
  for (const absl::MutexLock lock(&mu_); spares_.size() > keep; spares_.pop_front()) {
    extra.push_back(std::move(spares_.front()));
  }
  uint64_t bytes = 0;
  for (const std::unique_ptr<Segment>& spare : extra) {
    // One that stays does no harm, and is found again when the log is next opened.
    if (spare->Remove().ok()) bytes += spare->file_bytes();
  }
  return bytes;
}

absl::Status Log::Purge() {
  DropSpareFiles();
  const absl::MutexLock lock(&mu_);
  AwaitIdle();
  if (!queue_.empty() || !places_.empty()) return Unavailable("the log is in use; purge it again");
  return AsWriter([&] { return current_->Wipe(); });
}

uint64_t Log::DropSpareFiles() {
  Truncate(0).IgnoreError();  // A tail may have moved on since the last one.
  uint64_t bytes = RemoveSpares(0);
  const absl::MutexLock lock(&mu_);
  AwaitIdle();
  if (!queue_.empty()) return bytes;  // Queued frames need the reserved room.
  room_ = 0;
  AsWriter([&] {
    RETURN_IF_ERROR(RewindIfUnneeded().status());
    bytes += current_->Shrink(0);
    return absl::OkStatus();
  }).IgnoreError();
  return bytes;
}

}  // namespace stepwell::storage
