//! The learning rate of one step.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::ParamId;

use crate::v1::Override;

/// What a step takes as its rate: a number, the rates of a Burn scheduler, which may differ between
/// groups, or `None` for those that the model was opened with.
#[derive(Clone)]
pub struct Rate(Option<ModuleLearningRate>);

impl From<f64> for Rate {
    fn from(lr: f64) -> Self {
        Some(lr).into()
    }
}

impl From<Option<f64>> for Rate {
    fn from(lr: Option<f64>) -> Self {
        Self(lr.map(Into::into))
    }
}

impl From<ModuleLearningRate> for Rate {
    fn from(rates: ModuleLearningRate) -> Self {
        Self(Some(rates))
    }
}

impl Rate {
    /// One for all the parameters, and then one for each other rate. Empty if no rate is given.
    pub(crate) fn overrides(&self, parameters: &[(ParamId, &str)]) -> Vec<Override> {
        let Some(rates) = &self.0 else { return Vec::new() };
        let mut sharing = vec![(rates.base(), Vec::new())];
        for &(id, name) in parameters {
            let lr = rates.lr_from_param(id, Some(name));
            match sharing.iter().position(|(other, _)| other.to_bits() == lr.to_bits()) {
                Some(0) => {}
                Some(at) => sharing[at].1.push(name.into()),
                None => sharing.push((lr, vec![name.into()])),
            }
        }
        let set = |(lr, params)| Override {
            params,
            options: [("lr".into(), lr)].into(),
            ..Default::default()
        };
        sharing.into_iter().map(set).collect()
    }
}
