//! Between readers and modules. tests/conformance has the readers themselves.

use burn::module::{Module, Param};
use burn::optim::SgdConfig;
use stepwell_burn::{ErrorKind, ReadOptions, RemoteOptimizer};

use crate::{Net, waves};

#[test]
fn a_reader_loads_the_live_model_or_a_checkpoint_for_inference() {
    let mut net = Net::new(0.0);
    let mut optimizer = RemoteOptimizer::new("read", &SgdConfig::new(), &mut net).unwrap();
    let client = optimizer.model().client().clone();
    let grads = net.grads(1.0);
    net = optimizer.step(0.1, net, grads);
    client.checkpoint("read", "first").unwrap();
    let (first, grads) = (net.values(), net.grads(2.0));
    net = optimizer.step(0.1, net, grads);

    for (checkpoint, expected) in [("", net.values()), ("first", first)] {
        let options = ReadOptions { checkpoint: checkpoint.into(), ..Default::default() };
        let mut served = Net::new(5.0).valid();
        client.read("read", options).unwrap().load(&mut served).unwrap();
        assert_eq!(served.values(), expected);
    }
}

#[test]
fn a_reader_finds_tied_weights_and_refuses_a_module_that_does_not_fit() {
    let mut net = Net::new(0.0);
    net.layers[1] = net.layers[0].clone();
    let optimizer = RemoteOptimizer::new("fitted", &SgdConfig::new(), &mut net).unwrap();
    let reader = optimizer.model().client().read("fitted", ReadOptions::default()).unwrap();
    let mut untied = Net::new(5.0);
    reader.load(&mut untied).unwrap();
    assert_eq!(untied.values(), net.values());

    let (mut longer, mut reshaped) = (Net::new(5.0), Net::new(5.0));
    longer.layers.push(Net::new(5.0).layers.remove(0));
    reshaped.layers[1].weight = Param::from_tensor(waves(3, 0.0).reshape([1, 9]));
    for (mut module, culprit) in [(longer, "layers.2.weight"), (reshaped, "layers.1.weight")] {
        let before = module.values();
        let error = reader.load(&mut module).unwrap_err();
        assert_eq!((error.kind, module.values()), (ErrorKind::InvalidArgument, before));
        assert!(error.message.contains(culprit), "{error}");
    }
}
