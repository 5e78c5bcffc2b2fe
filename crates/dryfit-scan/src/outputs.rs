//! Writes `--lengths` and `--json`, whole or not at all, and never over the user's data.

use std::fs::{File, OpenOptions};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use dryfit_core::Error;
use tempfile::NamedTempFile;

use crate::formats::Format;
use crate::inputs::Inputs;
use crate::meter::UNMEASURED;
use crate::{Request, Summary};

const NPY_MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
/// NumPy writes its keys in another order, so this marks a file as one of ours.
const NPY_OPENING: &str = "{'fortran_order': False, 'descr': '<i8', 'shape': (";
const NPY_HEADER_BYTES: usize = 128;
const HEAD_BYTES: usize = 256;

fn head(path: &Path) -> Vec<u8> {
    let mut head = Vec::new();
    if path.is_file() {
        drop(File::open(path).and_then(|file| file.take(HEAD_BYTES as u64).read_to_end(&mut head)));
    }
    head
}

fn squeezed(head: &[u8]) -> String {
    String::from_utf8_lossy(head).split_whitespace().collect()
}

/// Whether an earlier scan wrote this file.
pub fn is_ours(path: &Path) -> bool {
    let head = head(path);
    let npy_header = head.strip_prefix(NPY_MAGIC).and_then(|rest| rest.get(2..));
    npy_header.is_some_and(|header| header.starts_with(NPY_OPENING.as_bytes()))
        || squeezed(&head).starts_with(r#"{"schema":1,"kind":"scan","#)
}

/// `scan --json *.jsonl` makes the first data file the output.
fn holds_data(path: &Path, expected: Format) -> bool {
    let head = head(path);
    let text = squeezed(&head);
    let text = text.trim_start_matches('\u{feff}');
    let is_named_so = Format::by_name(path).is_some_and(|format| format != expected)
        || path.extension().is_some_and(|ending| ending == "py");
    let is_stale = if head.starts_with(b"\x93NUMPY") {
        // It has one axis.
        expected == Format::Npy && text.contains(",)")
    } else {
        let holds_rows = text.contains(['[', '\0']) || text.contains("}{");
        text.starts_with(r#"{"schema":1,"#) || (head.len() < HEAD_BYTES && !holds_rows)
    };
    !head.is_empty() && (is_named_so || !is_stale)
}

/// Where `path` leads, though it may not exist yet.
fn resolved(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..40 {
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { break };
        match path.read_link() {
            Ok(target) => path = folder.join(target),
            Err(_) => return Ok(folder.canonicalize()?.join(name)),
        }
    }
    Err(io::ErrorKind::InvalidInput.into())
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    #[cfg(unix)]
    let identity = |path: &Path| {
        use std::os::unix::fs::MetadataExt;
        path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
    };
    #[cfg(not(unix))]
    let identity = |path: &Path| path.canonicalize().ok();
    identity(one).is_some_and(|one| Some(one) == identity(other))
}

/// A pipe or the like, which is written to and not replaced.
fn is_stream(path: &Path) -> bool {
    ["/dev/stdout", "/dev/stderr", "/dev/fd"].iter().any(|device| path.starts_with(device))
        || path.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

fn temporary_beside(target: &Path) -> io::Result<NamedTempFile> {
    let create = |path: &Path| OpenOptions::new().write(true).create_new(true).open(path);
    tempfile::Builder::new().prefix(".dryfit-").make_in(target.parent().unwrap_or(target), create)
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| {
        let cause = error.kind();
        Error::Usage(format!(
            "Can't write {}: {cause}. Give a file in a folder that you can write to.",
            path.display()
        ))
    }
}

/// Refuses before the scan, not after it.
pub fn check(request: &Request, inputs: &Inputs) -> Result<(), Error> {
    let tokenizer = request.tokenizer.iter().flat_map(|(_, path)| {
        let folder = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
        crate::TOKENIZER_FILES.map(|name| folder.join(name)).into_iter().chain([path.clone()])
    });
    let beside: Vec<PathBuf> = inputs.beside.iter().cloned().chain(tokenizer).collect();
    let mut targets = Vec::new();
    for (flag, path, format, example) in [
        ("--lengths", &request.lengths, Format::Npy, "lengths.npy"),
        ("--json", &request.json, Format::Json, "scan.json"),
    ] {
        let Some(path) = path else { continue };
        let is_among = |files: &[PathBuf]| path.exists() && files.iter().any(|file| is_same_file(path, file));
        let is_precious =
            !is_stream(path) && !is_ours(path) && (is_among(&beside) || holds_data(path, format));
        if is_among(&inputs.files) || is_precious {
            return Err(Error::Usage(format!(
                "{flag} would overwrite {}, which looks like your data. Give it a file of its own, \
                 like {example}.",
                path.display()
            )));
        }
        if is_stream(path) {
            continue;
        }
        let target = resolved(path).map_err(unwritable(path))?;
        if target.is_dir() || path.as_os_str().to_string_lossy().ends_with('/') {
            return Err(unwritable(path)(io::ErrorKind::IsADirectory.into()));
        }
        if target.metadata().is_ok_and(|metadata| metadata.permissions().readonly()) {
            return Err(unwritable(path)(io::ErrorKind::PermissionDenied.into()));
        }
        temporary_beside(&target).map_err(unwritable(path))?;
        if targets.contains(&target) {
            return Err(Error::Usage("--lengths and --json name the same file. Give each its own.".into()));
        }
        targets.push(target);
    }
    Ok(())
}

fn save(path: &Path, fill: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> Result<(), Error> {
    let fill = |file: &File| {
        let mut writer = BufWriter::new(file);
        fill(&mut writer).and_then(|()| writer.flush())
    };
    let save = || {
        if is_stream(path) {
            return fill(&OpenOptions::new().append(true).open(path)?);
        }
        let target = resolved(path)?;
        let temporary = temporary_beside(&target)?;
        fill(temporary.as_file())?;
        if let Ok(old) = target.metadata() {
            temporary.as_file().set_permissions(old.permissions())?;
        }
        temporary.as_file().sync_all()?;
        temporary.persist(target).map(drop).map_err(|failure| failure.error)
    };
    save().map_err(unwritable(path))
}

pub fn write(request: &Request, summary: &Summary, lengths: &[u32]) -> Result<(), Error> {
    if let Some(path) = &request.lengths {
        save(path, |file| {
            let room = NPY_HEADER_BYTES - NPY_MAGIC.len() - 2;
            file.write_all(NPY_MAGIC)?;
            file.write_all(&(room as u16).to_le_bytes())?;
            writeln!(file, "{:1$}", format!("{NPY_OPENING}{},)}}", lengths.len()), room - 1)?;
            let mut lengths =
                lengths.iter().map(|&length| if length == UNMEASURED { 0 } else { i64::from(length) });
            lengths.try_for_each(|length| file.write_all(&length.to_le_bytes()))
        })?;
    }
    request.json.iter().try_for_each(|path| save(path, |file| file.write_all(summary.to_json().as_bytes())))
}
