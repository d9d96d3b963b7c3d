#include "server/tables/row_history.h"

#include <algorithm>
#include <utility>

namespace stepwell::server {
namespace {

using Rule = stored::TableState::Rule;

// A full table moves its cutoff at every step.
constexpr size_t kMostRules = 512;

}  // namespace

RowHistory::RowHistory(int64_t earliest, const v1::Table& options) : earliest_(earliest) {
  Note(0, options);
}

Lifetime RowHistory::At(int64_t step) const {
  const Rule& rule =
      *std::prev(std::ranges::upper_bound(rules_.begin() + 1, rules_.end(), step, {}, &Rule::step));
  return Lifetime::At(step, rule.expire_after(), rule.cutoff());
}

void RowHistory::Note(int64_t step, const v1::Table& options) {
  Rule& rule =
      !rules_.empty() && rules_.back().step() == step ? rules_.back() : rules_.emplace_back();
  rule.set_step(step);
  rule.set_expire_after(options.expire_after());
  *rule.mutable_cutoff() = options.cutoff();
  if (rules_.size() <= kMostRules) return;

  // An earlier cutoff keeps all that a later one does, so it can stand in for that.
  std::vector<Rule> kept;
  for (size_t index = 0; index < rules_.size(); ++index) {
    const bool spare = index % 2 == 1 && index < kMostRules / 2 &&
                       rules_[index].expire_after() == kept.back().expire_after();
    if (!spare) kept.push_back(std::move(rules_[index]));
  }
  rules_ = std::move(kept);
}

void RowHistory::ForgetBefore(int64_t step) {
  earliest_ = std::max(earliest_, step);
  const auto later =
      std::ranges::upper_bound(rules_.begin() + 1, rules_.end(), earliest_, {}, &Rule::step);
  rules_.erase(rules_.begin(), std::prev(later));
}

void RowHistory::Save(stored::TableState& state) const {
  state.set_earliest_since(earliest_);
  *state.mutable_rules() = {rules_.begin(), rules_.end()};
}

void RowHistory::Load(const stored::TableState& state) {
  earliest_ = state.earliest_since();
  if (!state.rules().empty()) rules_.assign(state.rules().begin(), state.rules().end());
}

}  // namespace stepwell::server
