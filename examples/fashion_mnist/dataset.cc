#include "examples/fashion_mnist/dataset.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <random>
#include <utility>

namespace fashion_mnist {
namespace {

// The values of an IDX file of bytes, which follow a magic number and one size for each dimension.
absl::StatusOr<std::vector<uint8_t>> ReadIdx(const std::filesystem::path& path, uint8_t rank) {
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) {
    return absl::NotFoundError("cannot open " + path.string() +
                               "; install the package dataset-fashion-mnist");
  }
  std::vector<uint8_t> bytes;
  std::array<uint8_t, 1 << 16> block;
  int count = 0;
  while ((count = gzread(file.get(), block.data(), block.size())) > 0) {
    bytes.insert(bytes.end(), block.begin(), block.begin() + count);
  }

  const std::array<uint8_t, 4> magic = {0, 0, 0x08, rank};
  const int header_bytes = 4 + 4 * rank;
  if (count < 0 || std::ssize(bytes) <= header_bytes ||
      !std::equal(magic.begin(), magic.end(), bytes.begin())) {
    return absl::DataLossError(path.string() + " is not a gzipped IDX file");
  }
  bytes.erase(bytes.begin(), bytes.begin() + header_bytes);
  return bytes;
}

}  // namespace

absl::StatusOr<Dataset> LoadDataset(const std::filesystem::path& directory,
                                    const std::string& split) {
  auto pixels = ReadIdx(directory / (split + "-images-idx3-ubyte.gz"), 3);
  if (!pixels.ok()) return pixels.status();
  auto labels = ReadIdx(directory / (split + "-labels-idx1-ubyte.gz"), 1);
  if (!labels.ok()) return labels.status();
  if (pixels->size() != labels->size() * kPixels || std::ranges::max(*labels) >= kClasses) {
    return absl::DataLossError("the pictures and labels in " + directory.string() + " disagree");
  }
  return Dataset{.pixels = *std::move(pixels), .labels = *std::move(labels)};
}

std::vector<uint32_t> Shuffled(size_t size, uint64_t seed) {
  std::vector<uint32_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  // Not std::shuffle, whose result differs between standard libraries.
  std::mt19937_64 random(seed);
  for (size_t left = size; left > 1; --left) std::swap(order[left - 1], order[random() % left]);
  return order;
}

Dataset Select(const Dataset& all, std::span<const uint32_t> examples) {
  Dataset some;
  some.pixels.reserve(examples.size() * kPixels);
  for (const uint32_t example : examples) {
    const auto picture = std::span(all.pixels).subspan(example * kPixels, kPixels);
    some.pixels.insert(some.pixels.end(), picture.begin(), picture.end());
    some.labels.push_back(all.labels[example]);
  }
  return some;
}

}  // namespace fashion_mnist
