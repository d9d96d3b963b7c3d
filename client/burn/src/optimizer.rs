use burn::module::Module;
use burn::optim::GradientsParams;

use crate::v1::{Outcome, Push, Role};
use crate::{Client, ConnectOptions, Error, Model, OpenOptions, OptimizerConfig, Result, module};

/// Stands in for Burn's `ModuleOptimizer`, and has the server take the steps.
///
/// Float tensors that need a gradient are parameters. The others, such as running statistics and
/// frozen weights, are buffers, which a round averages.
pub struct RemoteOptimizer {
    model: Model,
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
        let model = Model::open(client, name, &arrays, Some(config.hyperparameters()), options)?;
        module::write(module, &names, &model);
        Ok(Self { model })
    }

    /// As Burn's own.
    ///
    /// # Panics
    ///
    /// On any error of [`Self::try_step`].
    pub fn step<M: Module>(&mut self, lr: f64, mut module: M, grads: GradientsParams) -> M {
        if let Err(error) = self.try_step(lr, &mut module, grads, Push::default()) {
            panic!("stepwell: {error}");
        }
        module
    }

    /// `push` may have a weight, a cursor and scalars. After an error the module is as it was.
    pub fn try_step<M: Module>(
        &mut self,
        lr: f64,
        module: &mut M,
        grads: GradientsParams,
        mut push: Push,
    ) -> Result<Outcome> {
        let (mut arrays, names) = module::read(module, Some(grads));
        arrays.retain(|array| {
            array.role == Role::Parameter || self.model.get(&array.name) != Some(array)
        });
        let hyperparameters =
            push.hyperparameters.get_or_insert_with(|| self.model.hyperparameters());
        hyperparameters.optimizer.get_or_insert_default().lr = Some(lr);
        let outcome = self.model.step(&arrays, push)?;
        module::write(module, &names, &self.model);
        Ok(outcome)
    }

    /// For the step and the cursor to resume from.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Says that this worker has finished, so that rounds stop waiting for it.
    pub fn close(&mut self) -> Result<()> {
        self.model.close()
    }
}
