//! Turns lines of JSON into calls of a worker. tests/conformance/drivers.py describes them.

use std::time::Duration;

use base64::prelude::*;
use serde_json::{Value, json};
use stepwell_burn::v1::optimizer::Kind;
use stepwell_burn::v1::{self, Hyperparameters, Push, Role, clip};
use stepwell_burn::{
    Array, Async, Client, ConnectOptions, ConstantLR, CosineLR, Elastic, ExponentialLR, LinearLR,
    Mode, Model, NoamLR, OpenOptions, Result, Schedule, SequentialLR, StepLR, Values, Wire,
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

/// Only what the suite asks of a worker. tests/optimizer.rs has the crate's own optimizers.
fn optimizer(options: &Value) -> v1::Optimizer {
    let weight_decay = options["weight_decay"].as_f64();
    let kind = match text(&options["kind"]).as_str() {
        "SGD" => Kind::Sgd(v1::Sgd {
            weight_decay,
            momentum: options["momentum"].as_f64(),
            maximize: options["maximize"].as_bool(),
            ..Default::default()
        }),
        "Adam" => Kind::Adam(v1::Adam { weight_decay, ..Default::default() }),
        other => panic!("the driver lacks {other}"),
    };
    v1::Optimizer { lr: options["lr"].as_f64(), kind: Some(kind) }
}

fn groups(request: &Value) -> impl Iterator<Item = v1::Group> {
    list(&request["groups"]).map(|group| v1::Group {
        params: list(&group["params"]).map(text).collect(),
        optimizer: Some(optimizer(&group["optimizer"])),
    })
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
        wire: match request["wire"].as_str() {
            Some("bf16") => Wire::Bf16,
            Some("f16") => Wire::F16,
            Some("int8") => Wire::Int8,
            _ => Wire::F32,
        },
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

fn view(model: &Model) -> Value {
    let of =
        |role| Vec::from_iter(model.arrays().iter().filter(|array| array.role == role).map(encode));
    json!({
        "global_step": model.global_step(),
        "generation": model.generation(),
        "worker": model.worker(),
        "resumed": model.resumed(),
        "cursor": model.cursor().map(String::from_utf8_lossy),
        "params": of(Role::Parameter),
        "buffers": of(Role::Buffer),
    })
}

fn obey(client: &mut Option<Client>, model: &mut Option<Model>, request: &Value) -> Result<Value> {
    match (text(&request["call"]).as_str(), model.as_mut()) {
        ("connect", _) => *client = Some(connect(request)?),
        ("open", _) => *model = Some(open(client.as_ref().unwrap(), request)?),
        ("drop", _) => *model = None,
        ("step" | "skip", Some(model)) => return step(model, request),
        ("view", Some(model)) => return Ok(view(model)),
        ("pull", Some(model)) => model.pull()?,
        ("close", Some(model)) => model.close()?,
        (call, _) => panic!("the driver cannot {call}"),
    }
    Ok(Value::Null)
}

fn main() {
    let (mut client, mut model) = (None, None);
    for line in std::io::stdin().lines() {
        let request = serde_json::from_str(&line.unwrap()).unwrap();
        let answer = match obey(&mut client, &mut model, &request) {
            Ok(result) => json!({"result": result}),
            Err(error) => json!({"error": format!("{:?}", error.kind), "message": error.message}),
        };
        println!("{answer}");
    }
}
