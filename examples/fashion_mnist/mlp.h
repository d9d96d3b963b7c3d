// A 784-256-10 perceptron with ReLU and cross-entropy loss. Its parameters live in Stepwell.

#pragma once

#include <memory>
#include <vector>

#include "examples/fashion_mnist/dataset.h"
#include "stepwell/tensors.h"

namespace fashion_mnist {

// The same inputs give the same bits in any process of one build.
class Mlp {
 public:
  Mlp();
  ~Mlp();

  // Values to create the model with, which last as long as this object.
  std::vector<stepwell::Tensor> InitialParams() const;

  // The mean loss over `batch`. Its gradient is left in Gradients().
  double Backward(const stepwell::ParamViews& params, const Dataset& batch);
  std::vector<stepwell::NamedValues> Gradients() const;

  // The fraction of `examples` that it classifies correctly.
  double Accuracy(const stepwell::ParamViews& params, const Dataset& examples);

 private:
  struct Matrices;  // Keeps Eigen, which is slow to compile, out of this header.
  std::unique_ptr<Matrices> matrices_;
};

}  // namespace fashion_mnist
