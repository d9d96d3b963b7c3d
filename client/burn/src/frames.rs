//! Values, and the frames that they travel in.

use std::ops::Range;

use burn::tensor::{bf16, f16};

use crate::v1::{DType, Role, Slice, Tensor};
use crate::{Error, ErrorKind, Result};

const FRAME_BYTES: usize = 1 << 20;
const SLICE_ELEMENTS: usize = 1 << 16;
/// Slices and shards both start at a multiple of it.
const QUANT_BLOCK: usize = 256;
const LARGEST_CODE: f32 = 127.0;

/// A tensor's elements, in row-major order.
#[derive(Clone, Debug, PartialEq)]
pub enum Values {
    F32(Vec<f32>),
    I64(Vec<i64>),
}

/// The published types whose values `Values::F32`, and `Values::I64`, can hold exactly.
const PUBLISHED_FLOATS: [&str; 3] = ["F32", "F16", "BF16"];
const PUBLISHED_INTEGERS: [&str; 8] = ["I64", "I32", "I16", "I8", "U32", "U16", "U8", "BOOL"];

/// Refuses a published tensor of any other type.
pub(crate) fn check_readable(spec: &Tensor) -> Result<()> {
    let (name, dtype) = (&spec.name, spec.file_dtype.as_str());
    let known = PUBLISHED_FLOATS.contains(&dtype) || PUBLISHED_INTEGERS.contains(&dtype);
    if known || spec.role() != Role::Published {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "published tensor {name:?} is of type {dtype:?}, which neither f32 nor i64 can stand for; \
         read the model with the Python or C++ client, or export it"
    )))
}

/// A named tensor in the worker's memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub name: String,
    /// Its other names in exported files, if it is tied.
    pub aliases: Vec<String>,
    pub shape: Vec<u64>,
    /// `Parameter`, `Buffer` or `Published`. In a push, a parameter's values are its gradient.
    pub role: Role,
    pub values: Values,
}

impl Array {
    pub(crate) fn zeros(spec: &Tensor) -> Self {
        let count = spec.shape.iter().product::<u64>() as usize;
        let integers = match spec.role() {
            Role::Published => PUBLISHED_INTEGERS.contains(&spec.file_dtype.as_str()),
            _ => spec.dtype() == DType::DtypeI64,
        };
        let values =
            if integers { Values::I64(vec![0; count]) } else { Values::F32(vec![0.0; count]) };
        Self {
            name: spec.name.clone(),
            aliases: spec.aliases.clone(),
            shape: spec.shape.clone(),
            role: spec.role(),
            values,
        }
    }

    pub(crate) fn spec(&self) -> Result<Tensor> {
        if self.shape.iter().product::<u64>() != self.len() as u64 {
            return Err(Error::invalid(format!(
                "the values of {:?} do not fill its shape",
                self.name
            )));
        }
        Ok(Tensor {
            name: self.name.clone(),
            aliases: self.aliases.clone(),
            shape: self.shape.clone(),
            role: self.role.into(),
            dtype: self.dtype_on(DType::DtypeF32).into(),
            ..Default::default()
        })
    }

    pub(crate) fn len(&self) -> usize {
        match &self.values {
            Values::F32(values) => values.len(),
            Values::I64(values) => values.len(),
        }
    }

    /// Only parameters and gradients take the wire's type.
    fn dtype_on(&self, wire: DType) -> DType {
        match (&self.values, self.role) {
            (Values::I64(_), _) => DType::DtypeI64,
            (_, Role::Parameter) => wire,
            _ => DType::DtypeF32,
        }
    }

    fn encode(&self, range: Range<usize>, dtype: DType, out: &mut Vec<u8>) {
        match (&self.values, dtype) {
            (Values::I64(all), _) => out.extend(all[range].iter().flat_map(|x| x.to_le_bytes())),
            (Values::F32(all), DType::DtypeBf16) => {
                out.extend(all[range].iter().flat_map(|x| bf16::from_f32(*x).to_le_bytes()))
            }
            (Values::F32(all), DType::DtypeF16) => {
                out.extend(all[range].iter().flat_map(|x| f16::from_f32(*x).to_le_bytes()))
            }
            (Values::F32(all), DType::DtypeQ8) => {
                all[range].chunks(QUANT_BLOCK).for_each(|block| quantize(block, out))
            }
            (Values::F32(all), _) => out.extend(all[range].iter().flat_map(|x| x.to_le_bytes())),
        }
    }
}

/// Appends a block of `DTYPE_Q8`, in the very arithmetic that tensor.proto gives.
fn quantize(block: &[f32], out: &mut Vec<u8>) {
    let scale = if block.iter().all(|x| x.is_finite()) {
        block.iter().fold(0.0, |most, x| x.abs().max(most)) / LARGEST_CODE
    } else {
        f32::NAN
    };
    let code = |x: f32| (x / scale).round_ties_even().clamp(-LARGEST_CODE, LARGEST_CODE) as i8;
    out.extend(scale.to_le_bytes());
    out.extend(block.iter().map(|&x| if scale > 0.0 { code(x) as u8 } else { 0 }));
}

#[derive(Default)]
pub(crate) struct Frame {
    pub slices: Vec<Slice>,
    pub data: Vec<u8>,
}

/// Packs a range of each array, under its index. There is always at least one frame.
pub(crate) fn pack<'a>(
    parts: impl IntoIterator<Item = (usize, &'a Array, Range<usize>)>,
    wire: DType,
) -> Vec<Frame> {
    let (mut frames, mut frame) = (Vec::new(), Frame::default());
    for (index, array, part) in parts {
        let dtype = array.dtype_on(wire);
        // An empty part is still one slice.
        for start in (part.start..part.end.max(part.start + 1)).step_by(SLICE_ELEMENTS) {
            if frame.data.len() >= FRAME_BYTES {
                frames.push(std::mem::take(&mut frame));
            }
            let end = part.end.min(start + SLICE_ELEMENTS);
            array.encode(start..end, dtype, &mut frame.data);
            frame.slices.push(Slice {
                index: index as u32,
                offset: start as u64,
                count: (end - start) as u64,
                dtype: dtype.into(),
                ..Default::default()
            });
        }
    }
    frames.push(frame);
    frames
}

/// Packs all of each array exactly, under its position.
pub(crate) fn pack_whole(arrays: &[Array]) -> Vec<Frame> {
    let whole = arrays.iter().enumerate().map(|(index, array)| (index, array, 0..array.len()));
    pack(whole, DType::DtypeF32)
}

/// Copies one frame into the arrays that its slices index, by way of `places`.
pub(crate) fn unpack(
    slices: &[Slice],
    mut data: &[u8],
    specs: &[Tensor],
    places: &[Option<usize>],
    arrays: &mut [Array],
) -> Result<()> {
    for slice in slices {
        let place = places.get(slice.index as usize);
        if place == Some(&None) && slice.count == 0 {
            continue; // A table or a removed tensor, which has no elements.
        }
        let values = place.copied().flatten().map(|at| &mut arrays[at].values);
        let data = &mut data;
        let copied = match (values, slice.dtype()) {
            (Some(Values::I64(all)), DType::DtypeI64) => {
                decode(slice, data, all, i64::from_le_bytes)
            }
            (Some(Values::F32(all)), DType::DtypeF32) => {
                decode(slice, data, all, f32::from_le_bytes)
            }
            (Some(Values::F32(all)), DType::DtypeBf16) => {
                decode(slice, data, all, |x| bf16::from_le_bytes(x).to_f32())
            }
            (Some(Values::F32(all)), DType::DtypeF16) => {
                decode(slice, data, all, |x| f16::from_le_bytes(x).to_f32())
            }
            (
                Some(values),
                DType::DtypeBits8 | DType::DtypeBits16 | DType::DtypeBits32 | DType::DtypeBits64,
            ) => widen(slice, data, values, &specs[slice.index as usize].file_dtype),
            _ => None,
        };
        copied.ok_or_else(|| {
            Error::new(ErrorKind::Internal, "the server sent values that fit no tensor")
        })?;
    }
    Ok(())
}

/// As `decode`, for a slice of a published tensor of type `dtype`.
fn widen(slice: &Slice, data: &mut &[u8], values: &mut Values, dtype: &str) -> Option<()> {
    match (values, dtype) {
        (Values::F32(all), "F32") => decode(slice, data, all, f32::from_le_bytes),
        (Values::F32(all), "F16") => decode(slice, data, all, |x| f16::from_le_bytes(x).into()),
        (Values::F32(all), "BF16") => decode(slice, data, all, |x| bf16::from_le_bytes(x).into()),
        (Values::I64(all), "I64") => decode(slice, data, all, i64::from_le_bytes),
        (Values::I64(all), "I32") => decode(slice, data, all, |x| i32::from_le_bytes(x).into()),
        (Values::I64(all), "I16") => decode(slice, data, all, |x| i16::from_le_bytes(x).into()),
        (Values::I64(all), "I8") => decode(slice, data, all, |x| i8::from_le_bytes(x).into()),
        (Values::I64(all), "U32") => decode(slice, data, all, |x| u32::from_le_bytes(x).into()),
        (Values::I64(all), "U16") => decode(slice, data, all, |x| u16::from_le_bytes(x).into()),
        (Values::I64(all), "U8" | "BOOL") => decode(slice, data, all, |[x]| x.into()),
        _ => None,
    }
}

/// Takes the slice's bytes off the front of `data`. None if it overruns that or `all`.
fn decode<T, const N: usize>(
    slice: &Slice,
    data: &mut &[u8],
    all: &mut [T],
    element: impl Fn([u8; N]) -> T,
) -> Option<()> {
    let out = all.get_mut(slice.offset as usize..)?.get_mut(..slice.count as usize)?;
    let (elements, _) = data.split_off(..out.len() * N)?.as_chunks();
    for (place, bytes) in out.iter_mut().zip(elements) {
        *place = element(*bytes);
    }
    Some(())
}
