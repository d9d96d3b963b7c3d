#pragma once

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
    [[nodiscard]] bool TryGrow(uint64_t more) {
      uint64_t reserved = budget_->reserved_;
      do {
        if (more > budget_->limit_ - reserved) return false;
      } while (!budget_->reserved_.compare_exchange_weak(reserved, reserved + more));
      bytes_ += more;
      return true;
    }

    // Gives back whatever it holds beyond `bytes`.
    void ShrinkTo(uint64_t bytes) {
      if (bytes < bytes_) budget_->reserved_ -= std::exchange(bytes_, bytes) - bytes;
    }

   private:
    MemoryBudget* budget_ = nullptr;
    uint64_t bytes_ = 0;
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
};

}  // namespace stepwell
