//! [`Features`], the inputs of the regression for one operator or one whole step.

/// Coordinates in which similar shapes are close. The first should tell shapes apart best.
pub(crate) type Position = [f64; 8];

/// What is known of a piece of work without timing it.
#[derive(Clone, Debug)]
pub(crate) struct Features {
    /// The terms whose weighted sum is its time in milliseconds.
    pub(crate) terms: Vec<f64>,
    pub(crate) position: Position,
}

impl Features {
    /// An operator's time at the device's peak rate, which is always its second term.
    pub(crate) fn peak_rate_ms(&self) -> f64 {
        self.terms[1]
    }
}
