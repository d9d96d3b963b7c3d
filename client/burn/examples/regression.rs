//! Fits a line through a running server. Kill it and run it again: it carries on.

use burn::nn::LinearConfig;
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use stepwell_burn::RemoteOptimizer;

fn main() -> stepwell_burn::Result<()> {
    let device = Device::default().autodiff();
    let x = Tensor::<2>::from_floats([[-1.0], [0.0], [1.0]], &device);
    let y = x.clone() * 2 + 1;

    let mut net = LinearConfig::new(1, 1).init(&device);
    let mut optimizer = RemoteOptimizer::new("line", &AdamConfig::new(), &mut net)?;
    for _ in optimizer.model().global_step()..200 {
        let loss = (net.forward(x.clone()) - y.clone()).square().mean();
        let grads = GradientsParams::from_grads(loss.backward(), &net);
        net = optimizer.step(0.1, net, grads);
    }
    println!("slope {:.2}", net.weight.val().into_scalar::<f32>());
    optimizer.close()
}
