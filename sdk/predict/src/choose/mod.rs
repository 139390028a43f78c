//! Ranks the machines that could do a run, for the `choose` command. It lists the priced `offers`,
//! has the `estimator` predict the run on each, and sorts them into a [`Ranking`].

mod estimator;
mod measured_run;
mod offers;
mod ranking;
mod search;
mod text;

pub use self::ranking::{Candidate, Goal, LeftOut, Ranking, TimeBasis};
pub use self::search::Search;
