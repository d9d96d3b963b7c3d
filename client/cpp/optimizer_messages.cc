#include "client/cpp/optimizer_messages.h"

#include <variant>

namespace stepwell {
inline namespace client {
namespace {

void SetKind(const SGD& from, v1::Optimizer& optimizer) {
  v1::Sgd& to = *optimizer.mutable_sgd();
  to.set_momentum(from.momentum);
  to.set_dampening(from.dampening);
  to.set_nesterov(from.nesterov);
  to.set_weight_decay(from.weight_decay);
  to.set_maximize(from.maximize);
}

// Those that Adam's relatives all have.
void SetAdamOptions(const auto& from, auto& to) {
  to.set_beta1(std::get<0>(from.betas));
  to.set_beta2(std::get<1>(from.betas));
  to.set_eps(from.eps);
  to.set_weight_decay(from.weight_decay);
  to.set_maximize(from.maximize);
}

void SetKind(const Adam& from, v1::Optimizer& optimizer) {
  SetAdamOptions(from, *optimizer.mutable_adam());
  optimizer.mutable_adam()->set_amsgrad(from.amsgrad);
}

void SetKind(const AdamW& from, v1::Optimizer& optimizer) {
  SetAdamOptions(from, *optimizer.mutable_adamw());
  optimizer.mutable_adamw()->set_amsgrad(from.amsgrad);
  optimizer.mutable_adamw()->set_cautious(from.cautious);
}

void SetKind(const Adagrad& from, v1::Optimizer& optimizer) {
  v1::Adagrad& to = *optimizer.mutable_adagrad();
  to.set_lr_decay(from.lr_decay);
  to.set_eps(from.eps);
  to.set_weight_decay(from.weight_decay);
  to.set_initial_accumulator_value(from.initial_accumulator_value);
  to.set_maximize(from.maximize);
}

void SetKind(const RMSprop& from, v1::Optimizer& optimizer) {
  v1::RmsProp& to = *optimizer.mutable_rmsprop();
  to.set_alpha(from.alpha);
  to.set_eps(from.eps);
  to.set_weight_decay(from.weight_decay);
  to.set_momentum(from.momentum);
  to.set_centered(from.centered);
  to.set_maximize(from.maximize);
}

void SetKind(const RowwiseAdagrad& from, v1::Optimizer& optimizer) {
  v1::RowwiseAdagrad& to = *optimizer.mutable_rowwise_adagrad();
  to.set_eps(from.eps);
  to.set_initial_accumulator_value(from.initial_accumulator_value);
}

void SetKind(const FTRL& from, v1::Optimizer& optimizer) {
  v1::Ftrl& to = *optimizer.mutable_ftrl();
  to.set_l1(from.l1);
  to.set_l2(from.l2);
  to.set_beta(from.beta);
  to.set_initial_accumulator_value(from.initial_accumulator_value);
}

void SetKind(const Lion& from, v1::Optimizer& optimizer) {
  v1::Lion& to = *optimizer.mutable_lion();
  to.set_beta1(from.betas.first);
  to.set_beta2(from.betas.second);
  to.set_weight_decay(from.weight_decay);
  to.set_maximize(from.maximize);
}

void SetKind(const Adadelta& from, v1::Optimizer& optimizer) {
  v1::Adadelta& to = *optimizer.mutable_adadelta();
  to.set_rho(from.rho);
  to.set_eps(from.eps);
  to.set_weight_decay(from.weight_decay);
  to.set_maximize(from.maximize);
}

void SetKind(const Adamax& from, v1::Optimizer& optimizer) {
  SetAdamOptions(from, *optimizer.mutable_adamax());
}

void SetKind(const RAdam& from, v1::Optimizer& optimizer) {
  v1::RAdam& to = *optimizer.mutable_radam();
  SetAdamOptions(from, to);
  to.set_decoupled_weight_decay(from.decoupled_weight_decay);
}

void SetKind(const NAdam& from, v1::Optimizer& optimizer) {
  v1::NAdam& to = *optimizer.mutable_nadam();
  SetAdamOptions(from, to);
  to.set_momentum_decay(from.momentum_decay);
  to.set_decoupled_weight_decay(from.decoupled_weight_decay);
}

void SetKind(const ASGD& from, v1::Optimizer& optimizer) {
  v1::Asgd& to = *optimizer.mutable_asgd();
  to.set_lambd(from.lambd);
  to.set_alpha(from.alpha);
  to.set_t0(from.t0);
  to.set_weight_decay(from.weight_decay);
  to.set_maximize(from.maximize);
}

void SetKind(const Rprop& from, v1::Optimizer& optimizer) {
  v1::Rprop& to = *optimizer.mutable_rprop();
  to.set_eta_minus(from.etas.first);
  to.set_eta_plus(from.etas.second);
  to.set_step_size_min(from.step_sizes.first);
  to.set_step_size_max(from.step_sizes.second);
  to.set_maximize(from.maximize);
}

void SetKind(const Adan& from, v1::Optimizer& optimizer) {
  v1::Adan& to = *optimizer.mutable_adan();
  SetAdamOptions(from, to);
  to.set_beta3(from.betas[2]);
  to.set_no_prox(from.no_prox);
}

void SetKind(const LAMB& from, v1::Optimizer& optimizer) {
  v1::Lamb& to = *optimizer.mutable_lamb();
  SetAdamOptions(from, to);
  to.set_use_trust_ratio(from.use_trust_ratio);
}

void SetKind(const Adafactor& from, v1::Optimizer& optimizer) {
  v1::Adafactor& to = *optimizer.mutable_adafactor();
  to.set_beta2_decay(from.beta2_decay);
  to.set_eps1(from.eps.first);
  to.set_eps2(from.eps.second);
  to.set_d(from.d);
  to.set_weight_decay(from.weight_decay);
  to.set_maximize(from.maximize);
  to.set_square_eps(from.square_eps);
  to.set_relative_step(from.relative_step);
  to.set_scale_parameter(from.scale_parameter);
}

void SetKind(const Muon& from, v1::Optimizer& optimizer) {
  v1::Muon& to = *optimizer.mutable_muon();
  to.set_weight_decay(from.weight_decay);
  to.set_momentum(from.momentum);
  to.set_nesterov(from.nesterov);
  to.set_ns_a(from.ns_coefficients[0]);
  to.set_ns_b(from.ns_coefficients[1]);
  to.set_ns_c(from.ns_coefficients[2]);
  to.set_eps(from.eps);
  to.set_ns_steps(from.ns_steps);
  to.set_match_rms_adamw(from.adjust_lr_fn == Muon::AdjustLr::kMatchRmsAdamW);
  to.set_spectral_unclamped(from.adjust_lr_fn == Muon::AdjustLr::kSpectralUnclamped);
  to.set_sgd_momentum(from.sgd_momentum);
  to.set_dampening(from.dampening);
}

}  // namespace

void SetOptimizer(const Optimizer& from, v1::Optimizer& to) {
  std::visit(
      [&to](const auto& kind) {
        to.set_lr(kind.lr);
        SetKind(kind, to);
      },
      from);
}

}  // namespace client
}  // namespace stepwell
