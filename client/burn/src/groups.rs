//! Which optimizer steps which parameter.

use burn::grad_clipping::GradientClippingConfig;
use burn::module::{ParamGroup, ParamId};

use crate::config::clip_of;
use crate::v1::{self, Hyperparameters};
use crate::{Error, OptimizerConfig, Result};

/// An optimizer for a module, and others for groups of its parameters. They all take one step.
#[derive(Clone, Debug)]
pub struct Optimizers {
    /// The first optimizer's options, or else the first error, which opening the model reports.
    base: Result<Hyperparameters>,
    groups: Vec<(ParamGroup, v1::Optimizer)>,
}

impl Optimizers {
    /// `config` is for the parameters that are in no group.
    pub fn new(config: &impl OptimizerConfig) -> Self {
        Self { base: config.hyperparameters(), groups: Vec::new() }
    }

    /// As Burn's `ModuleOptimizer::with_group`: the last group that matches a parameter has it,
    /// and `clipping` counts in place of any in `config`. The server clips all the parameters
    /// alike, so `clipping` must be that of the first optimizer.
    pub fn with_group(
        mut self,
        group: ParamGroup,
        config: &impl OptimizerConfig,
        clipping: Option<GradientClippingConfig>,
    ) -> Self {
        self.base = self.base.and_then(|base| {
            if clipping.as_ref().map(clip_of) != base.clip {
                return Err(Error::invalid(
                    "the server clips all the parameters alike; give each group the first \
                     optimizer's clipping, or give none of them any",
                ));
            }
            self.groups.push((group, config.hyperparameters()?.optimizer.unwrap_or_default()));
            Ok(base)
        });
        self
    }

    /// Gives the group that was added last its own rate, in place of [`crate::OpenOptions::lr`].
    pub fn with_group_lr(mut self, lr: f64) -> Self {
        match self.groups.last_mut() {
            Some((_, optimizer)) => optimizer.lr = Some(lr),
            None => {
                let early = Error::invalid("with_group_lr needs a group; call with_group first");
                self.base = self.base.and(Err(early));
            }
        }
        self
    }

    /// The hyperparameters to send. They omit any group that matches none of `parameters`.
    pub(crate) fn hyperparameters(
        &self,
        parameters: &[(ParamId, &str)],
    ) -> Result<Hyperparameters> {
        let mut members = vec![Vec::new(); self.groups.len()];
        for (id, name) in parameters {
            if let Some(at) = self.groups.iter().rposition(|(of, _)| of.matches(id, Some(name))) {
                members[at].push(name.to_string());
            }
        }
        let mut all = self.base.clone()?;
        for (params, (_, optimizer)) in members.into_iter().zip(&self.groups) {
            if !params.is_empty() {
                all.groups.push(v1::Group { params, optimizer: Some(*optimizer) });
            }
        }
        Ok(all)
    }
}

impl<C: OptimizerConfig> From<&C> for Optimizers {
    fn from(config: &C) -> Self {
        Self::new(config)
    }
}

impl From<&Optimizers> for Optimizers {
    fn from(optimizers: &Optimizers) -> Self {
        optimizers.clone()
    }
}

/// Gives the first optimizer's rate to the groups that have none of their own.
pub(crate) fn share_rate(hyperparameters: &mut Hyperparameters) {
    let lr = hyperparameters.optimizer.and_then(|optimizer| optimizer.lr);
    for optimizer in hyperparameters.groups.iter_mut().flat_map(|group| &mut group.optimizer) {
        optimizer.lr = optimizer.lr.or(lr);
    }
}
