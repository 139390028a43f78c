//! The reasons why an export can lose data, as they are shown to the user.

/// Why data did not reach the collector.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ExportError {
    #[error("{origin} did not take the {signal}: {cause}")]
    Refused {
        origin: String,
        signal: &'static str,
        cause: String,
    },
    #[error("the collector is not keeping up, or does not answer")]
    Behind,
    #[error("the sending thread could not start: {0}")]
    NoThread(String),
    #[error("the sending thread, or the program's OpenTelemetry provider, panicked")]
    Panicked,
}
