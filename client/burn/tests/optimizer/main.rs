//! Against the fresh servers at STEPWELL_ADDRESS. tests/burn starts them, and runs this.

mod properties;
mod readers;

use burn::grad_clipping::GradientClippingConfig as Clipping;
use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::lr_scheduler::noam::NoamLrSchedulerConfig;
use burn::lr_scheduler::sequential::SequentialLrSchedulerConfig;
use burn::lr_scheduler::step::StepLrSchedulerConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{
    AdaGradConfig, AdamConfig, AdamWConfig, GradientsParams, ModuleOptimizer, RmsPropConfig,
    SgdConfig,
};
use burn::prelude::*;
use stepwell_burn::v1::Push;
use stepwell_burn::{
    Async, Client, ConnectOptions, CosineLR, ErrorKind, ExponentialLR, LinearLR, NoamLR,
    OpenOptions, OptimizerConfig, RemoteOptimizer, Result, Schedule, SequentialLR, StepLR,
};

#[derive(Module, Debug)]
struct Net {
    norm: BatchNorm,
    layers: Vec<Linear>,
}

fn waves(rows: usize, phase: f32) -> Tensor<2> {
    let values: Vec<f32> = (0..3 * rows).map(|i| (i as f32 * 1.7 + phase).sin()).collect();
    Tensor::from_data(TensorData::new(values, [rows, 3]), &Device::default().autodiff())
}

impl Net {
    /// Its last layer is frozen.
    fn new(phase: f32) -> Self {
        let device = Device::default().autodiff();
        let layer = |phase| {
            let mut layer = LinearConfig::new(3, 3).with_bias(false).init(&device);
            layer.weight = burn::module::Param::from_tensor(waves(3, phase));
            layer
        };
        let layers = vec![layer(phase), layer(phase + 1.0).no_grad()];
        Self { norm: BatchNormConfig::new(3).init(&device), layers }
    }

    fn grads(&self, batch: f32) -> GradientsParams {
        let x = self.norm.forward(waves(4, batch).unsqueeze_dim::<3>(2)).squeeze_dim::<2>(2);
        let y = self.layers.iter().fold(x, |x, layer| layer.forward(x));
        GradientsParams::from_grads((y - 1).square().mean().backward(), self)
    }

    fn values(&self) -> Vec<f32> {
        let net = self.valid();
        let mut all =
            vec![net.norm.gamma.val(), net.norm.beta.val(), net.norm.running_mean.value()];
        all.extend(net.layers.iter().map(|layer| layer.weight.val().flatten(0, 1)));
        Tensor::cat(all, 0).into_data().iter().collect()
    }
}

fn assert_follows_burn(name: &str, config: &impl OptimizerConfig, mut local: ModuleOptimizer) {
    let (mut ours, mut theirs) = (Net::new(0.0), Net::new(0.0));
    let mut remote = RemoteOptimizer::new(name, config, &mut ours).unwrap();
    for step in 1..=10u8 {
        let lr = 0.02 / f64::from(step);
        let (our_grads, their_grads) = (ours.grads(step.into()), theirs.grads(step.into()));
        ours = remote.step(lr, ours, our_grads);
        theirs = local.step(lr, theirs, their_grads);
    }
    assert_close(&ours, &theirs);
}

fn assert_close(ours: &Net, theirs: &Net) {
    assert_ne!(ours.values(), Net::new(0.0).values());
    for (our, their) in ours.values().into_iter().zip(theirs.values()) {
        assert!((our - their).abs() < 1e-5, "{our} is not {their}");
    }
}

const DECAY: Option<WeightDecayConfig> = Some(WeightDecayConfig { penalty: 0.1 });

#[test]
fn sgd_follows_burn() {
    let config = SgdConfig::new()
        .with_momentum(Some(MomentumConfig::new().with_nesterov(true)))
        .with_weight_decay(DECAY)
        .with_gradient_clipping(Some(Clipping::Norm(0.5)));
    assert_follows_burn("sgd", &config, config.init());
}

#[test]
fn adam_follows_burn() {
    let config = AdamConfig::new()
        .with_beta_2(0.5)
        .with_amsgrad(true)
        .with_weight_decay(DECAY)
        .with_grad_clipping(Some(Clipping::Value(0.1)));
    assert_follows_burn("adam", &config, config.init());
}

#[test]
fn adamw_follows_burn() {
    let config =
        AdamWConfig::new().with_beta_1(0.5).with_weight_decay(0.2).with_cautious_weight_decay(true);
    assert_follows_burn("adamw", &config, config.init());
}

#[test]
fn adagrad_follows_burn() {
    let config = AdaGradConfig::new().with_lr_decay(0.1).with_epsilon(0.1).with_weight_decay(DECAY);
    assert_follows_burn("adagrad", &config, config.init());
}

#[test]
fn rmsprop_follows_burn() {
    let config = RmsPropConfig::new().with_alpha(0.8).with_centered(true).with_weight_decay(DECAY);
    assert_follows_burn("rmsprop", &config, config.init());
}

#[test]
fn a_restarted_worker_gets_the_values_and_the_cursor() {
    let mut net = Net::new(0.0);
    let mut optimizer = RemoteOptimizer::new("resumed", &AdamConfig::new(), &mut net).unwrap();
    let (grads, push) =
        (net.grads(1.0), Push { cursor: Some("batch 1".into()), ..Default::default() });
    optimizer.try_step(0.1, &mut net, grads, push).unwrap();

    let mut other = Net::new(5.0);
    let restarted = RemoteOptimizer::new("resumed", &AdamConfig::new(), &mut other).unwrap();
    assert_eq!(other.values(), net.values());
    assert_eq!(restarted.model().cursor(), Some(&b"batch 1"[..]));
    assert_eq!(optimizer.close().unwrap_err().kind, ErrorKind::Fenced);
}

#[test]
fn a_tied_weight_is_one_tensor_with_an_alias() {
    let mut net = Net::new(0.0);
    net.layers[1] = net.layers[0].clone();
    let mut optimizer = RemoteOptimizer::new("tied", &AdamConfig::new(), &mut net).unwrap();
    let grads = net.grads(1.0);
    optimizer.try_step(0.1, &mut net, grads, Push::default()).unwrap();

    assert_eq!(optimizer.model().get("layers.0.weight").unwrap().aliases, ["layers.1.weight"]);
    assert_eq!(net.layers[0].weight.val().into_data(), net.layers[1].weight.val().into_data());
}

fn open(name: &str, net: &mut Net, options: OpenOptions) -> Result<RemoteOptimizer> {
    let client = Client::connect(ConnectOptions::default())?;
    RemoteOptimizer::open(&client, name, &SgdConfig::new(), net, options)
}

/// The rate that the schedules below multiply.
const LR: f64 = 0.05;

fn scheduled(schedule: impl Into<Schedule>) -> OpenOptions {
    OpenOptions { lr: Some(LR), schedule: Some(schedule.into()), ..Default::default() }
}

fn assert_paced_as_burn(name: &str, schedule: impl Into<Schedule>, mut rates: ModuleLrScheduler) {
    let (mut ours, mut theirs) = (Net::new(0.0), Net::new(0.0));
    let mut remote = open(name, &mut ours, scheduled(schedule)).unwrap();
    let mut local = SgdConfig::new().init();
    for step in 0..10u8 {
        let (our_grads, their_grads) = (ours.grads(step.into()), theirs.grads(step.into()));
        let outcome = remote.try_step(None, &mut ours, our_grads, Push::default()).unwrap();
        let (our_lr, their_lr) = (LR * outcome.lr_scale.unwrap(), rates.step().base());
        assert!((our_lr - their_lr).abs() < 1e-14, "at {step}, {our_lr} is not {their_lr}");
        theirs = local.step(their_lr, theirs, their_grads);
    }
    assert_close(&ours, &theirs);
}

#[test]
fn a_linear_schedule_follows_burn() {
    let burn = LinearLrSchedulerConfig::new(LR / 2.0, LR / 4.0, 6).init().unwrap();
    let ours = LinearLR { start_factor: 0.5, end_factor: 0.25, ..LinearLR::new(6) };
    assert_paced_as_burn("linear", ours, burn);
}

/// Past its last step, Burn's climbs again.
#[test]
fn a_cosine_schedule_follows_burn_to_its_end() {
    let burn = CosineAnnealingLrSchedulerConfig::new(LR, 9).with_min_lr(LR / 4.0).init().unwrap();
    assert_paced_as_burn("cosine", CosineLR { end_factor: 0.25, ..CosineLR::new(9) }, burn);
}

#[test]
fn an_exponential_schedule_follows_burn() {
    let burn = ExponentialLrSchedulerConfig::new(LR, 0.8).init().unwrap();
    assert_paced_as_burn("exponential", ExponentialLR::new(0.8), burn);
}

#[test]
fn a_step_schedule_follows_burn() {
    let burn = StepLrSchedulerConfig::new(LR, 3).init().unwrap();
    assert_paced_as_burn("step", StepLR::new(3), burn);
}

#[test]
fn a_noam_schedule_follows_burn() {
    let burn = NoamLrSchedulerConfig::new(LR).with_model_size(3).with_warmup_steps(4);
    assert_paced_as_burn("noam", NoamLR::new(3, 4), burn.init().unwrap());
}

#[test]
fn a_sequence_of_schedules_follows_burn() {
    let parts = vec![
        LinearLrSchedulerConfig::new(LR, 0.0, 8).into(),
        ExponentialLrSchedulerConfig::new(LR, 0.5).into(),
    ];
    let burn = SequentialLrSchedulerConfig::new(parts, vec![4]).init().unwrap();
    let parts = vec![LinearLR::new(8).into(), ExponentialLR::new(0.5).into()];
    assert_paced_as_burn("sequential", SequentialLR::new(parts, vec![4]), burn);
}

#[test]
fn the_rate_comes_from_the_step_or_the_schedule_and_never_both_or_neither() {
    let mut net = Net::new(0.0);
    let rateless = OpenOptions { lr: None, ..scheduled(StepLR::new(1)) };
    assert_eq!(
        open("rateless", &mut net, rateless).err().unwrap().kind,
        ErrorKind::InvalidArgument
    );

    for (name, options, lr) in [
        ("both", scheduled(StepLR::new(1)), Some(LR / 2.0)),
        ("neither", OpenOptions::default(), None),
    ] {
        let mut optimizer = open(name, &mut net, options).unwrap();
        let grads = net.grads(1.0);
        let error = optimizer.try_step(lr, &mut net, grads, Push::default()).unwrap_err();
        assert_eq!((error.kind, optimizer.model().global_step()), (ErrorKind::InvalidArgument, 0));
    }
}

#[test]
fn a_push_that_is_turned_away_brings_the_module_up_to_date() {
    let mode = Some(Async { max_staleness: Some(0), ..Default::default() }.into());
    let named = |worker: &str| OpenOptions { mode, worker: worker.into(), ..Default::default() };
    let (mut fast, mut slow) = (Net::new(0.0), Net::new(0.0));
    let mut first = open("stale", &mut fast, named("fast")).unwrap();
    let mut second = open("stale", &mut slow, named("slow")).unwrap();
    let (fresh, stale) = (fast.grads(1.0), slow.grads(2.0));
    fast = first.step(0.1, fast, fresh);

    assert!(!second.try_step(0.1, &mut slow, stale, Push::default()).unwrap().applied);
    assert_eq!(slow.values(), fast.values());
}

#[test]
fn pulling_brings_the_module_up_to_date() {
    let mode = Some(Async::default().into());
    let named = |worker: &str| OpenOptions { mode, worker: worker.into(), ..Default::default() };
    let (mut busy, mut idle) = (Net::new(0.0), Net::new(0.0));
    let mut first = open("pulled", &mut busy, named("busy")).unwrap();
    let mut second = open("pulled", &mut idle, named("idle")).unwrap();
    let grads = busy.grads(1.0);
    busy = first.step(0.1, busy, grads);

    second.pull(&mut idle).unwrap();
    assert_close(&idle, &busy);
}
