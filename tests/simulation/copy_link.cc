#include "tests/simulation/copy_link.h"

#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::simulation {
namespace {

class CopyLink final : public server::StandbyLink {
 public:
  CopyLink(Fate& fate, LateShipments& late, Machine& from, Machine& to)
      : fate_(fate), late_(late), from_(from), to_(to) {}

  std::unique_ptr<Shipment> Begin() override { return std::make_unique<Gathered>(*this); }
  absl::StatusOr<peer::Answer> Ask(const peer::Parcel& parcel,
                                   absl::Duration /*patience*/) override {
    return Ship({parcel});
  }
  void Cancel() override { cancelled_ = true; }

 private:
  using Parcels = std::vector<peer::Parcel>;

  struct Gathered final : Shipment {
    explicit Gathered(CopyLink& link) : link(link) {}

    absl::Status Add(const peer::Parcel& parcel) override {
      parcels.push_back(parcel);
      return absl::OkStatus();
    }
    absl::StatusOr<peer::Answer> Finish(const peer::Parcel& last) override {
      parcels.push_back(last);
      return link.Ship(std::move(parcels));
    }

    CopyLink& link;
    Parcels parcels;
  };

  // Delivers the parcels. Unless the shipment is `whole`, the connection breaks after the last.
  static absl::StatusOr<peer::Answer> Arrive(Machine& to, const Parcels& parcels, bool whole) {
    if (to.copy() == nullptr || to.frozen) return Unavailable("it is down");
    peer::Answer answer;
    auto next = parcels.begin();
    RETURN_IF_ERROR(to.Run([&] {
      ASSIGN_OR_RETURN(answer,
                       to.copy()->Receive([&](peer::Parcel& parcel) -> absl::StatusOr<bool> {
                         if (next == parcels.end() && !whole)
                           return Unavailable("the connection broke");
                         if (next == parcels.end()) return false;
                         parcel = *next++;
                         return true;
                       }));
      return absl::OkStatus();
    }));
    return answer;
  }

  absl::StatusOr<peer::Answer> Ship(Parcels parcels) {
    if (cancelled_) return Unavailable("the link is cancelled");
    if (fate_.removed == Removed::kCommitsAwaitStandbys) {
      if (!unsent_.empty()) RETURN_IF_ERROR(Arrive(to_, std::exchange(unsent_, {}), true).status());
      if (parcels.front().has_frame()) {
        unsent_ = std::move(parcels);
        return peer::Answer();
      }
    }
    if (fate_.removed == Removed::kCopiesComputeAlike && parcels.size() == 1 &&
        !parcels.front().frame().chunk_bytes().empty()) {
      parcels.back().mutable_bytes()->back() ^= 1;
    }
    // Shipments far outnumber other messages, so their faults are made rarer.
    const auto strikes = [&](const char* fault) {
      return fate_.Below(8) == 0 && fate_.Strikes(fault);
    };
    if (strikes("standby hurried in mid-commit")) {
      to_.clock_error += kLease;
      to_.Tick();
    }
    if (parcels.front().has_frame() && fate_.Strikes("primary killed before a shipment", 2)) {
      throw Crash{from_.index()};
    }
    if (strikes("shipment delayed")) {
      late_.emplace_back([&to = to_, parcels] { Arrive(to, parcels, true).IgnoreError(); });
      return Unavailable("the shipment timed out");
    }
    const bool whole = !strikes("shipment cut short");
    if (!whole) parcels.resize(fate_.Below(parcels.size() + 1));
    absl::StatusOr<peer::Answer> answer = Arrive(to_, parcels, whole);
    if (strikes("shipment's answer lost")) return Unavailable("the answer was lost");
    if (strikes("primary killed after a shipment")) throw Crash{from_.index()};
    return Distort(std::move(answer), parcels);
  }

  absl::StatusOr<peer::Answer> Distort(absl::StatusOr<peer::Answer> answer,
                                       const Parcels& parcels) {
    if (fate_.removed == Removed::kEarlierTermsAreRefused &&
        answer.status().code() == Fenced.code && !parcels.front().has_take_over()) {
      return peer::Answer();
    }
    if (fate_.removed == Removed::kLogsAreMatchedByTerm && answer.ok() &&
        answer->log().last() > 0) {
      const peer::Parcel& asked = parcels.front();
      ASSIGN_OR_RETURN(const auto log,
                       from_.disk().volume().Folder(asked.model())->ReadLog(asked.timeline()));
      answer->mutable_log()->set_last_term(log->TermAt(answer->log().last()).value_or(0));
    }
    return answer;
  }

  Fate& fate_;
  LateShipments& late_;
  Machine& from_;
  Machine& to_;
  bool cancelled_ = false;
  Parcels unsent_;
};

}  // namespace

std::unique_ptr<server::StandbyLink> NewCopyLink(Fate& fate, LateShipments& late, Machine& from,
                                                 Machine& to) {
  return std::make_unique<CopyLink>(fate, late, from, to);
}

}  // namespace stepwell::simulation
