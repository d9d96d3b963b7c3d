//! A worker's or a reader's own copy of a model.

use std::collections::HashMap;
use std::ops::Range;

use crate::frames::{Array, check_readable, unpack};
use crate::streams::WholeUpdate;
use crate::v1::{Role, Tensor, Version};
use crate::{Error, Result};

#[derive(Default)]
pub struct Replica {
    /// In the server's order, as `specs` is, but without tables and removed tensors.
    pub arrays: Vec<Array>,
    pub held: Option<Version>,
    specs: Vec<Tensor>,
    /// Positions in `specs`, of those that have arrays.
    indexes: HashMap<String, usize>,
    /// For each of `specs`, its position in `arrays`.
    places: Vec<Option<usize>>,
}

impl Replica {
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.indexes.get(name).and_then(|&index| self.places[index]).map(|at| &self.arrays[at])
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
            _ => 0..self.specs[index].shape.iter().product::<u64>() as usize,
        }
    }

    pub fn apply(&mut self, WholeUpdate { header, frames }: &WholeUpdate) -> Result<()> {
        header.tensors.iter().try_for_each(check_readable)?;
        if !header.tensors.is_empty() {
            self.specs.truncate(header.first_tensor as usize);
            self.places.truncate(header.first_tensor as usize);
            self.arrays.truncate(self.places.iter().flatten().count());
            self.specs.extend_from_slice(&header.tensors);
            for spec in &header.tensors {
                let is_array = spec.role() != Role::Table && !spec.removed;
                self.places.push(is_array.then_some(self.arrays.len()));
                self.arrays.extend(is_array.then(|| Array::zeros(spec)));
            }
            let named = self.specs.iter().map(|spec| spec.name.clone()).zip(0..);
            self.indexes = named.filter(|&(_, index)| self.places[index].is_some()).collect();
        }
        for frame in frames {
            unpack(&frame.slices, &frame.data, &self.specs, &self.places, &mut self.arrays)?;
        }
        self.held = header.version;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::update::Header;
    use crate::v1::{DType, Slice, Update};
    use crate::{ErrorKind, Values};

    /// A version with one tensor of two elements.
    fn published(step: u64, file_dtype: &str, bits: DType, data: &[u8]) -> WholeUpdate {
        let tensor = Tensor {
            name: "w".into(),
            shape: vec![2],
            role: Role::Published.into(),
            dtype: bits.into(),
            file_dtype: file_dtype.into(),
            ..Default::default()
        };
        let version = Some(Version { step, tensors: 1, ..Default::default() });
        let slices = vec![Slice { count: 2, dtype: bits.into(), ..Default::default() }];
        WholeUpdate {
            header: Header { version, tensors: vec![tensor], ..Default::default() },
            frames: vec![Update { slices, data: data.to_vec().into(), ..Default::default() }],
        }
    }

    #[test]
    fn published_tensors_are_widened_exactly_or_refused_by_type() {
        let mut replica = Replica::default();
        replica.apply(&published(1, "BF16", DType::DtypeBits16, &[0xc0, 0x3f, 0, 0xc0])).unwrap();
        assert_eq!(replica.arrays[0].values, Values::F32(vec![1.5, -2.0]));
        replica.apply(&published(2, "I8", DType::DtypeBits8, &[0xff, 7])).unwrap();
        assert_eq!(replica.arrays[0].values, Values::I64(vec![-1, 7]));

        let error = replica.apply(&published(3, "F8_E5M2", DType::DtypeBits8, &[1, 2]));
        let error = error.unwrap_err();
        assert_eq!(error.kind, ErrorKind::InvalidArgument);
        assert!(error.message.contains("F8_E5M2"), "{error}");
        assert_eq!(replica.arrays[0].values, Values::I64(vec![-1, 7]));
        assert_eq!(replica.held.unwrap().step, 2);
    }
}
