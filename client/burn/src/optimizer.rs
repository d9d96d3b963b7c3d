use burn::module::Module;
use burn::optim::GradientsParams;

use crate::v1::{Outcome, Override, Push, Role};
use crate::{Client, ConnectOptions, Error, Model, OpenOptions, OptimizerConfig, Result, module};

/// Stands in for Burn's `ModuleOptimizer`, and has the server take the steps.
///
/// Float tensors that need a gradient are parameters. The others, such as running statistics and
/// frozen weights, are buffers, which a round averages.
pub struct RemoteOptimizer {
    model: Model,
    has_rate: bool,
}

impl RemoteOptimizer {
    /// Opens the model `name`, as the environment says, and gives `module` the server's values.
    pub fn new<M: Module>(
        name: &str,
        config: &impl OptimizerConfig,
        module: &mut M,
    ) -> Result<Self> {
        let client = Client::connect(ConnectOptions::default())?;
        Self::open(&client, name, config, module, OpenOptions::default())
    }

    pub fn open<M: Module>(
        client: &Client,
        name: &str,
        config: &impl OptimizerConfig,
        module: &mut M,
        options: OpenOptions,
    ) -> Result<Self> {
        let (arrays, names) = module::read(module, None);
        if arrays.iter().all(|array| array.role != Role::Parameter) {
            return Err(Error::invalid(
                "the module has nothing to train; make it on an autodiff device",
            ));
        }
        let has_rate = options.lr.is_some();
        if options.schedule.is_some() && !has_rate {
            return Err(Error::invalid("a schedule needs a rate to multiply; set OpenOptions::lr"));
        }
        let model = Model::open(client, name, &arrays, Some(config.hyperparameters()?), options)?;
        module::write(module, &names, &model);
        Ok(Self { model, has_rate })
    }

    /// As Burn's own. With `None` for the rate, it is [`OpenOptions::lr`], times any schedule.
    ///
    /// # Panics
    ///
    /// On any error of [`Self::try_step`].
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<Option<f64>>,
        mut module: M,
        grads: GradientsParams,
    ) -> M {
        if let Err(error) = self.try_step(lr, &mut module, grads, Push::default()) {
            panic!("stepwell: {error}");
        }
        module
    }

    /// `push` may have a weight, a cursor and scalars. After `Timeout` or `PermissionDenied` the
    /// step is in doubt: repeat it, or call [`Self::pull`]. After an error the module is as it was,
    /// unless the call settled an earlier step, whose values it then has.
    pub fn try_step<M: Module>(
        &mut self,
        lr: impl Into<Option<f64>>,
        module: &mut M,
        grads: GradientsParams,
        mut push: Push,
    ) -> Result<Outcome> {
        self.set_rate(lr.into(), &mut push).map_err(|error| self.model.blame(error))?;
        let (mut arrays, names) = module::read(module, Some(grads));
        arrays.retain(|array| {
            array.role == Role::Parameter || self.model.get(&array.name) != Some(array)
        });
        let step_before = self.model.global_step();
        let outcome = self.model.step(&arrays, push);
        if outcome.is_ok() || self.model.global_step() != step_before {
            module::write(module, &names, &self.model);
        }
        outcome
    }

    /// Gives `module` the server's values. After `Timeout` or `PermissionDenied` the step is in
    /// doubt, and this settles it.
    pub fn pull<M: Module>(&mut self, module: &mut M) -> Result<()> {
        self.model.pull()?;
        let (_, names) = module::read(module, None);
        module::write(module, &names, &self.model);
        Ok(())
    }

    /// For the step and the cursor to resume from.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Says that this worker has finished, so that rounds stop waiting for it.
    pub fn close(&mut self) -> Result<()> {
        self.model.close()
    }

    fn set_rate(&self, lr: Option<f64>, push: &mut Push) -> Result<()> {
        match lr {
            Some(lr) => {
                // First, so that the caller's own overrides have the last word.
                let options = [("lr".into(), lr)].into();
                push.overrides.insert(0, Override { options, ..Default::default() });
                Ok(())
            }
            None if self.has_rate => Ok(()),
            None => Err(Error::invalid("the step has no lr; give one, or set OpenOptions::lr")),
        }
    }
}
