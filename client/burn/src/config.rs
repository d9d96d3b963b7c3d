//! Burn's optimizer configurations, as the protocol's hyperparameters.

use burn::optim::{AdaGradConfig, AdamConfig, AdamWConfig, RmsPropConfig, SgdConfig};
use serde_json::{Value, json};

use crate::v1::optimizer::Kind;
use crate::v1::{self, Hyperparameters, clip};
use crate::{Error, Result};

/// The configuration of an optimizer that the server has.
pub trait OptimizerConfig {
    /// Without a learning rate, which Burn gives with each step. `InvalidArgument` if an option
    /// is not where this crate expects it, as may happen with another release of Burn.
    fn hyperparameters(&self) -> Result<Hyperparameters>;
}

/// A configuration as Burn would save it, since it keeps the fields private.
struct Fields(Value);

impl Fields {
    /// None if the option, or the section that has it, is turned off.
    fn read<T>(&self, path: &[&str], convert: impl Fn(&Value) -> Option<T>) -> Result<Option<T>> {
        let lacking = || {
            let name = path.join(".");
            Error::invalid(format!("cannot read Burn's option {name:?}; use Burn 0.22"))
        };
        let mut value = &self.0;
        for key in path {
            value = value.get(key).ok_or_else(lacking)?;
            if value.is_null() {
                return Ok(None);
            }
        }
        convert(value).map(Some).ok_or_else(lacking)
    }

    fn number(&self, path: &[&str]) -> Result<Option<f64>> {
        self.read(path, Value::as_f64)
    }

    fn flag(&self, path: &[&str]) -> Result<Option<bool>> {
        self.read(path, Value::as_bool)
    }

    fn clip(&self, key: &str) -> Result<Option<clip::Kind>> {
        self.read(&[key], |clipping| {
            let by_norm = clipping["Norm"].as_f64().map(clip::Kind::TensorNorm);
            by_norm.or(clipping["Value"].as_f64().map(clip::Kind::Value))
        })
    }
}

impl OptimizerConfig for SgdConfig {
    fn hyperparameters(&self) -> Result<Hyperparameters> {
        let fields = Fields(json!(self));
        let sgd = v1::Sgd {
            momentum: fields.number(&["momentum", "momentum"])?,
            dampening: fields.number(&["momentum", "dampening"])?,
            nesterov: fields.flag(&["momentum", "nesterov"])?,
            weight_decay: fields.number(&["weight_decay", "penalty"])?,
            maximize: None,
        };
        Ok(assemble(Kind::Sgd(sgd), fields.clip("gradient_clipping")?))
    }
}

impl OptimizerConfig for AdamConfig {
    fn hyperparameters(&self) -> Result<Hyperparameters> {
        let fields = Fields(json!(self));
        let adam = v1::Adam {
            beta1: fields.number(&["beta_1"])?,
            beta2: fields.number(&["beta_2"])?,
            eps: fields.number(&["epsilon"])?,
            weight_decay: fields.number(&["weight_decay", "penalty"])?,
            amsgrad: fields.flag(&["amsgrad"])?,
            maximize: None,
        };
        Ok(assemble(Kind::Adam(adam), fields.clip("grad_clipping")?))
    }
}

impl OptimizerConfig for AdamWConfig {
    fn hyperparameters(&self) -> Result<Hyperparameters> {
        let fields = Fields(json!(self));
        let adamw = v1::AdamW {
            beta1: fields.number(&["beta_1"])?,
            beta2: fields.number(&["beta_2"])?,
            eps: fields.number(&["epsilon"])?,
            weight_decay: fields.number(&["weight_decay"])?,
            amsgrad: fields.flag(&["amsgrad"])?,
            cautious: fields.flag(&["cautious_weight_decay"])?,
            maximize: None,
        };
        Ok(assemble(Kind::Adamw(adamw), fields.clip("grad_clipping")?))
    }
}

impl OptimizerConfig for AdaGradConfig {
    fn hyperparameters(&self) -> Result<Hyperparameters> {
        let fields = Fields(json!(self));
        let adagrad = v1::Adagrad {
            lr_decay: fields.number(&["lr_decay"])?,
            eps: fields.number(&["epsilon"])?,
            weight_decay: fields.number(&["weight_decay", "penalty"])?,
            ..Default::default()
        };
        Ok(assemble(Kind::Adagrad(adagrad), fields.clip("grad_clipping")?))
    }
}

impl OptimizerConfig for RmsPropConfig {
    fn hyperparameters(&self) -> Result<Hyperparameters> {
        let fields = Fields(json!(self));
        let rmsprop = v1::RmsProp {
            alpha: fields.number(&["alpha"])?,
            eps: fields.number(&["epsilon"])?,
            weight_decay: fields.number(&["weight_decay", "penalty"])?,
            momentum: fields.number(&["momentum"])?,
            centered: fields.flag(&["centered"])?,
            maximize: None,
        };
        Ok(assemble(Kind::Rmsprop(rmsprop), fields.clip("grad_clipping")?))
    }
}

fn assemble(kind: Kind, clip: Option<clip::Kind>) -> Hyperparameters {
    Hyperparameters {
        optimizer: Some(v1::Optimizer { lr: None, kind: Some(kind) }),
        groups: Vec::new(),
        clip: clip.map(|kind| v1::Clip { kind: Some(kind) }),
        schedule: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn an_option_that_is_not_found_is_an_error_and_one_that_is_off_is_not() {
        let fields = Fields(json!({"off": null, "decay": {"rate": 0.5}, "clip": {"Other": 1}}));
        assert_eq!(fields.number(&["decay", "rate"]).unwrap(), Some(0.5));
        assert_eq!(fields.number(&["off", "rate"]).unwrap(), None);
        for error in [
            fields.number(&["epsilon"]).unwrap_err(),
            fields.number(&["decay", "penalty"]).unwrap_err(),
            fields.flag(&["decay", "rate"]).unwrap_err(),
            fields.clip("clip").unwrap_err(),
        ] {
            assert_eq!(error.kind, ErrorKind::InvalidArgument);
        }
    }
}
