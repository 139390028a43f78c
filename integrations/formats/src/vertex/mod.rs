//! Prices Vertex AI's jobs from what gcloud and the REST API print, for `cost --vertex`.
//! [`Jobs::read`] loads the files, and [`Jobs::bill`] turns them into a [`Bill`].

mod bill;
mod biller;
mod jobs;
mod messages;
mod pools;
mod tiers;
mod utilization;

pub use self::bill::Bill;
pub use self::jobs::Jobs;
