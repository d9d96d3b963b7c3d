//! Trains a small module with the current Burn, from burnpacks to burnpacks, and prints its values.
//!
//! Usage: judge-current OPTIMIZER STEPS FROM TO ENDING PRECISION
//!
//! FROM and TO are folders with `model.bpk` and `model-optim.bpk`. A file that FROM lacks starts
//! afresh. The last two arguments are those of the judge for 0.16, and must be `bpk full`.

use std::error::Error;
use std::path::Path;

use burn::module::ParamGroup;
use burn::nn::{Linear, LinearConfig, Relu};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{
    AdaGradConfig, AdafactorConfig, AdamConfig, AdamWConfig, AdanConfig, GradientsParams,
    LambConfig, LionConfig, ModuleOptimizer, MuonConfig, RmsPropConfig, SgdConfig,
};
use burn::prelude::*;

#[derive(Module, Debug)]
struct Net {
    layers: Vec<Linear>,
    activation: Relu,
}

impl Net {
    fn values(&self) -> Tensor<1> {
        let of_layer = |layer: &Linear| {
            let bias = layer.bias.as_ref().expect("each layer has a bias");
            [layer.weight.val().flatten(0, 1), bias.val()]
        };
        Tensor::cat(self.layers.iter().flat_map(of_layer).collect(), 0)
    }
}

fn new_optimizer(name: &str) -> Result<ModuleOptimizer, String> {
    Ok(match name {
        "sgd" => SgdConfig::new().with_momentum(Some(MomentumConfig::new())).init(),
        "adam" => AdamConfig::new().init(),
        "amsgrad" => AdamConfig::new().with_amsgrad(true).init(),
        "adamw" => AdamWConfig::new().with_weight_decay(0.1).init(),
        "adagrad" => AdaGradConfig::new().with_lr_decay(0.1).init(),
        "rmsprop" => RmsPropConfig::new().with_centered(true).init(),
        "lion" => LionConfig::new().init(),
        "adan" => AdanConfig::new().init(),
        "lamb" => LambConfig::new().init(),
        "adafactor" => AdafactorConfig::new().init(),
        "muon" => {
            let weights = ParamGroup::from_predicate("weight");
            AdamWConfig::new().with_weight_decay(0.1).init().with_group(
                weights,
                MuonConfig::new().build(),
                None,
            )
        }
        _ => return Err(format!("no optimizer is called {name}")),
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let [optimizer, steps, from, to, "bpk", "full"] = arguments[..] else {
        return Err("usage: judge-current OPTIMIZER STEPS FROM TO bpk full".into());
    };
    let files = |folder| ["model.bpk", "model-optim.bpk"].map(|name| Path::new(folder).join(name));

    let device = Device::default().autodiff();
    device.seed(1);
    let mut net = Net {
        layers: [(2, 3), (3, 1)].map(|(m, n)| LinearConfig::new(m, n).init(&device)).into(),
        activation: Relu::new(),
    };
    let mut optimizer = new_optimizer(optimizer)?;
    let [module, state] = files(from);
    if module.exists() {
        net = net.try_load_file(module)?;
    }
    if state.exists() {
        optimizer = optimizer.load(state)?;
    }

    for _ in 0..steps.parse::<u32>()? {
        let loss = net.values().mul_scalar(5).sin().sum();
        let grads = GradientsParams::from_grads(loss.backward(), &net);
        net = optimizer.step(0.01, net, grads);
    }

    let values: Vec<f32> = net.values().into_data().iter().collect();
    println!("{values:?}");
    let [module, state] = files(to);
    net.save_file(module)?;
    Ok(optimizer.save(state)?)
}
