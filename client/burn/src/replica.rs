//! A worker's own copy of a model.

use std::collections::HashMap;
use std::ops::Range;

use crate::frames::{Array, unpack};
use crate::streams::WholeUpdate;
use crate::v1::{Tensor, Version};
use crate::{Error, Result};

#[derive(Default)]
pub struct Replica {
    /// In the server's order, as `specs` is.
    pub arrays: Vec<Array>,
    pub held: Option<Version>,
    specs: Vec<Tensor>,
    indexes: HashMap<String, usize>,
}

impl Replica {
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.indexes.get(name).map(|&index| &self.arrays[index])
    }

    /// The index of the tensor that `array` is a gradient or a new value of.
    pub fn index_of(&self, array: &Array) -> Result<usize> {
        let (given, name) = (array.spec()?, &array.name);
        let Some(&index) = self.indexes.get(name) else {
            return Err(Error::invalid(format!("the model has no tensor {name:?}")));
        };
        let own = &self.specs[index];
        if (own.role, own.dtype, &own.shape) == (given.role, given.dtype, &given.shape) {
            return Ok(index);
        }
        let describe = |spec: &Tensor| {
            format!("{:?} of {:?} and shape {:?}", spec.role(), spec.dtype(), spec.shape)
        };
        Err(Error::invalid(format!("{name:?} is a {}, not a {}", describe(own), describe(&given))))
    }

    /// The elements of a tensor that a shard holds.
    pub fn part(&self, index: usize, shard: usize) -> Range<usize> {
        match self.specs[index].cuts.get(shard..shard + 2) {
            Some(&[start, end]) => start as usize..end as usize,
            _ => 0..self.arrays[index].len(),
        }
    }

    pub fn apply(&mut self, WholeUpdate { header, frames }: &WholeUpdate) -> Result<()> {
        if !header.tensors.is_empty() {
            self.specs.truncate(header.first_tensor as usize);
            self.arrays.truncate(header.first_tensor as usize);
            self.specs.extend_from_slice(&header.tensors);
            self.arrays.extend(header.tensors.iter().map(Array::zeros));
            self.indexes = self.specs.iter().map(|spec| spec.name.clone()).zip(0..).collect();
        }
        for frame in frames {
            unpack(&frame.slices, &frame.data, &mut self.arrays)?;
        }
        self.held = header.version;
        Ok(())
    }
}
