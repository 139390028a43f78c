//! Running statistics of a set of steps, from which a summary's [`Steps`] is computed.

use std::collections::BTreeMap;

use candle_meter_record::{
    AggregatedDetail, Basis, DetailSums, Nanos, Number, Parts, Step, is_learning_rate,
};
use hdrhistogram::Histogram;

use super::mean_step::{MeanStep, Totals};
use crate::coverage::Elapsed;
use crate::energy::{BucketId, EnergyTracker};
use crate::layer_rows::Layers;
use crate::values::entry;
use crate::{Quantiles, Series, Steps, operator_rows};

/// Statistics of a set of steps, in memory that does not grow with their number.
#[derive(Default)]
pub(super) struct StepStats {
    warmup: Sums,
    steady: Sums,
    loss: Series,
    values: BTreeMap<String, Series>,
    peak_learning_rate: Option<f64>,
}

impl StepStats {
    pub(super) fn add(&mut self, step: &Step, energy: &mut EnergyTracker) {
        match step.warmup {
            true => self.warmup.add(step, energy),
            false => self.steady.add(step, energy),
        }
        if let Some(Number(loss)) = step.values.loss {
            self.loss.add(loss);
        }
        for (name, &Number(value)) in &step.values.named {
            if is_learning_rate(name) && value.is_finite() {
                self.peak_learning_rate = Some(self.peak_learning_rate.unwrap_or(value).max(value));
            }
            if let Some(series) = entry(&mut self.values, name) {
                series.add(value);
            }
        }
    }

    pub(super) fn add_aggregated(
        &mut self,
        AggregatedDetail { group: sort, sums }: &AggregatedDetail,
    ) {
        match sort.warmup {
            true => self.warmup.detail += sums,
            false => self.steady.detail += sums,
        }
    }

    pub(super) fn count(&self) -> u64 {
        self.warmup.steps + self.steady.steps
    }

    pub(super) fn steps_per_s(&self) -> Option<f64> {
        let timed = self.timed();
        rate(timed.steps, timed.elapsed.time)
    }

    /// The steps that times and rates are computed from: the warm-up only if there are no others.
    fn timed(&self) -> &Sums {
        if self.steady.steps > 0 {
            &self.steady
        } else {
            &self.warmup
        }
    }

    pub(super) fn summary(&self, layers: &Layers, energy: &EnergyTracker) -> Steps {
        let (warmup, steady, timed) = (&self.warmup, &self.steady, self.timed());
        let detail_is_warmup = steady.detail.steps == 0 && warmup.detail.steps > 0;
        let detail = &if detail_is_warmup { warmup } else { steady }.detail;
        let both = |a: &Count, b: &Count| {
            a.total
                .into_iter()
                .chain(b.total)
                .reduce(u64::saturating_add)
        };
        let mut steps = Steps {
            steps: self.count(),
            detailed_steps: warmup.detail.count().saturating_add(steady.detail.count()),
            warmup_steps: warmup.steps,
            detail_is_warmup,
            step_ms: timed.quantiles(),
            loss: self.loss,
            values: self.values.clone(),
            peak_learning_rate: self.peak_learning_rate,
            samples: both(&warmup.samples, &steady.samples),
            tokens: both(&warmup.tokens, &steady.tokens),
            steps_per_s: self.steps_per_s(),
            samples_per_s: timed.samples.rate(),
            tokens_per_s: timed.tokens.rate(),
            data_basis: timed.data_basis,
            ..Steps::default()
        };
        if timed.steps > 0 {
            let mean = MeanStep::new(&timed.totals(), detail);
            steps.breakdown_ms = mean.breakdown();
            steps.host_breakdown_ms = mean.host_breakdown();
            if detail.steps > 0 {
                steps.layers = mean.rows(layers, detail);
                steps.operators =
                    operator_rows::add_to(&mut steps.layers, layers, &detail.operators);
            }
        }
        if let Some(bucket) = timed.bucket
            && let Some(joules) = energy.expected_j(bucket)
        {
            let per_step = joules / timed.steps as f64;
            let watts = joules / timed.elapsed.time.as_secs();
            let per = |rate: Option<f64>| rate.filter(|&rate| rate > 0.0).map(|rate| watts / rate);
            steps.joules_per_step = Some(per_step);
            steps.joules_per_sample = per(steps.samples_per_s);
            steps.joules_per_token = per(steps.tokens_per_s);
            energy.share_step(bucket, timed.steps, &mut steps.layers);
        }
        steps
    }
}

fn rate(count: u64, time: Nanos) -> Option<f64> {
    (time > Nanos::ZERO).then(|| count as f64 / time.as_secs())
}

#[derive(Default)]
struct Sums {
    steps: u64,
    parts: Parts,
    host: Option<Parts>,
    data_basis: Basis,
    elapsed: Elapsed,
    times: Option<Histogram<u64>>,
    samples: Count,
    tokens: Count,
    detail: DetailSums,
    bucket: Option<BucketId>,
}

impl Sums {
    fn add(&mut self, step: &Step, energy: &mut EnergyTracker) {
        let bucket = *self.bucket.get_or_insert_with(|| energy.new_bucket());
        for interval in step.intervals() {
            energy.add_interval(bucket, &step.phase, interval);
        }
        let time = step.parts.total();
        self.steps += 1;
        self.parts += step.parts;
        if let Some(host) = step.host {
            *self.host.get_or_insert_default() += host;
        }
        self.data_basis = self.data_basis.max(step.data_wait_basis());
        self.elapsed.add_step(step);
        if self.times.is_none() {
            self.times = Histogram::new(3).ok();
        }
        if let Some(times) = &mut self.times {
            // The histogram grows to fit, and refuses only a step of more than a century.
            let _ = times.record(time.0);
        }
        self.samples.add(step.values.samples, step);
        self.tokens.add(step.values.tokens, step);
        self.detail.add(step);
    }

    fn totals(&self) -> Totals<'_> {
        Totals {
            steps: self.steps,
            parts: self.parts,
            host: self.host,
            detail: &self.detail,
        }
    }

    fn quantiles(&self) -> Quantiles {
        let Some(times) = &self.times else {
            return Quantiles::default();
        };
        let at = |quantile| Nanos(times.median_equivalent(times.value_at_quantile(quantile)));
        Quantiles {
            median: Some(at(0.5).as_millis()),
            p95: Some(at(0.95).as_millis()),
            mean: Some(self.parts.total().as_millis() / self.steps as f64),
        }
    }
}

/// A count of samples or tokens, with the time of the steps that reported one.
#[derive(Default)]
struct Count {
    total: Option<u64>,
    elapsed: Elapsed,
}

impl Count {
    fn add(&mut self, count: Option<u64>, step: &Step) {
        if let Some(count) = count {
            self.total = Some(count.saturating_add(self.total.unwrap_or(0)));
            self.elapsed.add_step(step);
        }
    }

    fn rate(&self) -> Option<f64> {
        rate(self.total?, self.elapsed.time)
    }
}
