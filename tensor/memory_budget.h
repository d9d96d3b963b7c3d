#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <utility>

namespace stepwell {

// Counts promised memory against a limit. It allocates nothing: whoever is about to allocate first
// takes a Reservation, and has a plan for being refused one. Thread-safe; outlives its
// reservations.
class MemoryBudget {
 public:
  // A share of the budget, given back on destruction.
  class Reservation {
   public:
    Reservation() = default;
    explicit Reservation(MemoryBudget& budget) : budget_(&budget) {}
    Reservation(Reservation&& other) noexcept
        : budget_(other.budget_), bytes_(std::exchange(other.bytes_, 0)) {}
    Reservation& operator=(Reservation&& other) noexcept {
      std::swap(budget_, other.budget_);
      std::swap(bytes_, other.bytes_);
      return *this;
    }
    ~Reservation() { ShrinkTo(0); }

    uint64_t bytes() const { return bytes_; }

    // Takes `more` bytes if the budget has them, and otherwise changes nothing.
    [[nodiscard]] bool TryGrow(uint64_t more) { return TryGrowLeaving(more, 0); }

    // Like TryGrow, for a caller that can do without the memory, as by spilling to disk. It also
    // fails if less than the current Overhead plus `margin` would be left.
    [[nodiscard]] bool TryGrowIntoSpare(uint64_t more, uint64_t margin = 0) {
      return TryGrowLeaving(more, budget_->overhead_ + margin);
    }

    // Moves up to `bytes` of this reservation into a new one.
    Reservation Split(uint64_t bytes) {
      Reservation part(*budget_);
      part.bytes_ = std::min(bytes, bytes_);
      bytes_ -= part.bytes_;
      return part;
    }

    // Gives back whatever it holds beyond `bytes`.
    void ShrinkTo(uint64_t bytes) {
      if (bytes < bytes_) budget_->reserved_ -= std::exchange(bytes_, bytes) - bytes;
    }

   private:
    bool TryGrowLeaving(uint64_t more, uint64_t left) {
      uint64_t reserved = budget_->reserved_;
      do {
        const uint64_t free = budget_->limit_ - reserved;
        if (more > free - std::min(free, left)) return false;
      } while (!budget_->reserved_.compare_exchange_weak(reserved, reserved + more));
      bytes_ += more;
      return true;
    }

    MemoryBudget* budget_ = nullptr;
    uint64_t bytes_ = 0;
  };

  // Memory that is in use without having been asked for, such as gRPC's for a stream. It is never
  // refused, and only TryGrowIntoSpare takes it into account.
  class Overhead {
   public:
    Overhead(MemoryBudget& budget, uint64_t bytes) : budget_(budget), bytes_(bytes) {
      budget_.overhead_ += bytes_;
    }
    Overhead(const Overhead&) = delete;
    Overhead& operator=(const Overhead&) = delete;
    ~Overhead() { budget_.overhead_ -= bytes_; }

   private:
    MemoryBudget& budget_;
    const uint64_t bytes_;
  };

  explicit MemoryBudget(uint64_t limit) : limit_(limit) {}

  std::optional<Reservation> TryReserve(uint64_t bytes) {
    Reservation reservation(*this);
    if (!reservation.TryGrow(bytes)) return std::nullopt;
    return reservation;
  }

  uint64_t limit() const { return limit_; }
  uint64_t reserved() const { return reserved_; }

 private:
  const uint64_t limit_;
  std::atomic<uint64_t> reserved_ = 0;
  std::atomic<uint64_t> overhead_ = 0;
};

}  // namespace stepwell
