#include "server/partition/fold.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <optional>
#include <utility>

#include "base/copy.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/error_detail.h"
#include "server/optim/gradient_kernels.h"
#include "server/partition/sparse_chunk.h"
#include "tensor/chunks.h"

namespace stepwell::server {
namespace {

bool Sent(const Contribution& each, uint32_t tensor) {
  return each.values != nullptr && each.values->Has(tensor);
}

bool Sets(const Contribution& each, uint32_t tensor) {
  return each.values != nullptr && each.values->Sets(tensor);
}

// One chunk's worth of work. The first sender's buffer becomes the result.
class ChunkFold {
 public:
  ChunkFold(uint32_t tensor, size_t chunk, std::span<const Contribution> contributions)
      : tensor_(tensor), chunk_(chunk), contributions_(contributions) {}

  void Run(const TensorList& tensors, Device& device) {
    const v1::Tensor& spec = tensors[tensor_];
    elements_ = ChunkElements(tensors.elements(tensor_), chunk_);
    device_ = &device;
    if (spec.role() == v1::ROLE_PARAMETER) {
      const bool sparse = std::ranges::all_of(contributions_, [&](const Contribution& each) {
        return !Sent(each, tensor_) || each.values->IsEncoded(tensor_, chunk_);
      });
      status = sparse ? SparseMeanGradient() : MeanGradient(contributions_);
    } else {
      status = spec.dtype() == v1::DTYPE_I64 ? Maximum(contributions_) : MeanValue(contributions_);
    }
  }

  absl::Status status;
  BufferRef result;
  double sum_of_squares = 0;

 private:
  // Calls `use(values, contribution)` for each contribution that has this tensor.
  template <typename T, typename Use>
  absl::Status ForEachSent(std::span<const Contribution> contributions, Use use) {
    for (const Contribution& each : contributions) {
      if (!Sent(each, tensor_)) continue;
      ASSIGN_OR_RETURN(BufferRef sent, each.values->Take(tensor_, chunk_));
      if (each.values->IsEncoded(tensor_, chunk_)) {
        const BufferRef sparse = std::exchange(sent, device_->Allocate(elements_ * sizeof(float)));
        Expand(*sparse, sent->as<float>());
      }
      if (!result) result = sent;
      use(sent->as<T>(), each);
    }
    return absl::OkStatus();
  }

  double TotalWeight() const {
    double total = 0;
    for (const Contribution& contribution : contributions_) total += contribution.weight;
    return total;
  }

  static float ShareOf(const Contribution& by, double total) {
    return static_cast<float>(by.weight / total * by.scale);
  }

  // The same mean as from those values sent dense.
  absl::Status SparseMeanGradient() {
    const double total = TotalWeight();
    std::vector<float> mean(elements_);
    for (const Contribution& each : contributions_) {
      if (!Sent(each, tensor_)) continue;
      ASSIGN_OR_RETURN(const BufferRef sent, each.values->Take(tensor_, chunk_));
      AddSparse(*sent, ShareOf(each, total), mean);
    }
    sum_of_squares = optim::SumOfSquares(mean);
    std::vector<std::byte> scratch;
    const std::span<const std::byte> bytes = Compacted(mean, scratch);
    result = device_->Allocate(bytes.size(), {kNetworkStep, "fold"});
    CopyBlock(bytes, result->bytes().data());
    return absl::OkStatus();
  }

  absl::Status MeanGradient(std::span<const Contribution> contributions) {
    const double total = TotalWeight();
    RETURN_IF_ERROR(
        ForEachSent<float>(contributions, [&](std::span<float> sent, const Contribution& by) {
          const std::span<float> mean = result->as<float>();
          const float share = ShareOf(by, total);
          if (sent.data() != mean.data()) {
            optim::AddScaled(mean, sent, share);
          } else if (share != 1) {
            optim::Scale(mean, share);
          }
        }));
    // A lone push is its own mean, and staging has already measured it.
    const bool lone = contributions.size() == 1 && contributions[0].scale == 1;
    const std::optional<double> known =
        lone ? contributions[0].values->SumOfSquares(tensor_, chunk_) : std::nullopt;
    sum_of_squares = known ? *known : optim::SumOfSquares(result->as<float>());
    return absl::OkStatus();
  }

  // In double, so that a value on which the workers agree comes out unchanged.
  absl::Status MeanValue(std::span<const Contribution> contributions) {
    std::vector<double> sums;
    double total = 0;
    RETURN_IF_ERROR(
        ForEachSent<float>(contributions, [&](std::span<float> sent, const Contribution& by) {
          sums.resize(sent.size());
          for (size_t i = 0; i < sent.size(); ++i) sums[i] += by.weight * sent[i];
          total += by.weight;
        }));
    std::ranges::transform(sums, result->as<float>().begin(),
                           [&](double sum) { return static_cast<float>(sum / total); });
    return absl::OkStatus();
  }

  absl::Status Maximum(std::span<const Contribution> contributions) {
    return ForEachSent<int64_t>(contributions,
                                [&](std::span<int64_t> sent, const Contribution& /*by*/) {
                                  const std::span<int64_t> most = result->as<int64_t>();
                                  for (size_t i = 0; i < sent.size(); ++i)
                                    most[i] = std::max(most[i], sent[i]);
                                });
  }

  uint32_t tensor_;
  size_t chunk_;
  std::span<const Contribution> contributions_;
  size_t elements_ = 0;
  Device* device_ = nullptr;
};

// The contribution whose value `tensor` is set to, if any.
const Contribution* Setter(uint32_t tensor, std::span<const Contribution> contributions) {
  const auto first = std::ranges::find_if(
      contributions, [&](const Contribution& each) { return Sets(each, tensor) || each.complete; });
  return first != contributions.end() && Sets(*first, tensor) ? &*first : nullptr;
}

// Adds the values that `contributions` set to `round`.
absl::Status FoldSets(const TensorList& tensors, std::span<const Contribution> contributions,
                      bool unanimous, FoldedRound& round) {
  for (uint32_t tensor = 0; tensor < tensors.size(); ++tensor) {
    const auto sets = [&](const Contribution& each) { return Sets(each, tensor); };
    if (tensors[tensor].removed() || std::ranges::none_of(contributions, sets)) continue;
    const bool compared = unanimous && tensors[tensor].role() == v1::ROLE_PARAMETER;
    const auto keeps = [&](const Contribution& each) { return each.complete && !sets(each); };
    if (compared && std::ranges::any_of(contributions, keeps)) {
      return ValuesDiffer(tensors[tensor].name());
    }
    const Contribution* const first = Setter(tensor, contributions);
    if (first == nullptr) continue;
    round.set.push_back(tensor);
    for (size_t chunk = 0; chunk < ChunkCount(tensors.elements(tensor)); ++chunk) {
      ASSIGN_OR_RETURN(const BufferRef chosen, first->values->sets()->Take(tensor, chunk));
      round.chunks.push_back(chosen);
      for (const Contribution& other : contributions) {
        if (!compared || &other == first || !sets(other)) continue;
        ASSIGN_OR_RETURN(const BufferRef sent, other.values->sets()->Take(tensor, chunk));
        if (std::memcmp(sent->bytes().data(), chosen->bytes().data(), chosen->size()) != 0) {
          return ValuesDiffer(tensors[tensor].name());
        }
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<FoldedRound> Fold(const TensorList& tensors,
                                 std::span<const Contribution> contributions, Workspace& workspace,
                                 bool unanimous) {
  std::vector<Contribution> counted;
  std::ranges::copy_if(contributions, std::back_inserter(counted), &Contribution::counts);

  FoldedRound round;
  std::vector<ChunkFold> folds;
  uint64_t elements = 0;
  for (uint32_t tensor = 0; tensor < tensors.size(); ++tensor) {
    const auto sent = [&](const Contribution& each) { return Sent(each, tensor); };
    const bool buffer = tensors[tensor].role() == v1::ROLE_BUFFER;
    std::span<const Contribution> senders = counted;
    if (buffer && std::ranges::none_of(senders, sent)) senders = contributions;
    if (tensors[tensor].removed() || std::ranges::none_of(senders, sent)) continue;
    round.tensors.push_back(tensor);
    elements += tensors.elements(tensor);
    for (size_t chunk = 0; chunk < ChunkCount(tensors.elements(tensor)); ++chunk) {
      folds.emplace_back(tensor, chunk, senders);
    }
  }

  const uint64_t work = contributions.size() == 1 ? 0 : elements * contributions.size();
  workspace.pool.ForEach(folds.size(), work,
                         [&](size_t index) { folds[index].Run(tensors, workspace.device); });

  round.chunks.reserve(folds.size());
  round.sums_of_squares.reserve(folds.size());
  for (ChunkFold& fold : folds) {
    RETURN_IF_ERROR(fold.status);
    round.chunks.push_back(std::move(fold.result));
    round.sums_of_squares.push_back(fold.sum_of_squares);
  }
  RETURN_IF_ERROR(FoldSets(tensors, contributions, unanimous, round));
  return round;
}

absl::Status ValuesDiffer(const std::string& name) {
  return WithDetail(InvalidArgument("the workers disagree on the value of parameter ", Quoted(name),
                                    ", so the round was dropped; set it alike on all of them"),
                    v1::ErrorDetail::REASON_VALUES_DIFFER, name);
}

}  // namespace stepwell::server
