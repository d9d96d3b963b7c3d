//! Turns lines of JSON into calls of the crate. tests/conformance/drivers.py describes them.

use std::time::Duration;

use base64::prelude::*;
use serde_json::{Value, json};
use stepwell_burn::v1::optimizer::Kind;
use stepwell_burn::v1::{self, Hyperparameters, Push, Role, clip};
use stepwell_burn::{
    Array, Async, Client, ConnectOptions, ConstantLR, CosineLR, Elastic, ExponentialLR, LinearLR,
    Mode, Model, NoamLR, OpenOptions, ReadOptions, Reader, Result, Schedule, SequentialLR, StepLR,
    Values, Wire,
};

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn decode(tensor: &Value, role: Role) -> Array {
    let bytes = |key| BASE64_STANDARD.decode(text(&tensor[key])).unwrap();
    let values = match tensor.get("i64") {
        Some(_) => {
            Values::I64(bytes("i64").as_chunks().0.iter().map(|x| i64::from_le_bytes(*x)).collect())
        }
        None => {
            Values::F32(bytes("f32").as_chunks().0.iter().map(|x| f32::from_le_bytes(*x)).collect())
        }
    };
    let shape = list(&tensor["shape"]).filter_map(Value::as_u64).collect();
    Array { name: text(&tensor["name"]), aliases: Vec::new(), shape, role, values }
}

fn encode(array: &Array) -> Value {
    let (key, bytes): (_, Vec<u8>) = match &array.values {
        Values::F32(all) => ("f32", all.iter().flat_map(|x| x.to_le_bytes()).collect()),
        Values::I64(all) => ("i64", all.iter().flat_map(|x| x.to_le_bytes()).collect()),
    };
    json!({"name": array.name, "shape": array.shape, key: BASE64_STANDARD.encode(bytes)})
}

fn arrays(request: &Value, params: &str) -> Vec<Array> {
    let buffers = list(&request["buffers"]).map(|tensor| decode(tensor, Role::Buffer));
    list(&request[params]).map(|tensor| decode(tensor, Role::Parameter)).chain(buffers).collect()
}

/// `$start`, with those of the fields that `$json` has.
macro_rules! with {
    ($start:expr, $json:expr, $($field:ident),+) => {{
        let mut options = $start;
        $(if let Some(value) = $json.get(stringify!($field)) {
            options.$field = serde_json::from_value(value.clone()).unwrap();
        })+
        options
    }};
}

/// Python's options, with the protocol's names for those that it packs into tuples or words.
fn as_fields(options: &Value) -> Value {
    let mut fields = options.clone();
    let tuples: [(_, &[_]); 5] = [
        ("betas", &["beta1", "beta2", "beta3"]),
        ("eps", &["eps1", "eps2"]),
        ("etas", &["eta_minus", "eta_plus"]),
        ("step_sizes", &["step_size_min", "step_size_max"]),
        ("ns_coefficients", &["ns_a", "ns_b", "ns_c"]),
    ];
    for (tuple, names) in tuples {
        for (name, value) in names.iter().zip(list(&options[tuple])) {
            fields[name] = value.clone();
        }
    }
    if let Some(flag) = options["adjust_lr_fn"].as_str() {
        fields[flag] = true.into();
    }
    fields
}

fn optimizer(options: &Value) -> v1::Optimizer {
    let fields = as_fields(options);
    macro_rules! rule {
        ($message:ident: $($field:ident)+) => { with!(v1::$message::default(), fields, $($field),+) };
    }
    let name = text(&options["kind"]);
    let kind = match name.as_str() {
        "SGD" => Kind::Sgd(rule!(Sgd: momentum dampening nesterov weight_decay maximize)),
        "Adam" => Kind::Adam(rule!(Adam: beta1 beta2 eps weight_decay amsgrad maximize)),
        "AdamW" => {
            Kind::Adamw(rule!(AdamW: beta1 beta2 eps weight_decay amsgrad maximize cautious))
        }
        "Adagrad" => Kind::Adagrad(
            rule!(Adagrad: lr_decay eps weight_decay initial_accumulator_value maximize),
        ),
        "RMSprop" => {
            Kind::Rmsprop(rule!(RmsProp: alpha eps weight_decay momentum centered maximize))
        }
        "RowwiseAdagrad" => {
            Kind::RowwiseAdagrad(rule!(RowwiseAdagrad: eps initial_accumulator_value))
        }
        "FTRL" => Kind::Ftrl(rule!(Ftrl: l1 l2 beta initial_accumulator_value from_zero)),
        "Lion" => Kind::Lion(rule!(Lion: beta1 beta2 weight_decay maximize)),
        "Adadelta" => Kind::Adadelta(rule!(Adadelta: rho eps weight_decay maximize)),
        "Adamax" => Kind::Adamax(rule!(Adamax: beta1 beta2 eps weight_decay maximize)),
        "RAdam" => {
            Kind::Radam(rule!(RAdam: beta1 beta2 eps weight_decay decoupled_weight_decay maximize))
        }
        "NAdam" => Kind::Nadam(rule!(
            NAdam: beta1 beta2 eps weight_decay momentum_decay decoupled_weight_decay maximize
        )),
        "ASGD" => Kind::Asgd(rule!(Asgd: lambd alpha t0 weight_decay maximize)),
        "Rprop" => {
            Kind::Rprop(rule!(Rprop: eta_minus eta_plus step_size_min step_size_max maximize))
        }
        "Adan" => Kind::Adan(rule!(Adan: beta1 beta2 beta3 eps weight_decay no_prox maximize)),
        "LAMB" => Kind::Lamb(rule!(Lamb: beta1 beta2 eps weight_decay use_trust_ratio maximize)),
        "Adafactor" => Kind::Adafactor(rule!(
            Adafactor: beta2_decay eps1 eps2 d weight_decay maximize square_eps relative_step
            scale_parameter
        )),
        "Muon" => Kind::Muon(rule!(
            Muon: weight_decay momentum nesterov ns_a ns_b ns_c ns_steps eps match_rms_adamw
            spectral_unclamped sgd_momentum dampening
        )),
        other => panic!("the driver lacks {other}"),
    };
    // The crate leaves rates to its user, so these are Python's defaults.
    let lr = options["lr"].as_f64().unwrap_or(match name.as_str() {
        "Adadelta" => 1.0,
        "Adafactor" | "Adagrad" | "ASGD" | "RMSprop" | "RowwiseAdagrad" | "Rprop" => 1e-2,
        "Adamax" | "NAdam" => 2e-3,
        _ => 1e-3,
    });
    v1::Optimizer { lr: Some(lr), kind: Some(kind) }
}

fn groups(request: &Value) -> impl Iterator<Item = v1::Group> {
    list(&request["groups"]).map(|group| v1::Group {
        params: list(&group["params"]).map(text).collect(),
        optimizer: Some(optimizer(&group["optimizer"])),
    })
}

fn mode(json: &Value) -> Mode {
    let seconds = |key| json[key].as_f64().map(Duration::from_secs_f64);
    if json["kind"] == "Elastic" {
        let mode = with!(Elastic::new(1, seconds("grace").unwrap()), json, min_workers);
        return Elastic { lease: seconds("lease").unwrap_or(mode.lease), ..mode }.into();
    }
    let mode = with!(
        Async::default(),
        json,
        max_staleness,
        max_ahead,
        pushes_per_step,
        staleness_exponent
    );
    Async { lease: seconds("lease").unwrap_or(mode.lease), ..mode }.into()
}

fn schedule(json: &Value) -> Schedule {
    let count = |key| json[key].as_u64().unwrap();
    match text(&json["kind"]).as_str() {
        "ConstantLR" => with!(ConstantLR::default(), json, factor, warmup).into(),
        "LinearLR" => {
            with!(LinearLR::new(count("steps")), json, start_factor, end_factor, warmup).into()
        }
        "CosineLR" => with!(CosineLR::new(count("steps")), json, end_factor, warmup).into(),
        "ExponentialLR" => {
            with!(ExponentialLR::new(json["gamma"].as_f64().unwrap()), json, warmup).into()
        }
        "StepLR" => with!(StepLR::new(count("step_size")), json, gamma, warmup).into(),
        "NoamLR" => {
            with!(NoamLR::new(count("model_size"), count("warmup_steps")), json, warmup).into()
        }
        "SequentialLR" => {
            let schedules = list(&json["schedules"]).map(schedule).collect();
            let milestones = list(&json["milestones"]).filter_map(Value::as_u64).collect();
            with!(SequentialLR::new(schedules, milestones), json, warmup).into()
        }
        other => panic!("the driver lacks {other}"),
    }
}

fn connect(request: &Value) -> Result<Client> {
    let seconds = |key| request[key].as_f64().map(Duration::from_secs_f64);
    let default = ConnectOptions::default();
    Client::connect(ConnectOptions {
        address: text(&request["address"]),
        timeout: seconds("timeout").unwrap_or(default.timeout),
        connect_timeout: seconds("connect_timeout").unwrap_or(default.connect_timeout),
        insecure: request["insecure"] == true,
    })
}

fn wire(request: &Value) -> Wire {
    match request["wire"].as_str() {
        Some("bf16") => Wire::Bf16,
        Some("f16") => Wire::F16,
        Some("int8") => Wire::Int8,
        _ => Wire::F32,
    }
}

fn open(client: &Client, request: &Value) -> Result<Model> {
    let limits = &request["clip"];
    let by_norm =
        if limits["per_tensor"] == true { clip::Kind::TensorNorm } else { clip::Kind::Norm };
    let kind = limits["max_norm"]
        .as_f64()
        .map(by_norm)
        .or(limits["limit"].as_f64().map(clip::Kind::Value));
    let hyperparameters = request.get("optimizer").map(|options| Hyperparameters {
        optimizer: Some(optimizer(options)),
        groups: groups(request).collect(),
        clip: kind.map(|kind| v1::Clip { kind: Some(kind) }),
        schedule: None,
    });
    let workers = request["workers"].as_u64().map(|count| count as u32);
    let removes = |part: &str| list(&request["remove"]).any(|each| each == part);
    let options = OpenOptions {
        worker: text(&request["worker"]),
        run_id: text(&request["run_id"]),
        wire: wire(request),
        mode: request.get("mode").map(mode).or(workers.map(|workers| Mode::Sync { workers })),
        lr: None,
        schedule: request.get("schedule").map(schedule),
        takeover: request["takeover"] == true,
        remove_groups: removes("groups"),
        remove_clip: removes("clip"),
        remove_schedule: removes("schedule"),
    };
    Model::open(
        client,
        &text(&request["model"]),
        &arrays(request, "params"),
        hyperparameters,
        options,
    )
}

fn step(model: &mut Model, request: &Value) -> Result<Value> {
    let scalars = request["scalars"].as_object().into_iter().flatten();
    let mut push = Push {
        skip: request["call"] == "skip",
        weight: request["weight"].as_f64(),
        cursor: request.get("cursor").map(|cursor| text(cursor).into()),
        scalars: scalars.map(|(name, x)| (name.clone(), x.as_f64().unwrap())).collect(),
        ..Default::default()
    };
    push.overrides.extend(
        request["lr"]
            .as_f64()
            .map(|lr| v1::Override { options: [("lr".into(), lr)].into(), ..Default::default() }),
    );
    push.overrides.extend(groups(request).map(|v1::Group { params, optimizer }| v1::Override {
        params,
        optimizer,
        ..Default::default()
    }));
    let role_of =
        |tensor: &Value| model.get(&text(&tensor["name"])).map_or(Role::Parameter, |own| own.role);
    let values =
        Vec::from_iter(list(&request["set"]).map(|tensor| decode(tensor, role_of(tensor))));
    let outcome = model.step_with_values(&arrays(request, "grads"), &values, push)?;
    Ok(json!({
        "global_step": outcome.step,
        "applied": outcome.applied,
        "contributors": outcome.contributors,
        "staleness": outcome.staleness,
        "grad_norm": outcome.grad_norm,
        "scalars": outcome.scalars,
        "lr_scale": outcome.lr_scale,
        "vetoed": outcome.vetoed,
    }))
}

/// What a worker and a reader both show.
fn view(arrays: &[Array], global_step: u64, generation: u64) -> Value {
    let of = |role| Vec::from_iter(arrays.iter().filter(|array| array.role == role).map(encode));
    json!({
        "global_step": global_step,
        "generation": generation,
        "params": of(Role::Parameter),
        "buffers": of(Role::Buffer),
    })
}

fn view_model(model: &Model) -> Value {
    let mut view = view(model.arrays(), model.global_step(), model.generation());
    view["worker"] = json!(model.worker());
    view["resumed"] = json!(model.resumed());
    view["cursor"] = json!(model.cursor().map(String::from_utf8_lossy));
    view
}

fn view_reader(reader: &Reader) -> Value {
    let mut view = view(reader.arrays(), reader.global_step(), reader.generation());
    view["finished"] = json!(reader.finished());
    view
}

fn read(client: &Client, request: &Value) -> Result<Reader> {
    let options = ReadOptions {
        wait: request["wait"] == true,
        checkpoint: text(&request["checkpoint"]),
        wire: wire(request),
    };
    client.read(&text(&request["model"]), options)
}

/// The calls that need no model or reader.
fn manage(client: &Client, request: &Value) -> Result<Value> {
    let (model, name) = (&text(&request["model"]), &text(&request["name"]));
    let describe = |kept: v1::Checkpoint| json!({"name": kept.name, "global_step": kept.step});
    match text(&request["call"]).as_str() {
        "checkpoint" => client.checkpoint(model, name).map(describe),
        "checkpoints" => Ok(client.checkpoints(model)?.into_iter().map(describe).collect()),
        "restore" => {
            let v1::RestoreResponse { generation, step, saved_as } = client.restore(model, name)?;
            Ok(json!({"generation": generation, "global_step": step, "saved_as": saved_as}))
        }
        "delete_checkpoint" => client.delete_checkpoint(model, name).map(Value::from),
        "delete" => client.delete(model, request["force"] == true).map(Value::from),
        call => panic!("the driver cannot {call}"),
    }
}

enum Handle {
    Nothing,
    Model(Box<Model>),
    Reader(Box<Reader>),
}

fn obey(client: &mut Option<Client>, handle: &mut Handle, request: &Value) -> Result<Value> {
    let connected = || client.as_ref().unwrap();
    match (text(&request["call"]).as_str(), &mut *handle) {
        ("connect", _) => *client = Some(connect(request)?),
        ("open", _) => *handle = Handle::Model(open(connected(), request)?.into()),
        ("read", _) => *handle = Handle::Reader(read(connected(), request)?.into()),
        ("drop", _) => *handle = Handle::Nothing,
        ("step" | "skip", Handle::Model(model)) => return step(model, request),
        ("view", Handle::Model(model)) => return Ok(view_model(model)),
        ("add", Handle::Model(model)) => model.add(&arrays(request, "params"))?,
        ("pull", Handle::Model(model)) => model.pull()?,
        ("close", Handle::Model(model)) => model.close()?,
        ("view", Handle::Reader(reader)) => return Ok(view_reader(reader)),
        ("pull", Handle::Reader(reader)) => match request["after"].as_u64() {
            Some(step) => reader.pull_after(step)?,
            None => reader.pull()?,
        },
        _ => return manage(connected(), request),
    }
    Ok(Value::Null)
}

fn main() {
    let (mut client, mut handle) = (None, Handle::Nothing);
    for line in std::io::stdin().lines() {
        let request = serde_json::from_str(&line.unwrap()).unwrap();
        let answer = match obey(&mut client, &mut handle, &request) {
            Ok(result) => json!({"result": result}),
            Err(error) => json!({"error": format!("{:?}", error.kind), "message": error.message}),
        };
        println!("{answer}");
    }
}
