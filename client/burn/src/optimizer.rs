use std::collections::HashMap;

use burn::module::Module;
use burn::optim::GradientsParams;

use crate::groups::share_rate;
use crate::v1::{Hyperparameters, Outcome, Push, Role};
use crate::{Client, ConnectOptions, Error, Model, OpenOptions, Optimizers, Rate, Result, module};

/// Stands in for Burn's `ModuleOptimizer`, and has the server take the steps.
///
/// Float tensors that need a gradient are parameters. The others, such as running statistics and
/// frozen weights, are buffers, which a round averages.
pub struct RemoteOptimizer {
    model: Model,
    optimizers: Optimizers,
    /// What each step sends after [`Self::add`], since the model's groups lack the new parameters.
    regrouped: Option<Hyperparameters>,
    has_rate: bool,
}

impl RemoteOptimizer {
    /// Opens the model `name`, as the environment says, and gives `module` the server's values.
    /// `config` is a reference to an [`crate::OptimizerConfig`], or [`Optimizers`] for groups.
    pub fn new<M: Module>(
        name: &str,
        config: impl Into<Optimizers>,
        module: &mut M,
    ) -> Result<Self> {
        let client = Client::connect(ConnectOptions::default())?;
        Self::open(&client, name, config, module, OpenOptions::default())
    }

    pub fn open<M: Module>(
        client: &Client,
        name: &str,
        config: impl Into<Optimizers>,
        module: &mut M,
        options: OpenOptions,
    ) -> Result<Self> {
        let (arrays, names) = module::read(module, None);
        let by_name: HashMap<_, _> = arrays.iter().map(|array| (&*array.name, array)).collect();
        let parameters = module::parameters(&names, &|name| by_name.get(name).copied());
        if parameters.is_empty() {
            return Err(Error::invalid(
                "the module has nothing to train; make it on an autodiff device",
            ));
        }
        let optimizers = config.into();
        let hyperparameters = optimizers.hyperparameters(&parameters)?;
        let has_rate = options.lr.or(hyperparameters.optimizer.and_then(|own| own.lr)).is_some();
        if (options.schedule.is_some() || hyperparameters.schedule.is_some()) && !has_rate {
            return Err(Error::invalid("a schedule needs a rate to multiply; set OpenOptions::lr"));
        }
        let model = Model::open(client, name, &arrays, Some(hyperparameters), options)?;
        module::write(module, &names, &|name| model.get(name));
        Ok(Self { model, optimizers, regrouped: None, has_rate })
    }

    /// As Burn's own. With `None` for the rate, it is [`OpenOptions::lr`], times any schedule.
    ///
    /// # Panics
    ///
    /// On any error of [`Self::try_step`].
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<Rate>,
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
        lr: impl Into<Rate>,
        module: &mut M,
        grads: GradientsParams,
        mut push: Push,
    ) -> Result<Outcome> {
        let (mut arrays, names) = module::read(module, Some(grads));
        let rates = lr.into().overrides(&module::parameters(&names, &|name| self.model.get(name)));
        if rates.is_empty() && !self.has_rate {
            let rateless = Error::invalid("the step has no lr; give one, or set OpenOptions::lr");
            return Err(self.model.blame(rateless));
        }
        // First, so that the caller's own overrides have the last word.
        push.overrides.splice(0..0, rates);
        if !push.skip && push.hyperparameters.is_none() {
            push.hyperparameters = self.regrouped.clone();
        }
        arrays.retain(|array| {
            array.role == Role::Parameter || self.model.get(&array.name) != Some(array)
        });
        let step_before = self.model.global_step();
        let outcome = self.model.step(&arrays, push);
        if outcome.is_ok() || self.model.global_step() != step_before {
            module::write(module, &names, &|name| self.model.get(name));
        }
        outcome
    }

    /// Gives `module` the server's values. After `Timeout` or `PermissionDenied` the step is in
    /// doubt, and this settles it.
    pub fn pull<M: Module>(&mut self, module: &mut M) -> Result<()> {
        self.model.pull()?;
        let (_, names) = module::read(module, None);
        module::write(module, &names, &|name| self.model.get(name));
        Ok(())
    }

    /// Grows the model by those tensors of `module` that it lacks, as [`Model::add`] does, and gives
    /// `module` the server's values. New parameters join the groups that match them.
    pub fn add<M: Module>(&mut self, module: &mut M) -> Result<()> {
        let (mut arrays, names) = module::read(module, None);
        // One of another shape is sent too, for the server to refuse.
        arrays.retain(|new| self.model.get(&new.name).is_none_or(|old| old.shape != new.shape));
        self.model.add(&arrays)?;
        module::write(module, &names, &|name| self.model.get(name));

        let parameters = module::parameters(&names, &|name| self.model.get(name));
        let groups = self.optimizers.hyperparameters(&parameters)?.groups;
        if !groups.is_empty() {
            let mut regrouped = Hyperparameters { groups, ..self.model.hyperparameters() };
            share_rate(&mut regrouped);
            self.regrouped = Some(regrouped);
        }
        Ok(())
    }

    /// For the step and the cursor to resume from, and for its client.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Says that this worker has finished, so that rounds stop waiting for it.
    pub fn close(&mut self) -> Result<()> {
        self.model.close()
    }
}
