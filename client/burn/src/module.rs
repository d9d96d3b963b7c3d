//! Between a Burn module's float tensors and the model's arrays.

use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Tensor, TensorData};

use crate::v1::Role;
use crate::{Array, Values};

/// What the server calls each tensor: its path, or the first of them if it is tied.
pub type Names = HashMap<ParamId, String>;

/// With `grads`, a parameter's array is its gradient, and one that has none is left out.
pub fn read<M: Module>(module: &M, grads: Option<GradientsParams>) -> (Vec<Array>, Names) {
    drop(module.valid()); // Burn brings running statistics up to date only for this.
    let mut reader = Reader { grads, ..Default::default() };
    module.visit(&mut reader);
    (reader.arrays, reader.names)
}

/// Looks an array up by its name.
pub type Find<'a, 'b> = &'a dyn Fn(&str) -> Option<&'b Array>;

/// A tensor whose array is not found stays as it is.
pub fn write<M: Module>(module: &mut M, names: &Names, find: Find) {
    *module = module.clone().map(&mut Writer { names, find });
}

/// Those of `names` whose arrays are parameters, in the same order on every worker.
pub fn parameters<'a>(names: &'a Names, find: Find) -> Vec<(ParamId, &'a str)> {
    let mut all = Vec::from_iter(names.iter().map(|(id, name)| (*id, name.as_str())));
    all.retain(|(_, name)| find(name).is_some_and(|array| array.role == Role::Parameter));
    all.sort_by_key(|&(_, name)| name);
    all
}

#[derive(Default)]
struct Reader {
    grads: Option<GradientsParams>,
    path: Vec<String>,
    arrays: Vec<Array>,
    names: Names,
}

impl ModuleVisitor for Reader {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(first) = self.names.get(&param.id) {
            if let Some(array) = self.arrays.iter_mut().find(|array| array.name == *first) {
                array.aliases.push(self.path.join("."));
            }
            return;
        }
        let (name, value) = (self.path.join("."), param.base());
        self.names.insert(param.id, name.clone());
        let (role, tensor) = match &mut self.grads {
            _ if !value.is_require_grad() => (Role::Buffer, Some(value)),
            Some(grads) => (Role::Parameter, grads.remove(param.id)),
            None => (Role::Parameter, Some(value)),
        };
        self.arrays.extend(tensor.map(|tensor| Array {
            name,
            aliases: Vec::new(),
            shape: tensor.dims().map(|size| size as u64).into(),
            role,
            values: Values::F32(tensor.into_data().iter().collect()),
        }));
    }
}

struct Writer<'a, 'b> {
    names: &'a Names,
    find: Find<'a, 'b>,
}

impl ModuleMapper for Writer<'_, '_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let array = self.names.get(&param.id).and_then(|name| (self.find)(name));
        let Some(Array { values: Values::F32(values), .. }) = array else { return param };
        let (id, old, mapper) = param.consume();
        let data = TensorData::new(values.clone(), old.dims());
        let new = Tensor::from_data(data, (&old.device(), old.dtype()));
        Param::from_mapped_value(id, new.set_require_grad(old.is_require_grad()), mapper)
    }
}
