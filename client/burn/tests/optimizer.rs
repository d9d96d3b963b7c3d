//! Against the fresh servers at STEPWELL_ADDRESS. tests/burn starts them, and runs this.

use burn::grad_clipping::GradientClippingConfig as Clipping;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{
    AdaGradConfig, AdamConfig, AdamWConfig, GradientsParams, ModuleOptimizer, RmsPropConfig,
    SgdConfig,
};
use burn::prelude::*;
use stepwell_burn::v1::Push;
use stepwell_burn::{ErrorKind, OptimizerConfig, RemoteOptimizer};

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
