//! Random options and gradients, stepped by the server and by Burn.

use burn::grad_clipping::GradientClippingConfig as Clipping;
use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrSchedulerConfig};
use burn::module::{Param, ParamGroup};
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{
    AdafactorConfig, AdamWConfig, AdanConfig, AdjustLrFn, GradientsParams, LambConfig, LionConfig,
    ModuleOptimizer, MuonConfig,
};
use burn::prelude::*;
use stepwell_burn::v1::{self, Push};
use stepwell_burn::{
    Client, ConnectOptions, ErrorKind, ExponentialLR, OpenOptions, Optimizers, Rate,
    RemoteOptimizer,
};

const SEEDS: u64 = 12;
const STEPS: usize = 6;

/// SplitMix64.
struct Random(u64);

impl Random {
    fn between(&mut self, low: f32, high: f32) -> f32 {
        self.0 = self.0.wrapping_add(0x9e3779b97f4a7c15);
        let bits = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58476d1ce4e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d049bb133111eb);
        low + (high - low) * (bits >> 40) as f32 / (1 << 24) as f32
    }

    /// Ten to a power between these.
    fn magnitude(&mut self, low: f32, high: f32) -> f32 {
        10f32.powf(self.between(low, high))
    }

    fn flag(&mut self) -> bool {
        self.between(0.0, 1.0) < 0.5
    }

    fn beta(&mut self) -> f32 {
        self.between(0.3, 0.99)
    }

    fn decay(&mut self) -> f32 {
        self.between(-0.2, 0.5).max(0.0)
    }

    fn clipping(&mut self) -> Option<Clipping> {
        let kind = if self.flag() { Clipping::Norm } else { Clipping::Value };
        self.flag().then(|| kind(self.between(0.3, 1.0)))
    }

    fn tensor<const D: usize>(&mut self, shape: [usize; D], device: &Device) -> Tensor<D> {
        let values = Vec::from_iter((0..shape.iter().product()).map(|_| self.between(-1.0, 1.0)));
        Tensor::from_data(TensorData::new(values, shape), device)
    }

    fn param<const D: usize>(&mut self, shape: [usize; D]) -> Param<Tensor<D>> {
        Param::from_tensor(self.tensor(shape, &Device::default().autodiff()))
    }

    /// One time in five the parameter gets none, and its count of steps falls behind.
    fn gradient<const D: usize>(&mut self, of: &Param<Tensor<D>>, grads: &mut GradientsParams) {
        if self.between(0.0, 1.0) > 0.2 {
            grads.register(of.id, self.tensor(of.dims(), &Device::default()));
        }
    }
}

#[derive(Module, Debug)]
struct Shapes {
    vector: Param<Tensor<1>>,
    matrices: Vec<Param<Tensor<2>>>,
    stack: Param<Tensor<3>>,
}

impl Shapes {
    fn new(random: &mut Random) -> Self {
        let matrices = [[5, 3], [2, 6], [1, 4]].map(|shape| random.param(shape)).into();
        Self { vector: random.param([4]), matrices, stack: random.param([2, 3, 4]) }
    }

    fn grads(&self, random: &mut Random) -> GradientsParams {
        let mut grads = GradientsParams::new();
        random.gradient(&self.vector, &mut grads);
        self.matrices.iter().for_each(|matrix| random.gradient(matrix, &mut grads));
        random.gradient(&self.stack, &mut grads);
        grads
    }

    fn values(&self) -> Vec<f32> {
        let mut all = vec![self.vector.to_data(), self.stack.to_data()];
        all.extend(self.matrices.iter().map(|matrix| matrix.to_data()));
        all.iter().flat_map(|data| data.iter::<f32>()).collect()
    }
}

/// The same module, under the server and under Burn.
struct Twins {
    name: String,
    ours: Shapes,
    theirs: Shapes,
    remote: RemoteOptimizer,
    local: ModuleOptimizer,
    random: Random,
}

impl Twins {
    fn new(name: &str, mut random: Random, (config, local): Pair, options: OpenOptions) -> Self {
        let client = Client::connect(ConnectOptions::default()).unwrap();
        let theirs = Shapes::new(&mut random);
        let mut ours = theirs.clone();
        let remote = RemoteOptimizer::open(&client, name, config, &mut ours, options).unwrap();
        Self { name: name.into(), ours, theirs, remote, local, random }
    }

    fn step(&mut self, our_lr: impl Into<Rate>, their_lr: impl Into<ModuleLearningRate>) {
        let grads = self.ours.grads(&mut Random(self.random.0));
        self.remote.try_step(our_lr, &mut self.ours, grads, Push::default()).unwrap();
        let grads = self.theirs.grads(&mut self.random);
        self.theirs = self.local.step(their_lr, self.theirs.clone(), grads);
        for (our, their) in self.ours.values().into_iter().zip(self.theirs.values()) {
            assert!((our - their).abs() < 1e-5, "{}: {our} is not {their}", self.name);
        }
    }
}

type Pair = (Optimizers, ModuleOptimizer);

/// Rates go up to `most`.
fn assert_follows_burn(name: &str, most: f32, choose: impl Fn(&mut Random) -> Pair) {
    for seed in 0..SEEDS {
        let mut random = Random(seed);
        let pair = choose(&mut random);
        let mut twins = Twins::new(&format!("{name}-{seed}"), random, pair, Default::default());
        let start = twins.ours.values();
        for _ in 0..STEPS {
            let lr = f64::from(twins.random.between(most / 10.0, most));
            twins.step(lr, lr);
        }
        assert_ne!(twins.ours.values(), start);
    }
}

#[test]
fn lion_follows_burn() {
    assert_follows_burn("lion", 0.1, |random| {
        let config = LionConfig::new()
            .with_beta_1(random.beta())
            .with_beta_2(random.beta())
            .with_weight_decay(random.decay())
            .with_grad_clipping(random.clipping());
        (Optimizers::new(&config), config.init())
    });
}

#[test]
fn adan_follows_burn() {
    assert_follows_burn("adan", 0.1, |random| {
        let config = AdanConfig::new()
            .with_beta_1(random.beta())
            .with_beta_2(random.beta())
            .with_beta_3(random.beta())
            .with_epsilon(random.magnitude(-8.0, 0.0))
            .with_weight_decay(random.decay())
            .with_no_prox(random.flag())
            .with_grad_clipping(random.clipping());
        (Optimizers::new(&config), config.init())
    });
}

#[test]
fn lamb_follows_burn() {
    assert_follows_burn("lamb", 0.1, |random| {
        let config = LambConfig::new()
            .with_beta_1(random.beta())
            .with_beta_2(random.beta())
            .with_epsilon(random.magnitude(-8.0, 0.0))
            .with_weight_decay(random.decay())
            .with_use_trust_ratio(random.flag())
            .with_grad_clipping(random.clipping());
        (Optimizers::new(&config), config.init())
    });
}

/// Only a large rate meets the limit of `relative_step`.
#[test]
fn adafactor_follows_burn() {
    assert_follows_burn("adafactor", 0.8, |random| {
        let config = AdafactorConfig::new()
            .with_epsilon_1(if random.flag() { 1e-30 } else { random.magnitude(-4.0, 0.0) })
            .with_epsilon_2(random.between(0.001, 1.0))
            .with_clip_threshold(random.between(0.5, 1.5))
            .with_decay_rate(random.between(-1.0, -0.1).into())
            .with_relative_step(random.flag())
            .with_scale_parameter(random.flag())
            .with_weight_decay(random.decay())
            .with_grad_clipping(random.clipping());
        (Optimizers::new(&config), config.init())
    });
}

fn matrices() -> ParamGroup {
    ParamGroup::from_predicate("matrices")
}

fn muon_with_adamw(muon: MuonConfig, clipping: Option<Clipping>) -> Pair {
    let adamw = AdamWConfig::new().with_grad_clipping(clipping.clone());
    let clipper = clipping.as_ref().map(Clipping::init);
    (
        Optimizers::new(&adamw).with_group(matrices(), &muon, clipping),
        adamw.init().with_group(matrices(), muon.build(), clipper),
    )
}

#[test]
fn muon_with_adamw_follows_burn() {
    assert_follows_burn("muon", 0.05, |random| {
        let momentum = MomentumConfig::new()
            .with_momentum(random.beta().into())
            .with_dampening(random.decay().into())
            .with_nesterov(random.flag());
        let rms = random.flag();
        let mut muon = MuonConfig::new()
            .with_momentum(momentum)
            .with_weight_decay(random.flag().then(|| WeightDecayConfig::new(random.decay())))
            .with_epsilon(random.magnitude(-2.0, 1.5))
            .with_ns_steps(random.between(0.0, 7.0) as usize)
            .with_adjust_lr_fn(if rms { AdjustLrFn::MatchRmsAdamW } else { AdjustLrFn::Original });
        if random.flag() {
            muon = muon.with_ns_coefficients((random.between(1.5, 2.0), -1.5, 0.5));
        }
        muon_with_adamw(muon, random.clipping())
    });
}

#[test]
fn the_last_group_that_matches_has_the_parameter() {
    let (muon, lion, lamb) = (MuonConfig::new(), LionConfig::new(), LambConfig::new());
    let (others, stack) = (ParamGroup::all().exclude(matrices()), ParamGroup::from_path("stack"));
    let ours = Optimizers::new(&muon).with_group(others.clone(), &lion, None);
    let theirs = muon.init().with_group(others, lion.build(), None);
    let pair =
        (ours.with_group(stack.clone(), &lamb, None), theirs.with_group(stack, lamb.build(), None));
    let mut twins = Twins::new("precedence", Random(0), pair, Default::default());
    (0..STEPS).for_each(|_| twins.step(0.05, 0.05));
}

#[test]
fn groups_have_their_own_rates_from_burns_scheduler_or_from_the_servers() {
    let decaying = |lr| ExponentialLrSchedulerConfig::new(lr, 0.5);
    let mut rates = ModuleLrSchedulerConfig::new(decaying(0.01).into())
        .with_group(matrices(), decaying(0.05))
        .init()
        .unwrap();
    let (config, local) = muon_with_adamw(MuonConfig::new(), None);
    let pair = (config.clone(), local.clone());
    let mut by_burn = Twins::new("rates-by-burn", Random(0), pair, Default::default());
    let schedule = Some(ExponentialLR::new(0.5).into());
    let options = OpenOptions { lr: Some(0.01), schedule, ..Default::default() };
    let pair = (config.with_group_lr(0.05), local);
    let mut by_server = Twins::new("rates-by-server", Random(0), pair, options);
    for _ in 0..STEPS {
        let lr = rates.step();
        by_burn.step(lr.clone(), lr.clone());
        by_server.step(None, lr);
    }
}

#[test]
fn an_added_parameter_joins_its_group_at_the_models_rate() {
    let options = OpenOptions { lr: Some(0.05), ..Default::default() };
    let mut twins =
        Twins::new("grown", Random(0), muon_with_adamw(MuonConfig::new(), None), options);
    twins.step(None, 0.05);
    let added = twins.random.param([3, 3]);
    twins.ours.matrices.push(added.clone());
    twins.theirs.matrices.push(added);
    twins.remote.add(&mut twins.ours).unwrap();
    (0..STEPS).for_each(|_| twins.step(None, 0.05));

    twins.ours.vector = twins.random.param([5]);
    assert_eq!(twins.remote.add(&mut twins.ours).unwrap_err().kind, ErrorKind::InvalidArgument);
}

#[test]
fn what_the_server_cannot_do_is_refused_at_the_start() {
    let muon = MuonConfig::new();
    let clipped = AdamWConfig::new().with_grad_clipping(Some(Clipping::Norm(1.0)));
    for (config, remedy) in [
        (Optimizers::new(&muon), "in a group with another optimizer"),
        (Optimizers::new(&clipped).with_group(matrices(), &muon, None), "clipping"),
        (Optimizers::new(&clipped).with_group_lr(0.1), "with_group first"),
    ] {
        let opened = RemoteOptimizer::new("refused", config, &mut Shapes::new(&mut Random(0)));
        let error = opened.err().unwrap();
        assert_eq!(error.kind, ErrorKind::InvalidArgument);
        assert!(error.message.contains(remedy), "{error}");
    }
}

#[test]
fn an_optimizer_that_burn_lacks_is_configured_by_its_message() {
    let mut module = Shapes::new(&mut Random(0));
    let rprop = v1::Rprop { eta_plus: Some(2.0), ..Default::default() };
    let mut optimizer = RemoteOptimizer::new("rprop", &rprop, &mut module).unwrap();
    let start = module.values()[0];
    for _ in 0..2 {
        let mut grads = GradientsParams::new();
        grads.register(module.vector.id, Tensor::<1>::ones([4], &Device::default()));
        module = optimizer.step(0.25, module, grads);
    }
    assert_eq!(module.values()[0], start - 0.25 - 0.5);
}
