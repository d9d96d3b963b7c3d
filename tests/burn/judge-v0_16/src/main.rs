//! Trains a small module with Burn 0.16, from records to records, and prints its values.
//!
//! Usage: judge-v0_16 OPTIMIZER STEPS FROM TO ENDING PRECISION
//!
//! FROM and TO are folders with `model.ENDING` and `model-optim.ENDING`. A file that FROM lacks
//! starts afresh.

use std::error::Error;
use std::path::Path;

use burn::backend::{Autodiff, NdArray};
use burn::nn::{Linear, LinearConfig, Relu};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{
    AdaGradConfig, AdamConfig, AdamWConfig, GradientsParams, Optimizer, RmsPropConfig, SgdConfig,
};
use burn::prelude::*;
use burn::record::{
    DoublePrecisionSettings, FileRecorder, FullPrecisionSettings, HalfPrecisionSettings,
    JsonGzFileRecorder, NamedMpkFileRecorder, NamedMpkGzFileRecorder, PrettyJsonFileRecorder,
};

type Cpu = Autodiff<NdArray>;
type Outcome = Result<(), Box<dyn Error>>;

#[derive(Module, Debug)]
struct Net<B: Backend> {
    layers: Vec<Linear<B>>,
    activation: Relu,
}

impl<B: Backend> Net<B> {
    fn values(&self) -> Tensor<B, 1> {
        let of_layer = |layer: &Linear<B>| {
            let bias = layer.bias.as_ref().expect("each layer has a bias");
            [layer.weight.val().flatten(0, 1), bias.val()]
        };
        Tensor::cat(self.layers.iter().flat_map(of_layer).collect(), 0)
    }
}

struct Run<'a> {
    optimizer: &'a str,
    steps: u32,
    from: &'a Path,
    to: &'a Path,
}

impl Run<'_> {
    fn with_recorder<R: FileRecorder<Cpu>>(&self) -> Outcome {
        let (recorder, momentum) = (R::default(), Some(MomentumConfig::new()));
        match self.optimizer {
            "sgd" => self.train(recorder, SgdConfig::new().with_momentum(momentum).init()),
            "adam" => self.train(recorder, AdamConfig::new().init()),
            "adamw" => self.train(recorder, AdamWConfig::new().with_weight_decay(0.1).init()),
            "adagrad" => self.train(recorder, AdaGradConfig::new().with_lr_decay(0.1).init()),
            "rmsprop" => self.train(recorder, RmsPropConfig::new().with_centered(true).init()),
            other => Err(format!("no optimizer is called {other}").into()),
        }
    }

    fn train<R: FileRecorder<Cpu>>(
        &self,
        recorder: R,
        mut optimizer: impl Optimizer<Net<Cpu>, Cpu>,
    ) -> Outcome {
        let device = Default::default();
        Cpu::seed(1);
        let mut net = Net::<Cpu> {
            layers: [(2, 3), (3, 1)].map(|(m, n)| LinearConfig::new(m, n).init(&device)).into(),
            activation: Relu::new(),
        };
        let saved = |name| {
            let stem = self.from.join(name);
            stem.with_extension(R::file_extension()).exists().then_some(stem)
        };
        if let Some(module) = saved("model") {
            net = net.load_file(module, &recorder, &device)?;
        }
        if let Some(state) = saved("model-optim") {
            optimizer = optimizer.load_record(recorder.load(state, &device)?);
        }

        for _ in 0..self.steps {
            let loss = net.values().mul_scalar(5).sin().sum();
            let grads = GradientsParams::from_grads(loss.backward(), &net);
            net = optimizer.step(0.01, net, grads);
        }

        let values: Vec<f32> = net.values().into_data().iter().collect();
        println!("{values:?}");
        net.save_file(self.to.join("model"), &recorder)?;
        Ok(recorder.record(optimizer.to_record(), self.to.join("model-optim"))?)
    }
}

fn main() -> Outcome {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [optimizer, steps, from, to, ending, precision] = &arguments[..] else {
        return Err("usage: judge-v0_16 OPTIMIZER STEPS FROM TO ENDING PRECISION".into());
    };
    let run = Run { optimizer, steps: steps.parse()?, from: Path::new(from), to: Path::new(to) };
    match (ending.as_str(), precision.as_str()) {
        ("mpk", "full") => run.with_recorder::<NamedMpkFileRecorder<FullPrecisionSettings>>(),
        ("mpk", "half") => run.with_recorder::<NamedMpkFileRecorder<HalfPrecisionSettings>>(),
        ("mpk.gz", "double") => {
            run.with_recorder::<NamedMpkGzFileRecorder<DoublePrecisionSettings>>()
        }
        ("json", "full") => run.with_recorder::<PrettyJsonFileRecorder<FullPrecisionSettings>>(),
        ("json.gz", "full") => run.with_recorder::<JsonGzFileRecorder<FullPrecisionSettings>>(),
        _ => Err(format!("no recorder was built for {ending} at {precision} precision").into()),
    }
}
