// The bits of the optimizers that need a whole tensor, and of the matrix product under Muon.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "proto/tensors.h"
#include "server/optim/matrix.h"
#include "server/partition/adaptor.h"
#include "tensor/chunks.h"
#include "tests/server/optim/fixtures.h"
#include "tests/support/simd_targets.h"

namespace stepwell::optim {
namespace {

constexpr auto kBackwards = [](size_t count, uint64_t /*elements*/, auto work) {
  while (count > 0) work(--count);
};

Matrix RandomMatrix(size_t rows, size_t columns, std::mt19937& random) {
  Matrix matrix(rows, columns);
  std::ranges::copy(RandomFloats(rows * columns, random), matrix.values().begin());
  return matrix;
}

std::vector<float> PlainProduct(MatrixView left, MatrixView right) {
  std::vector<float> product;
  for (size_t i = 0; i < left.rows; ++i) {
    for (size_t j = 0; j < right.columns; ++j) {
      float& sum = product.emplace_back();
      for (size_t k = 0; k < left.columns; ++k) sum = std::fma(left.at(i, k), right.at(k, j), sum);
    }
  }
  return product;
}

TEST(Matrix, ProductsAreOneChainOfFusedMultiplyAddsOnEveryTarget) {
  std::mt19937 random(1);
  // Each dimension in turn goes past a block, and none is a whole number of tiles.
  const std::vector<std::array<size_t, 3>> sizes = {
      {1, 1, 1}, {12, 5, 128}, {397, 7, 3}, {13, 530, 67}, {7, 19, 300}};
  for (const auto& size : sizes) {
    const Matrix left = RandomMatrix(size[0], size[1], random);
    const Matrix right = RandomMatrix(size[2], size[1], random);
    const std::vector<float> expected = PlainProduct(left.view(), right.transposed());
    const std::vector<float> symmetric = PlainProduct(left.transposed(), left.view());
    testing::ForEachSimdTarget([&] {
      Matrix product(left.rows(), right.rows());
      Multiply(left.view(), right.transposed(), product, kBackwards);
      EXPECT_TRUE(testing::SameBits(product.values(), expected));
      Matrix gram(left.columns(), left.columns());
      MultiplyByTranspose(left.transposed(), gram, kBackwards);
      EXPECT_TRUE(testing::SameBits(gram.values(), symmetric));
    });
  }
}

// Of a parameter and its state through three steps.
uint64_t HashOfWholeRun(const std::string& config, const std::vector<uint64_t>& shape,
                        int threads) {
  v1::Tensor spec;
  spec.set_name("w");
  spec.mutable_shape()->Add(shape.begin(), shape.end());
  v1::Hyperparameters hyperparameters;
  *hyperparameters.mutable_optimizer() = Config(config);
  const auto adaptor =
      server::OptimizerAdaptor::Create(hyperparameters, server::TensorList()).value();
  server::ComputePool pool(threads);
  CpuDevice device;
  std::mt19937 random(2);

  std::vector<Chunk> chunks(ChunkCount(ElementCount(spec)));
  for (size_t index = 0; index < chunks.size(); ++index) {
    const std::vector<float> values =
        RandomFloats(ChunkElements(ElementCount(spec), index), random);
    chunks[index].values = device.Allocate(values.size() * sizeof(float));
    std::ranges::copy(values, chunks[index].values->as<float>().begin());
    adaptor.Equip(0, spec, index, chunks[index], {});
  }
  Hash hash;
  for (uint64_t step = 1; step <= 3; ++step) {
    const std::vector<float> grad = RandomFloats(ElementCount(spec), random);
    const auto gradient = [&](size_t index, std::vector<float>& /*scratch*/) {
      return std::span(grad).subspan(index * kChunkElements, ChunkElements(grad.size(), index));
    };
    EXPECT_TRUE(adaptor.StepWhole(0, spec, step, chunks, gradient, pool));
  }
  for (const Chunk& chunk : chunks) {
    hash.Add(chunk.values->as<float>());
    for (const Slot& slot : chunk.state.slots) hash.Add(slot.values->as<float>());
  }
  return hash.value();
}

TEST(WholeTensor, OptimizersKeepTheirGoldenHashesOnEveryTargetAndWithAnyThreads) {
  struct Case {
    std::string config;
    std::vector<uint64_t> shape;
    uint64_t hash;
  };
  const std::vector<Case> cases = {
      {"lamb { weight_decay: 0.1 }", {140'001}, 0x13b701fdb3571137U},
      {"lamb { use_trust_ratio: false maximize: true }", {}, 0x691ec97dec246b39U},
      {"adafactor { weight_decay: 0.1 }", {70'001}, 0x4ead195efc63d9c4U},
      {"adafactor {}", {3, 151, 301}, 0xdc98c527246e0a72U},
      {"adafactor { eps1: 0 square_eps: 1e-30 relative_step: false }",
       {70'001, 2},
       0xdc28637f9b19fca9U},
      {"muon {}", {9, 7'301}, 0x85c30a66e5119533U},
      {"muon { sgd_momentum: true dampening: 0.1 match_rms_adamw: true }",
       {70, 21},
       0xba9f8a77166a32c0U}};
  testing::ForEachSimdTarget([&] {
    for (const Case& each : cases) {
      for (const int threads : {1, 3}) {
        EXPECT_EQ(HashOfWholeRun(each.config, each.shape, threads), each.hash) << each.config;
      }
    }
  });
}

}  // namespace
}  // namespace stepwell::optim
