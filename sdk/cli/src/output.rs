//! Writes a command's result to standard output or to the file of `--output`. It refuses to
//! overwrite recorded data, or a file that the command has read.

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

/// How much of an existing file is read to recognize its format.
const SNIFFED_BYTES: u64 = 1 << 16;
/// How each of our stored formats begins, without whitespace, and what a message calls it.
const SIGNATURES: [(&str, &str); 5] = [
    (r#"{"run":{"#, "a run file"),
    (r#"{"format":"candle-meterpredictor""#, "a saved predictor"),
    (r#"{"format":"candle-meterbaseline""#, "a baseline"),
    (r#"{"format_version":1,"design":"#, "a sweep's design"),
    (r#"{"whole":{"duration_s":"#, "a sweep's measurement"),
];

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Format {
    /// Plain text tables, at most 100 columns wide
    Text,
    /// JSON, for scripts
    Json,
}

/// The output flags of a command that prints text or JSON.
#[derive(Args)]
pub(crate) struct OutputArgs {
    /// The output format [default: json if --output ends in .json, else text]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl OutputArgs {
    pub(crate) fn print(&self, result: &(impl Display + Serialize)) -> Result<(), Error> {
        let text = match self.format() {
            Format::Json => json(result)?,
            Format::Text => result.to_string(),
        };
        write_text(self.file(), &text)
    }

    pub(crate) fn format(&self) -> Format {
        format(self.format, &self.output).unwrap_or(Format::Text)
    }

    pub(crate) fn file(&self) -> Option<&Path> {
        file(&self.output)
    }
}

/// The format that `--format` names, or else that of the extension of `--output`.
pub(crate) fn format<F: ValueEnum>(flag: Option<F>, output: &Option<PathBuf>) -> Option<F> {
    flag.or_else(|| F::from_str(output.as_ref()?.extension()?.to_str()?, true).ok())
}

pub(crate) fn json(value: &impl Serialize) -> Result<String, Error> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

pub(crate) fn write_text(file: Option<&Path>, text: &str) -> Result<(), Error> {
    write(file, |writer| Ok(writer.write_all(text.as_bytes())?))
}

/// The file that `--output` names, if it is not standard output.
pub(crate) fn file(output: &Option<PathBuf>) -> Option<&Path> {
    output.as_deref().filter(|path| path.as_os_str() != "-")
}

/// Calls `produce` with a writer for the file, or else for standard output.
pub(crate) fn write(
    file: Option<&Path>,
    produce: impl FnOnce(&mut dyn Write) -> Result<(), WriteError>,
) -> Result<(), Error> {
    let written = match file {
        Some(path) => {
            refuse_recorded_data(path)?;
            files::write(path, produce)
        }
        None => {
            let mut stdout = BufWriter::new(io::stdout().lock());
            produce(&mut stdout).and_then(|()| Ok(stdout.flush()?))
        }
    };
    match written {
        Ok(()) => Ok(()),
        // A reader such as `head` has read all that it wants.
        Err(WriteError::Output(error)) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        Err(WriteError::Output(error)) => Err(Error::Write(
            file.unwrap_or("standard output".as_ref()).into(),
            error,
        )),
        Err(WriteError::Run(error)) => Err(error.into()),
    }
}

/// Fails if [`write()`] would. Call it before slow work, so that a wrong path is reported at once.
pub(crate) fn check_writable(path: &Path) -> Result<(), Error> {
    refuse_recorded_data(path)?;
    files::check_output(path).map_err(|error| Error::Write(path.into(), error))
}

/// Forbids overwriting the files that a trial's command names, such as its program.
pub(crate) fn protect_files_in_command<'a>(words: impl Iterator<Item = &'a str>) {
    let paths = words
        .filter_map(|word| word.rsplit('=').next())
        .map(Path::new);
    paths.filter(|path| path.is_file()).for_each(files::protect);
}

/// Fails if the file holds recorded data, even data that this command does not read.
fn refuse_recorded_data(path: &Path) -> Result<(), Error> {
    let mut start = Vec::new();
    if path.is_file()
        && let Ok(file) = File::open(path)
    {
        let _ = file.take(SNIFFED_BYTES).read_to_end(&mut start);
    }
    let start = String::from_utf8_lossy(&start);
    let words = start.trim_start_matches('\u{feff}').split_whitespace();
    let compact: String = words.collect();
    let mut signatures = SIGNATURES.into_iter();
    let kind = signatures.find_map(|(prefix, kind)| compact.starts_with(prefix).then_some(kind));
    match kind.or(codecarbon::is_emissions_file(&start).then_some("codecarbon's history")) {
        Some(kind) => Err(Error::WouldOverwrite(path.into(), kind)),
        None => Ok(()),
    }
}
