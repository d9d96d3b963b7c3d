//! Burn's optimizer configurations, as the protocol's hyperparameters.

use burn::optim::{AdaGradConfig, AdamConfig, AdamWConfig, RmsPropConfig, SgdConfig};
use serde_json::{Value, json};

use crate::v1::optimizer::Kind;
use crate::v1::{self, Hyperparameters, clip};

/// The configuration of an optimizer that the server has.
pub trait OptimizerConfig {
    /// Without a learning rate, which Burn gives with each step.
    fn hyperparameters(&self) -> Hyperparameters;
}

// Burn keeps the fields private, so they are read as it would save them.

impl OptimizerConfig for SgdConfig {
    fn hyperparameters(&self) -> Hyperparameters {
        let fields = json!(self);
        let sgd = v1::Sgd {
            momentum: fields["momentum"]["momentum"].as_f64(),
            dampening: fields["momentum"]["dampening"].as_f64(),
            nesterov: fields["momentum"]["nesterov"].as_bool(),
            weight_decay: fields["weight_decay"]["penalty"].as_f64(),
            maximize: None,
        };
        assemble(Kind::Sgd(sgd), &fields["gradient_clipping"])
    }
}

impl OptimizerConfig for AdamConfig {
    fn hyperparameters(&self) -> Hyperparameters {
        let fields = json!(self);
        let adam = v1::Adam {
            beta1: fields["beta_1"].as_f64(),
            beta2: fields["beta_2"].as_f64(),
            eps: fields["epsilon"].as_f64(),
            weight_decay: fields["weight_decay"]["penalty"].as_f64(),
            amsgrad: fields["amsgrad"].as_bool(),
            maximize: None,
        };
        assemble(Kind::Adam(adam), &fields["grad_clipping"])
    }
}

impl OptimizerConfig for AdamWConfig {
    fn hyperparameters(&self) -> Hyperparameters {
        let fields = json!(self);
        let adamw = v1::AdamW {
            beta1: fields["beta_1"].as_f64(),
            beta2: fields["beta_2"].as_f64(),
            eps: fields["epsilon"].as_f64(),
            weight_decay: fields["weight_decay"].as_f64(),
            amsgrad: fields["amsgrad"].as_bool(),
            cautious: fields["cautious_weight_decay"].as_bool(),
            maximize: None,
        };
        assemble(Kind::Adamw(adamw), &fields["grad_clipping"])
    }
}

impl OptimizerConfig for AdaGradConfig {
    fn hyperparameters(&self) -> Hyperparameters {
        let fields = json!(self);
        let adagrad = v1::Adagrad {
            lr_decay: fields["lr_decay"].as_f64(),
            eps: fields["epsilon"].as_f64(),
            weight_decay: fields["weight_decay"]["penalty"].as_f64(),
            ..Default::default()
        };
        assemble(Kind::Adagrad(adagrad), &fields["grad_clipping"])
    }
}

impl OptimizerConfig for RmsPropConfig {
    fn hyperparameters(&self) -> Hyperparameters {
        let fields = json!(self);
        let rmsprop = v1::RmsProp {
            alpha: fields["alpha"].as_f64(),
            eps: fields["epsilon"].as_f64(),
            weight_decay: fields["weight_decay"]["penalty"].as_f64(),
            momentum: fields["momentum"].as_f64(),
            centered: fields["centered"].as_bool(),
            maximize: None,
        };
        assemble(Kind::Rmsprop(rmsprop), &fields["grad_clipping"])
    }
}

fn assemble(kind: Kind, clipping: &Value) -> Hyperparameters {
    let by_norm = clipping["Norm"].as_f64().map(clip::Kind::TensorNorm);
    let clip = by_norm.or(clipping["Value"].as_f64().map(clip::Kind::Value));
    Hyperparameters {
        optimizer: Some(v1::Optimizer { lr: None, kind: Some(kind) }),
        groups: Vec::new(),
        clip: clip.map(|kind| v1::Clip { kind: Some(kind) }),
        schedule: None,
    }
}
