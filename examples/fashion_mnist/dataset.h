// Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017): 28x28 grey pictures of ten kinds of clothing.

#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace fashion_mnist {

inline constexpr size_t kPixels = size_t{28} * 28;
inline constexpr size_t kClasses = 10;

struct Dataset {
  size_t size() const { return labels.size(); }

  std::vector<uint8_t> pixels;  // kPixels for each label.
  std::vector<uint8_t> labels;
};

// Reads the two gzipped IDX files of `split`, which is "train" or "t10k".
absl::StatusOr<Dataset> LoadDataset(const std::filesystem::path& directory,
                                    const std::string& split);

// The numbers below `size` in an order that depends on `seed` alone.
std::vector<uint32_t> Shuffled(size_t size, uint64_t seed);

Dataset Select(const Dataset& all, std::span<const uint32_t> examples);

}  // namespace fashion_mnist
