use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use candle_meter_formats::WriteError;
use candle_meter_record::RunReader;
use clap::{Args, ValueEnum};
use serde::Serialize;

use crate::error::Error;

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
    pub(crate) fn deliver<'a>(
        &self,
        answer: &(impl Display + Serialize),
        inputs: impl Iterator<Item = &'a PathBuf>,
    ) -> Result<(), Error> {
        refuse_to_overwrite(self.file(), inputs)?;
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

/// Whether or not it exists yet.
pub(crate) fn is_one_file(a: &Path, b: &Path) -> bool {
    let place = |path: &Path| {
        path.canonicalize()
            .or_else(|_| std::path::absolute(path))
            .ok()
    };
    place(a) == place(b)
}

pub(crate) fn refuse_to_overwrite<'a>(
    output: Option<&Path>,
    mut others: impl Iterator<Item = &'a PathBuf>,
) -> Result<(), Error> {
    match output.and_then(|output| others.find(|other| is_one_file(output, other))) {
        Some(other) => Err(Error::WouldOverwriteInput(other.clone())),
        None => Ok(()),
    }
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
    let failed = |error| Error::Write(file.unwrap_or("standard output".as_ref()).into(), error);
    let mut output = BufWriter::new(match file {
        Some(path) if path.is_file() && RunReader::open(path).is_ok() => {
            return Err(Error::WouldOverwriteRun(path.into()));
        }
        Some(path) => Box::new(File::create(path).map_err(failed)?) as Box<dyn Write>,
        None => Box::new(io::stdout().lock()),
    });
    match write(&mut output).and_then(|()| Ok(output.flush()?)) {
        Ok(()) => Ok(()),
        // A reader such as `head` has had all that it wants.
        Err(WriteError::Output(error)) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        Err(WriteError::Output(error)) => Err(failed(error)),
        Err(WriteError::Run(error)) => Err(error.into()),
    }
}
