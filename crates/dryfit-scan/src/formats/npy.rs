//! NumPy's .npy files.

use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use regex::bytes::Regex;

use super::matrix::{self, Element, Matrix, Number};
use super::{Format, Reader, Stop, damaged};
use crate::columns::Kind;
use crate::source::Source;

/// A file holds one array, so the mask of `input_ids.npy` is in `attention_mask.npy`.
pub fn mask_beside(path: &Path) -> Option<PathBuf> {
    let name = path.file_name()?.to_str().filter(|name| name.contains("input_ids"))?;
    let mask = path.with_file_name(name.replace("input_ids", "attention_mask"));
    (Format::by_name(path) == Some(Format::Npy) && mask.is_file()).then_some(mask)
}

fn open(source: Source) -> Result<Matrix, Stop> {
    let (start, length) = match *source.head.strip_prefix(b"\x93NUMPY").unwrap_or_default() {
        [1, _, low, high, ..] => (10, u16::from_le_bytes([low, high]).into()),
        [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        _ => return Err(damaged("it doesn't begin as a .npy file does")),
    };
    let header = source.head.get(start..start + length).ok_or_else(|| damaged("its header is incomplete"))?;
    let setting = |key: &str, pattern: &str| {
        let found = Regex::new(&format!(r#"['"]{key}['"]\s*:\s*{pattern}"#)).ok()?.captures(header)?;
        String::from_utf8(found[1].to_vec()).ok()
    };
    let Some(kind) = setting("descr", r#"['"]([<>|=][iufb][1248])['"]"#) else {
        return Err("it doesn't hold plain numbers. Save uneven rows as Parquet or JSON Lines.".into());
    };
    let number = match &kind[1..2] {
        "i" => Number::Signed,
        "u" => Number::Unsigned,
        "f" => Number::Float,
        _ => Number::Boolean,
    };
    let element = Element {
        number,
        bytes: usize::from(kind.as_bytes()[2] - b'0'),
        is_big_endian: kind.starts_with('>'),
    };
    let shape = setting("shape", r"\(([^)]*)\)").and_then(|axes| {
        axes.split(',')
            .map(str::trim)
            .filter(|axis| !axis.is_empty())
            .map(|axis| axis.trim_end_matches('L').parse().ok())
            .collect()
    });
    let (Some(shape), Some(order)) = (shape, setting("fortran_order", "(True|False)")) else {
        return Err(damaged("its header can't be read"));
    };
    let mut data = BufReader::new(source.stream());
    data.read_exact(&mut vec![0; start + length])?;
    Ok(Matrix { shape, element, is_by_columns: order == "True", data: Box::new(data) })
}

pub fn read(source: Source, path: &Path, reader: &mut Reader) -> Result<(), Stop> {
    reader.without_columns(Kind::Ids)?;
    let mask = mask_beside(path);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_mask = name.contains("attention_mask") || name.starts_with("mask.");
    if mask.is_some() {
        reader.pool.ledger.remark("lengths were taken from the attention_mask file beside it.");
    }
    let mask = mask.map(|mask| open(Source::open(&mask)?)).transpose()?;
    matrix::read(open(source)?, mask, is_mask, reader)
}
