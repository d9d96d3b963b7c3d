//! Between a Burn module's float tensors and the model's arrays.

use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Tensor, TensorData};

use crate::v1::Role;
use crate::{Array, Model, Values};

/// What the server calls each tensor: its path, or the first of them if it is tied.
pub type Names = HashMap<ParamId, String>;

/// With `grads`, a parameter's array is its gradient, and one that has none is left out.
pub fn read<M: Module>(module: &M, grads: Option<GradientsParams>) -> (Vec<Array>, Names) {
    drop(module.valid()); // Burn brings running statistics up to date only for this.
    let mut reader = Reader { grads, ..Default::default() };
    module.visit(&mut reader);
    (reader.arrays, reader.names)
}

pub fn write<M: Module>(module: &mut M, names: &Names, model: &Model) {
    *module = module.clone().map(&mut Writer { names, model });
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

struct Writer<'a> {
    names: &'a Names,
    model: &'a Model,
}

impl ModuleMapper for Writer<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let array = self.names.get(&param.id).and_then(|name| self.model.get(name));
        let Some(Array { values: Values::F32(values), .. }) = array else { return param };
        let (id, old, mapper) = param.consume();
        let data = TensorData::new(values.clone(), old.dims());
        let new = Tensor::from_data(data, (&old.device(), old.dtype()));
        Param::from_mapped_value(id, new.set_require_grad(old.is_require_grad()), mapper)
    }
}
