#include "examples/fashion_mnist/progress.h"

#include <unistd.h>

#include <cstdio>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

namespace fashion_mnist {
namespace {

constexpr uint64_t kBarWidth = 24;
constexpr absl::Duration kRedrawEvery = absl::Milliseconds(100);

}  // namespace

Progress::Progress(uint64_t epochs, uint64_t steps_per_epoch)
    : epochs_(epochs),
      steps_per_epoch_(steps_per_epoch),
      on_terminal_(isatty(STDERR_FILENO) != 0),
      started_(absl::Now()) {}

void Progress::Report(uint64_t step, double loss) {
  loss_sum_ += loss;
  ++loss_count_;
  const absl::Time now = absl::Now();
  const bool ends_epoch = step % steps_per_epoch_ == 0;
  if (!ends_epoch && (!on_terminal_ || now - drawn_ < kRedrawEvery)) return;
  drawn_ = now;

  const uint64_t steps = epochs_ * steps_per_epoch_;
  const std::string numbers = absl::StrFormat(
      "epoch %d/%d  step %4d/%d  loss %.3f  %.0fs", (step - 1) / steps_per_epoch_ + 1, epochs_,
      step, steps, loss_sum_ / loss_count_, absl::ToDoubleSeconds(now - started_));
  if (on_terminal_) {
    std::string bar(kBarWidth * step / steps, '#');
    bar.resize(kBarWidth, '.');
    absl::FPrintF(stderr, "\r[%s] %s\033[K%s", bar, numbers, step == steps ? "\n" : "");
  } else {
    absl::FPrintF(stderr, "%s\n", numbers);
  }
  if (ends_epoch) loss_sum_ = loss_count_ = 0;
}

}  // namespace fashion_mnist
