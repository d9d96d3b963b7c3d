#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "stepwell/rows.h"
#include "stepwell/tables.h"
#include "stepwell/tensors.h"

namespace stepwell {
inline namespace client {

struct ReadOptions {
  // Waits for the model to be created or first published, where otherwise it would be NotFound.
  bool wait = false;
  // Reads this checkpoint, and not the live model.
  std::string checkpoint;
  // Published tensors travel in their own types, whatever this is.
  Wire wire = Wire::kF32;
};

struct PullOptions {
  // Waits for a later step than this, for a new generation, or for every worker to finish.
  std::optional<uint64_t> after;
};

// A copy of a model at exactly one step, which no round waits for. The rows that it reads are of
// the server's latest step, which may be later than the views'. For one thread at a time.
class Reader : public RowReader {
 public:
  Reader(Reader&&) noexcept;
  Reader& operator=(Reader&&) noexcept;
  ~Reader();

  // Refreshes the views, and moves only the differences where those are few. After a failure the
  // views still show the old step, whole. To ensure that, a pull keeps what it receives aside until
  // it has all of it, which can take as much memory again as the model.
  absl::Status Pull(const PullOptions& options = {});

  // Refreshed in place. A view stays valid for the life of the reader, unless a new generation
  // or a new version lacks the tensor, or gives it another size or type.
  const ParamViews& params() const;
  const BufferViews& buffers() const;
  // A published model has only these. Their bytes are aligned for any type.
  const PublishedViews& published() const;
  const Shapes& shapes() const;

  // The step that the views show, which for a published model is its version.
  uint64_t global_step() const;
  uint64_t generation() const;
  // Whether every worker had finished by then or, outside Sync, some had and the rest had lapsed.
  bool finished() const;

 private:
  friend class Client;
  struct Impl;
  explicit Reader(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace client
}  // namespace stepwell
