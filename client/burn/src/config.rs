//! Burn's optimizer configurations, as the protocol's hyperparameters.

use burn::grad_clipping::GradientClippingConfig;
use burn::optim::{
    AdaGradConfig, AdafactorConfig, AdamConfig, AdamWConfig, AdanConfig, AdjustLrFn, LambConfig,
    LionConfig, MuonConfig, RmsPropConfig, SgdConfig,
};
use serde_json::{Value, json};

use crate::v1::optimizer::Kind;
use crate::v1::{self, Hyperparameters, clip};
use crate::{Error, Result};

/// The configuration of an optimizer that the server has: one of Burn's, one of the protocol's such
/// as [`v1::NAdam`], or whole [`Hyperparameters`].
pub trait OptimizerConfig {
    /// Burn's have no learning rate, which it gives with each step. `InvalidArgument` if an option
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

    fn clip(&self, key: &str) -> Result<Option<v1::Clip>> {
        self.read(&[key], |json| serde_json::from_value(json.clone()).ok().as_ref().map(clip_of))
    }
}

pub(crate) fn clip_of(clipping: &GradientClippingConfig) -> v1::Clip {
    let kind = match *clipping {
        GradientClippingConfig::Norm(norm) => clip::Kind::TensorNorm(norm.into()),
        GradientClippingConfig::Value(limit) => clip::Kind::Value(limit.into()),
    };
    v1::Clip { kind: Some(kind) }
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

impl OptimizerConfig for LionConfig {
    fn hyperparameters(&self) -> Result<Hyperparameters> {
        let fields = Fields(json!(self));
        let lion = v1::Lion {
            beta1: fields.number(&["beta_1"])?,
            beta2: fields.number(&["beta_2"])?,
            weight_decay: fields.number(&["weight_decay"])?,
            maximize: None,
        };
        Ok(assemble(Kind::Lion(lion), fields.clip("grad_clipping")?))
    }
}

impl OptimizerConfig for AdanConfig {
    fn hyperparameters(&self) -> Result<Hyperparameters> {
        let fields = Fields(json!(self));
        let adan = v1::Adan {
            beta1: fields.number(&["beta_1"])?,
            beta2: fields.number(&["beta_2"])?,
            beta3: fields.number(&["beta_3"])?,
            eps: fields.number(&["epsilon"])?,
            weight_decay: fields.number(&["weight_decay"])?,
            no_prox: fields.flag(&["no_prox"])?,
            maximize: None,
        };
        Ok(assemble(Kind::Adan(adan), fields.clip("grad_clipping")?))
    }
}

impl OptimizerConfig for LambConfig {
    fn hyperparameters(&self) -> Result<Hyperparameters> {
        let fields = Fields(json!(self));
        let lamb = v1::Lamb {
            beta1: fields.number(&["beta_1"])?,
            beta2: fields.number(&["beta_2"])?,
            eps: fields.number(&["epsilon"])?,
            weight_decay: fields.number(&["weight_decay"])?,
            use_trust_ratio: fields.flag(&["use_trust_ratio"])?,
            maximize: None,
        };
        Ok(assemble(Kind::Lamb(lamb), fields.clip("grad_clipping")?))
    }
}

impl OptimizerConfig for AdafactorConfig {
    fn hyperparameters(&self) -> Result<Hyperparameters> {
        let fields = Fields(json!(self));
        let adafactor = v1::Adafactor {
            beta2_decay: fields.number(&["decay_rate"])?,
            // Burn adds its first epsilon to the squares, where PyTorch bounds their root with it.
            eps1: Some(0.0),
            square_eps: fields.number(&["epsilon_1"])?,
            eps2: fields.number(&["epsilon_2"])?,
            d: fields.number(&["clip_threshold"])?,
            weight_decay: fields.number(&["weight_decay"])?,
            relative_step: fields.flag(&["relative_step"])?,
            scale_parameter: fields.flag(&["scale_parameter"])?,
            maximize: None,
        };
        Ok(assemble(Kind::Adafactor(adafactor), fields.clip("grad_clipping")?))
    }
}

impl OptimizerConfig for MuonConfig {
    fn hyperparameters(&self) -> Result<Hyperparameters> {
        let fields = Fields(json!(self));
        let coefficient = |at: usize| fields.read(&["ns_coefficients"], |all| all[at].as_f64());
        let adjustment =
            fields.read(&["adjust_lr_fn"], |json| serde_json::from_value(json.clone()).ok())?;
        let muon = v1::Muon {
            // Left unset, it would be PyTorch's default, which is not 0.
            weight_decay: fields.number(&["weight_decay", "penalty"])?.or(Some(0.0)),
            sgd_momentum: Some(true),
            momentum: fields.number(&["momentum", "momentum"])?,
            dampening: fields.number(&["momentum", "dampening"])?,
            nesterov: fields.flag(&["momentum", "nesterov"])?,
            ns_a: coefficient(0)?,
            ns_b: coefficient(1)?,
            ns_c: coefficient(2)?,
            ns_steps: fields.number(&["ns_steps"])?,
            eps: fields.number(&["epsilon"])?,
            match_rms_adamw: adjustment.map(|adjustment| match adjustment {
                AdjustLrFn::Original => false,
                AdjustLrFn::MatchRmsAdamW => true,
            }),
            spectral_unclamped: None,
        };
        Ok(assemble(Kind::Muon(muon), None))
    }
}

/// Makes configurations of the protocol's optimizers, given as `Kind`'s variant and its message.
macro_rules! configurations {
    ($($kind:ident($message:ident)),+) => {$(
        impl OptimizerConfig for v1::$message {
            fn hyperparameters(&self) -> Result<Hyperparameters> {
                Ok(assemble(Kind::$kind(*self), None))
            }
        }
    )+};
}

configurations! {
    Sgd(Sgd), Adam(Adam), Adamw(AdamW), Adagrad(Adagrad), Rmsprop(RmsProp), Ftrl(Ftrl), Lion(Lion),
    Adadelta(Adadelta), Adamax(Adamax), Radam(RAdam), Nadam(NAdam), Asgd(Asgd), Rprop(Rprop),
    Adan(Adan), Lamb(Lamb), Adafactor(Adafactor), Muon(Muon)
}

impl OptimizerConfig for Hyperparameters {
    fn hyperparameters(&self) -> Result<Hyperparameters> {
        Ok(self.clone())
    }
}

fn assemble(kind: Kind, clip: Option<v1::Clip>) -> Hyperparameters {
    Hyperparameters {
        optimizer: Some(v1::Optimizer { lr: None, kind: Some(kind) }),
        groups: Vec::new(),
        clip,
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
