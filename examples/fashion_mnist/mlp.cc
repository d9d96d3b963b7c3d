#include "examples/fashion_mnist/mlp.h"

#include <Eigen/Core>
#include <cmath>
#include <random>
#include <span>

namespace fashion_mnist {
namespace {

// Each example is a column. Eigen is column-major, so an out x in matrix has the shape {in, out}.
using Matrix = Eigen::MatrixXf;
using Vector = Eigen::VectorXf;
using Eigen::Index;

constexpr Index kInputs = kPixels;
constexpr Index kHidden = 256;
constexpr Index kOutputs = kClasses;

// Of the training set's pixels, which run from 0 to 255.
constexpr float kPixelMean = 72.9F;
constexpr float kPixelDeviation = 90.0F;

struct Layer {
  Matrix weights;
  Vector bias;
};

std::span<const float> Flat(const auto& matrix) {
  return {matrix.data(), static_cast<size_t>(matrix.size())};
}

// Uniform within 1 / sqrt(inputs), as in torch.nn.Linear.
Layer RandomLayer(Index inputs, Index outputs, uint32_t seed) {
  std::mt19937 random(seed);
  const float bound = 1 / std::sqrt(static_cast<float>(inputs));
  Layer layer = {.weights = Matrix(outputs, inputs), .bias = Vector::Zero(outputs)};
  for (float& weight : layer.weights.reshaped()) {
    weight = bound * (static_cast<float>(random()) * 0x1p-31F - 1);
  }
  return layer;
}

Eigen::Map<const Matrix> Weights(std::span<const float> values, Index outputs) {
  return {values.data(), outputs, std::ssize(values) / outputs};
}

Eigen::Map<const Vector> Bias(std::span<const float> values) {
  return {values.data(), std::ssize(values)};
}

}  // namespace

struct Mlp::Matrices {
  void Forward(const stepwell::ParamViews& params, const Dataset& batch) {
    using Bytes = Eigen::Array<uint8_t, Eigen::Dynamic, Eigen::Dynamic>;
    const Eigen::Map<const Bytes> pixels(batch.pixels.data(), kInputs, std::ssize(batch.labels));
    input = (pixels.cast<float>() - kPixelMean) * (1 / kPixelDeviation);
    hidden.noalias() = Weights(params.at("w1"), kHidden) * input;
    hidden = (hidden.colwise() + Bias(params.at("b1"))).cwiseMax(0.0F);
    logits.noalias() = Weights(params.at("w2"), kOutputs) * hidden;
    logits.colwise() += Bias(params.at("b2"));
  }

  const Layer initial1 = RandomLayer(kInputs, kHidden, 1);
  const Layer initial2 = RandomLayer(kHidden, kOutputs, 2);
  Matrix input, hidden, logits;
  Matrix d_hidden, d_logits;
  Layer gradient1, gradient2;
};

Mlp::Mlp() : matrices_(std::make_unique<Matrices>()) {
  // Eigen sums a product in blocks sized to the caches, which may differ from one core to another.
  constexpr std::ptrdiff_t kKiB = 1024;
  Eigen::setCpuCacheSizes(32 * kKiB, 512 * kKiB, 4096 * kKiB);
}

Mlp::~Mlp() = default;

std::vector<stepwell::Tensor> Mlp::InitialParams() const {
  return {{"w1", {kInputs, kHidden}, Flat(matrices_->initial1.weights)},
          {"b1", {kHidden}, Flat(matrices_->initial1.bias)},
          {"w2", {kHidden, kOutputs}, Flat(matrices_->initial2.weights)},
          {"b2", {kOutputs}, Flat(matrices_->initial2.bias)}};
}

double Mlp::Backward(const stepwell::ParamViews& params, const Dataset& batch) {
  Matrices& m = *matrices_;
  m.Forward(params, batch);

  double loss = 0;
  m.d_logits.resizeLike(m.logits);
  for (Index i = 0; i < m.logits.cols(); ++i) {
    const Index label = batch.labels[i];
    const float highest = m.logits.col(i).maxCoeff();
    auto probabilities = m.d_logits.col(i);
    probabilities = (m.logits.col(i).array() - highest).exp();
    const float total = probabilities.sum();
    loss += std::log(total) + highest - m.logits(label, i);
    probabilities /= total;
    m.d_logits(label, i) -= 1;
  }
  m.d_logits /= static_cast<float>(batch.size());

  m.gradient2.weights.noalias() = m.d_logits * m.hidden.transpose();
  m.gradient2.bias = m.d_logits.rowwise().sum();
  m.d_hidden.noalias() = Weights(params.at("w2"), kOutputs).transpose() * m.d_logits;
  m.d_hidden = (m.hidden.array() > 0).select(m.d_hidden, 0.0F);
  m.gradient1.weights.noalias() = m.d_hidden * m.input.transpose();
  m.gradient1.bias = m.d_hidden.rowwise().sum();
  return loss / static_cast<double>(batch.size());
}

std::vector<stepwell::NamedValues> Mlp::Gradients() const {
  return {{"w1", Flat(matrices_->gradient1.weights)},
          {"b1", Flat(matrices_->gradient1.bias)},
          {"w2", Flat(matrices_->gradient2.weights)},
          {"b2", Flat(matrices_->gradient2.bias)}};
}

double Mlp::Accuracy(const stepwell::ParamViews& params, const Dataset& examples) {
  matrices_->Forward(params, examples);
  double correct = 0;
  for (Index i = 0; i < matrices_->logits.cols(); ++i) {
    Index guess = 0;
    matrices_->logits.col(i).maxCoeff(&guess);
    if (guess == examples.labels[i]) ++correct;
  }
  return correct / static_cast<double>(examples.size());
}

}  // namespace fashion_mnist
