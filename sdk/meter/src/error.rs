/// Why a meter could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A builder method or a `CANDLE_METER*` variable was given a value that it cannot take.
    #[error("{setting} is {value:?}, but must be {expected}")]
    #[non_exhaustive]
    Setting {
        /// The method or the variable.
        setting: &'static str,
        /// What it was given.
        value: String,
        /// What it takes.
        expected: &'static str,
    },
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::wrap(error)
    }
}
