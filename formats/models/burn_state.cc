#include "formats/models/burn_state.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <string_view>

#include "base/errors.h"
#include "base/text.h"
#include "formats/models/burn_ids.h"
#include "proto/tensors.h"

namespace stepwell::storage {
namespace {

// Where Burn keeps a slot, within a parameter's state.
struct Place {
  std::string_view slot;
  std::string_view path;
};

// The state of one parameter under one kind of optimizer. Options decide which places are filled.
struct Layout {
  std::string_view optimizer;
  std::string_view count_path;  // Empty if Burn does not count its steps.
  std::array<Place, 4> places;

  // Null if no place has `name` as its `key`.
  const Place* Find(std::string_view Place::*key, std::string_view name) const {
    const auto* const found = std::ranges::find(places, name, key);
    return found == places.end() || name.empty() ? nullptr : found;
  }

  bool HasAll(std::string_view Place::*key, const std::set<std::string>& names) const {
    return std::ranges::all_of(names, [&](const auto& name) { return Find(key, name) != nullptr; });
  }
};

constexpr std::array<Place, 4> kAdamPlaces = {{{"exp_avg", "momentum.moment_1"},
                                               {"exp_avg_sq", "momentum.moment_2"},
                                               {"max_exp_avg_sq", "momentum.max_moment_2"}}};

// State of an unknown kind takes the first layout that has all of it, so the smaller come first.
constexpr std::array kLayouts = {
    Layout{"sgd", "", {{{"momentum_buffer", "momentum.velocity"}}}},
    Layout{"muon", "", {{{"momentum_buffer", "momentum.velocity"}}}},
    Layout{"lion", "", {{{"exp_avg", "momentum"}}}},
    Layout{"adam", "momentum.time", kAdamPlaces},
    Layout{"adamw", "momentum.time", kAdamPlaces},
    Layout{"lamb", "time", {{{"exp_avg", "moment_1"}, {"exp_avg_sq", "moment_2"}}}},
    Layout{"adagrad", "lr_decay.time", {{{"sum", "lr_decay.sum"}}}},
    Layout{"adafactor", "time", {{{"variance", "second_moment"}}}},
    Layout{
        "adafactor", "time", {{{"row_var", "second_moment"}, {"col_var", "column_second_moment"}}}},
    Layout{"rmsprop",
           "",
           {{{"square_avg", "square_avg.square_avg"},
             {"grad_avg", "centered.grad_avg"},
             {"momentum_buffer", "momentum.buf"}}}},
    Layout{"adan",
           "momentum.time",
           {{{"exp_avg", "momentum.exp_avg"},
             {"exp_avg_sq", "momentum.exp_avg_sq"},
             {"exp_avg_diff", "momentum.exp_avg_diff"},
             {"neg_pre_grad", "momentum.neg_pre_grad"}}}}};

// RMSprop's record must have this, though no step reads it.
constexpr const char* kUnusedPath = "centered.avg";

constexpr const char* kRemedy = "; export to one .safetensors file, or give --weights-only";

// A burnpack has each parameter's name under this key of its metadata. Burn needs the name to find
// the parameter's group, and silently drops state that it has offered to the wrong optimizer.
std::string NameKey(const std::string& id) { return std::to_string(BurnIdNumber(id)); }

std::string PathOf(const FileTensor& tensor) {
  return tensor.name.substr(std::min(tensor.id.size() + 1, tensor.name.size()));
}

bool HasAveragedMomentum(const v1::Optimizer& optimizer) {
  return optimizer.has_muon() && !optimizer.muon().sgd_momentum();
}

}  // namespace

absl::Status CheckBurnMeansTheSame(const v1::Hyperparameters& hyperparameters) {
  if (!HasAveragedMomentum(hyperparameters.optimizer()) &&
      std::ranges::none_of(hyperparameters.groups(), HasAveragedMomentum, &v1::Group::optimizer)) {
    return absl::OkStatus();
  }
  return InvalidArgument("Burn has no place for the state of muon without sgd_momentum, which is ",
                         "an average where Burn's is a sum", kRemedy);
}

absl::Status AddBurnState(const FileRecord& record, Contents& contents) {
  std::map<std::string, std::set<std::string>> slots;
  for (const v1::Tensor& spec : record.manifest.tensors()) slots[spec.name()].insert(spec.slot());
  for (size_t index = 0; index < record.values.size(); ++index) {
    const v1::Tensor& spec = record.manifest.tensors(static_cast<int>(index));
    const std::string& kind = spec.optimizer();
    const auto* const layout = std::ranges::find_if(kLayouts, [&](const Layout& each) {
      return (kind.empty() || kind == each.optimizer) &&
             each.HasAll(&Place::slot, slots[spec.name()]);
    });
    if (layout == kLayouts.end()) {
      return InvalidArgument("Burn has no place for ", Describe(spec),
                             kind.empty() ? "" : ", which is from " + kind, kRemedy);
    }

    FileTensor tensor = record.values[index];
    tensor.id = SpelledIdOf(spec.id(), spec.name());
    const auto name_of = [&](std::string_view path) { return tensor.id + "." + std::string(path); };
    if (contents.format == FileFormat::kBurnpack) {
      contents.metadata[NameKey(tensor.id)] = spec.name();
    }
    if (!layout->count_path.empty()) contents.counts[name_of(layout->count_path)] = spec.steps();
    if (spec.slot() == "square_avg") {
      contents.tensors.emplace_back(tensor).name = name_of(kUnusedPath);
    }
    contents.tensors.emplace_back(tensor).name =
        name_of(layout->Find(&Place::slot, spec.slot())->path);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<BurnSlot>> TakeBurnState(Contents& contents) {
  std::map<std::string, std::set<std::string>> paths;
  for (const FileTensor& tensor : contents.tensors) {
    if (PathOf(tensor) != kUnusedPath) paths[tensor.id].insert(PathOf(tensor));
  }
  std::vector<BurnSlot> state;
  for (const FileTensor& tensor : contents.tensors) {
    const std::string path = PathOf(tensor);
    if (path == kUnusedPath) continue;
    const auto fits = [&](const Layout& each) {
      return each.HasAll(&Place::path, paths[tensor.id]);
    };
    const auto* const layout = std::ranges::find_if(kLayouts, fits);
    if (layout == kLayouts.end()) {
      return InvalidArgument("its ", Quoted(path), " is the state of an optimizer other than Sgd, ",
                             "Adam, AdamW, AdaGrad, RmsProp, Lion, Adan, Lamb, Adafactor and Muon");
    }
    const bool certain = std::ranges::none_of(kLayouts, [&](const Layout& other) {
      return other.optimizer != layout->optimizer && fits(other);
    });
    uint64_t steps = 1;  // At least, where Burn does not count.
    if (!layout->count_path.empty()) {
      const auto count = contents.counts.find(tensor.id + "." + std::string(layout->count_path));
      if (count == contents.counts.end()) return StateLost(Quoted(tensor.name), " has no time");
      steps = count->second;
    }
    contents.metadata.erase(NameKey(tensor.id));
    state.push_back({.tensor = &tensor,
                     .slot = std::string(layout->Find(&Place::path, path)->slot),
                     .steps = steps,
                     .optimizer = std::string(certain ? layout->optimizer : "")});
  }
  return state;
}

}  // namespace stepwell::storage
