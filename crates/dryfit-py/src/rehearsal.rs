//! Starting and supervising a rehearsal.

use std::ffi::OsString;
use std::path::PathBuf;

use dryfit_core::rehearsal::{Installation, Length, Request, Watcher};
use dryfit_core::report::{Report, Style};
use pyo3::prelude::*;

use crate::to_python;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Places {
    python: PathBuf,
    supervisor: Vec<OsString>,
    virtual_gpu: PathBuf,
    startup: PathBuf,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Options {
    gpu: String,
    gpus: usize,
    memory: Option<String>,
    steps: Option<u64>,
    all: bool,
    time_limit: Option<f64>,
    strict: bool,
    unprotected: bool,
}

struct PythonWatcher {
    progress: Py<PyAny>,
    /// What a signal handler or `progress` raised.
    interruption: Option<PyErr>,
}

impl PythonWatcher {
    fn call(&mut self, method: &str, text: &str) {
        let raised = Python::attach(|py| self.progress.call_method1(py, method, (text,)).err());
        self.interruption = self.interruption.take().or(raised);
    }
}

impl Watcher for PythonWatcher {
    fn is_interrupted(&mut self) -> bool {
        self.interruption =
            self.interruption.take().or_else(|| Python::attach(|py| py.check_signals().err()));
        self.interruption.is_some()
    }

    fn progress(&mut self, message: &str) {
        self.call("say", message);
    }

    fn status(&mut self, line: &str) {
        self.call("show", line);
    }
}

#[pyclass(frozen)]
pub struct Outcome {
    pub report: Report,
    #[pyo3(get)]
    pub interruption: Option<Py<pyo3::exceptions::PyBaseException>>,
}

#[pymethods]
impl Outcome {
    #[getter]
    fn json(&self) -> String {
        self.report.to_json()
    }

    #[getter]
    fn plain(&self) -> String {
        self.report.to_text(Style::Plain)
    }

    #[getter]
    fn coloured(&self) -> String {
        self.report.to_text(Style::Colour)
    }

    #[getter]
    fn exit_status(&self) -> u8 {
        self.report.exit_status()
    }

    fn allocator_text(&self, coloured: bool) -> String {
        self.report.allocator_text(if coloured { Style::Colour } else { Style::Plain })
    }

    fn html(&self) -> String {
        self.report.to_html()
    }
}

#[pyfunction]
pub fn rehearse(
    py: Python<'_>,
    command: Vec<OsString>,
    options: Options,
    places: Places,
    progress: Py<PyAny>,
) -> PyResult<Outcome> {
    let Options { gpu, gpus, memory, steps, all, time_limit, strict, unprotected } = options;
    let length = if all { Length::All } else { steps.map_or(Length::Default, Length::Steps) };
    let request = Request { command, gpu, gpus, memory, length, time_limit, strict, unprotected };
    let Places { python, supervisor, virtual_gpu, startup } = places;
    let installation = Installation { python, supervisor, virtual_gpu, startup };
    let mut watcher = PythonWatcher { progress, interruption: None };
    let report = py
        .detach(|| dryfit_core::rehearsal::rehearse(&request, &installation, &mut watcher))
        .map_err(to_python)?;
    Ok(Outcome { report, interruption: watcher.interruption.map(|error| error.into_value(py)) })
}

#[pyfunction]
pub fn supervise(folder: PathBuf) -> PyResult<()> {
    Ok(dryfit_core::rehearsal::supervisor::main(&folder)?)
}
