use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use candle_meter_codecarbon as codecarbon;
use candle_meter_formats::WriteError;
use candle_meter_record::files;
use clap::{Args, ValueEnum};
use serde::Serialize;

use crate::error::Error;

const SNIFFED_BYTES: u64 = 1 << 16;
/// How each stored format begins, without its spaces.
const STORED: [(&str, &str); 5] = [
    (r#"{"run":{"#, "a run file"),
    (r#"{"format":"candle-meterpredictor""#, "a saved predictor"),
    (r#"{"format":"candle-meterbaseline""#, "a baseline"),
    (r#"{"format_version":1,"design":"#, "a sweep's design"),
    (r#"{"whole":{"duration_s":"#, "a sweep's measurement"),
];

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Format {
    /// Tables that fit 100 columns
    Text,
    /// For programs
    Json,
}

/// Where an answer goes, and in which form.
#[derive(Args)]
pub(crate) struct Output {
    /// How to print it [default: json if --output ends in that, else text]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Output {
    pub(crate) fn deliver(&self, answer: &(impl Display + Serialize)) -> Result<(), Error> {
        let text = match self.format() {
            Format::Json => json(answer)?,
            Format::Text => answer.to_string(),
        };
        deliver_text(self.file(), &text)
    }

    pub(crate) fn format(&self) -> Format {
        let chosen = self.format.or_else(|| by_ending(&self.output));
        chosen.unwrap_or(Format::Text)
    }

    pub(crate) fn file(&self) -> Option<&Path> {
        file(&self.output)
    }
}

/// The format that a file's name ends in.
pub(crate) fn by_ending<F: ValueEnum>(output: &Option<PathBuf>) -> Option<F> {
    F::from_str(output.as_ref()?.extension()?.to_str()?, true).ok()
}

pub(crate) fn json(value: &impl Serialize) -> Result<String, Error> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

pub(crate) fn deliver_text(file: Option<&Path>, text: &str) -> Result<(), Error> {
    deliver(file, |output| Ok(output.write_all(text.as_bytes())?))
}

/// The file that `--output` names, if it is not standard output.
pub(crate) fn file(output: &Option<PathBuf>) -> Option<&Path> {
    output.as_deref().filter(|path| path.as_os_str() != "-")
}

/// Has `write` write to the file, or else to standard output.
pub(crate) fn deliver(
    file: Option<&Path>,
    write: impl FnOnce(&mut dyn Write) -> Result<(), WriteError>,
) -> Result<(), Error> {
    let written = match file {
        Some(path) => {
            refuse_stored(path)?;
            files::write(path, write)
        }
        None => {
            let mut output = BufWriter::new(io::stdout().lock());
            write(&mut output).and_then(|()| Ok(output.flush()?))
        }
    };
    match written {
        Ok(()) => Ok(()),
        // A reader such as `head` has had all that it wants.
        Err(WriteError::Output(error)) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        Err(WriteError::Output(error)) => Err(Error::Write(
            file.unwrap_or("standard output".as_ref()).into(),
            error,
        )),
        Err(WriteError::Run(error)) => Err(error.into()),
    }
}

/// Fails as [`deliver`] would, so that a wrong path costs no trial.
pub(crate) fn check(path: &Path) -> Result<(), Error> {
    refuse_stored(path)?;
    files::check_output(path).map_err(|error| Error::Write(path.into(), error))
}

/// Keeps outputs off the files that a trial's command names, such as its program.
pub(crate) fn protect_named<'a>(words: impl Iterator<Item = &'a str>) {
    let paths = words
        .filter_map(|word| word.rsplit('=').next())
        .map(Path::new);
    paths.filter(|path| path.is_file()).for_each(files::protect);
}

/// No output takes the place of measurements, even if the command has no use for them.
fn refuse_stored(path: &Path) -> Result<(), Error> {
    let mut start = Vec::new();
    if path.is_file()
        && let Ok(file) = File::open(path)
    {
        let _ = file.take(SNIFFED_BYTES).read_to_end(&mut start);
    }
    let start = String::from_utf8_lossy(&start);
    let compact: String = start
        .trim_start_matches('\u{feff}')
        .split_whitespace()
        .collect();
    let marked = STORED.iter().find(|(mark, _)| compact.starts_with(mark));
    let kind = marked.map(|(_, kind)| *kind);
    match kind.or(codecarbon::is_history(&start).then_some("codecarbon's history")) {
        Some(kind) => Err(Error::WouldOverwrite(path.into(), kind)),
        None => Ok(()),
    }
}
