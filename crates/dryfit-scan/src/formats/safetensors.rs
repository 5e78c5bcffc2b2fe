//! safetensors files, in which each tensor is a column.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::rc::Rc;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::matrix::{self, Element, Matrix, Number};
use super::{Reader, Stop, damaged};
use crate::columns::{Kind, Survey};
use crate::source::Source;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Deserialize)]
struct Tensor {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

/// Reads on from a place of its own in a file that it shares.
struct Section(Rc<File>, u64);

impl Read for Section {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut file = &*self.0;
        file.seek(SeekFrom::Start(self.1))?;
        file.read(buffer).inspect(|&bytes| self.1 += bytes as u64)
    }
}

impl Tensor {
    fn element(&self) -> Option<Element> {
        let digits = self.dtype.find(|c: char| c.is_ascii_digit()).unwrap_or(self.dtype.len());
        let (number, bits) = match self.dtype.split_at(digits) {
            ("BOOL", _) => (Number::Boolean, "8"),
            ("I", bits) => (Number::Signed, bits),
            ("U", bits) => (Number::Unsigned, bits),
            ("F" | "BF", bits) => (Number::Float, bits),
            _ => return None,
        };
        let bytes = [1, 2, 4, 8].into_iter().find(|bytes| (8 * bytes).to_string() == bits)?;
        Some(Element { number, bytes, is_big_endian: false })
    }
}

pub fn read(source: Source, reader: &mut Reader) -> Result<(), Stop> {
    let length = source.head.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let length =
        length.filter(|&length| length <= MAX_HEADER_BYTES).ok_or_else(|| damaged("it has no header"))?;
    let file = Rc::new(source.seekable()?);
    let mut header = String::new();
    Section(file.clone(), 8).take(length).read_to_string(&mut header)?;
    let mut entries: BTreeMap<String, &RawValue> = serde_json::from_str(&header).map_err(damaged)?;
    entries.remove("__metadata__");
    let tensors = entries.into_iter().map(|(name, json)| Ok((name, serde_json::from_str(json.get())?)));
    let tensors: BTreeMap<String, Tensor> = tensors.collect::<serde_json::Result<_>>().map_err(damaged)?;

    let mut survey = Survey::default();
    for (name, tensor) in &tensors {
        let is_whole =
            tensor.element().is_some_and(|element| element.number != Number::Float || name.contains("mask"));
        if is_whole && tensor.shape.len() == 2 {
            survey.declared(std::slice::from_ref(name), Kind::Ids);
        }
    }
    if survey.is_empty() {
        return Err("it has no tensor of integers with two axes, rows and positions.".into());
    }
    let column = reader.choose(&survey, reader.wanted())?;
    let open = |path: &[String]| {
        let tensor @ Tensor { shape, data_offsets: (start, end), .. } = &tensors[&path[0]];
        let element = tensor.element().ok_or_else(|| damaged("a tensor's type is unknown"))?;
        let bytes = shape.iter().try_fold(element.bytes as u64, |bytes, &axis| bytes.checked_mul(axis));
        if bytes.is_none() || bytes != end.checked_sub(*start) || *end > file.metadata()?.len() {
            return Err(damaged("a tensor's shape and bytes disagree"));
        }
        let data = Box::new(Section(file.clone(), 8 + length + start));
        Ok(Matrix { shape: shape.clone(), element, is_by_columns: false, data })
    };
    let mask = column.companion.as_deref().map(open).transpose()?;
    matrix::read(open(&column.path)?, mask, column.path[0].ends_with("mask"), reader)
}
