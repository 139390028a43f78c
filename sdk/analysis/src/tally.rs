use std::collections::BTreeMap;

use candle_meter_record::{AggregatedDetail, Basis, DetailSums, Nanos, Number, Parts, Step};
use hdrhistogram::Histogram;

use crate::breakdown::{MeanStep, Totals};
use crate::coverage::Elapsed;
use crate::energy::{AccountId, Ledger};
use crate::rows::Layers;
use crate::{Quantiles, Series, Steps};

/// A summary follows this many of the program's own numbers. The run file has them all.
const MAX_SERIES: usize = 256;

/// Running figures over a set of steps, in memory that does not grow with their number.
#[derive(Default)]
pub(crate) struct Tally {
    warmup: Sums,
    steady: Sums,
    loss: Series,
    values: BTreeMap<String, Series>,
}

impl Tally {
    pub(crate) fn add(&mut self, step: &Step, ledger: &mut Ledger) {
        match step.warmup {
            true => self.warmup.add(step, ledger),
            false => self.steady.add(step, ledger),
        }
        if let Some(loss) = step.values.loss {
            extend(&mut self.loss, loss);
        }
        for (name, &value) in &step.values.named {
            if self.values.len() < MAX_SERIES || self.values.contains_key(name) {
                extend(self.values.entry(name.clone()).or_default(), value);
            }
        }
    }

    pub(crate) fn add_folded(&mut self, AggregatedDetail { sort, sums }: &AggregatedDetail) {
        match sort.warmup {
            true => self.warmup.detail += sums,
            false => self.steady.detail += sums,
        }
    }

    pub(crate) fn count(&self) -> u64 {
        self.warmup.steps + self.steady.steps
    }

    pub(crate) fn steps_per_s(&self) -> Option<f64> {
        let timed = self.timed();
        rate(timed.steps, timed.elapsed.time)
    }

    /// The steps that times and rates are taken from.
    fn timed(&self) -> &Sums {
        if self.steady.steps > 0 {
            &self.steady
        } else {
            &self.warmup
        }
    }

    pub(crate) fn summary(&self, layers: &Layers, ledger: &Ledger) -> Steps {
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
            }
        }
        if let Some(account) = timed.account
            && let Some(joules) = ledger.expected_j(account)
        {
            let (per_step, watts) = (
                joules / timed.steps as f64,
                joules / timed.elapsed.time.as_secs(),
            );
            let per = |rate: Option<f64>| rate.filter(|&rate| rate > 0.0).map(|rate| watts / rate);
            steps.joules_per_step = Some(per_step);
            steps.joules_per_sample = per(steps.samples_per_s);
            steps.joules_per_token = per(steps.tokens_per_s);
            ledger.share_step(account, timed.steps, &mut steps.layers);
        }
        steps
    }
}

fn extend(series: &mut Series, Number(value): Number) {
    series.first.get_or_insert(value);
    series.last = Some(value);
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
    account: Option<AccountId>,
}

impl Sums {
    fn add(&mut self, step: &Step, ledger: &mut Ledger) {
        let account = *self.account.get_or_insert_with(|| ledger.open());
        step.intervals()
            .for_each(|ran| ledger.charge(account, &step.phase, ran));
        let time = step.parts.total();
        self.steps += 1;
        self.parts += step.parts;
        if let Some(host) = step.host {
            *self.host.get_or_insert_default() += host;
        }
        self.data_basis = self.data_basis.max(step.basis_of_wait());
        self.elapsed.add_step(step);
        if self.times.is_none() {
            self.times = Histogram::new(3).ok();
        }
        if let Some(times) = &mut self.times {
            // It grows to fit, and refuses only a step of more than a century.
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

/// Samples or tokens, with the time of the steps that counted them.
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
