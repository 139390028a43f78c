//! Fits a prior to timings. Each spread comes from predictions that were made without their card.

use std::collections::BTreeMap;

use candle_meter_analysis::least_squares::{add_scaled, dot};
use candle_meter_analysis::{Dtype, spread};
use candle_meter_input::Error;

use super::{Card, Curve, Prior};
use crate::fit::{Fit, Point, median};
use crate::operator::Kernel;
use crate::predictor::Measured;
use crate::timer::Timer;
use crate::{Family, Predictor, Subject, Transformer};

type Timings = BTreeMap<(Family, Dtype), Vec<(Point, f64)>>;

impl Prior {
    /// A prior from all that `predictor` has learnt from tables.
    pub fn fit(predictor: &Predictor) -> Result<Self, Error> {
        let measured: Vec<_> = predictor
            .measured()
            .iter()
            .filter(|it| !it.device.is_cpu())
            .collect();
        let timings: Vec<_> = measured.iter().map(|it| by_family(it)).collect();
        // A second round, so that a term which one card's shapes never showed has the others' weight.
        let mut prior = Self::default();
        for _ in 0..2 {
            let cards = measured
                .iter()
                .zip(&timings)
                .filter(|(_, timings)| !timings.is_empty());
            prior.cards = cards
                .map(|(measured, timings)| prior.fit_card(measured, timings))
                .collect();
        }
        prior.find_operator_spreads(&measured)?;
        prior.find_step_figures(&measured)?;
        Ok(prior)
    }

    fn fit_card(&self, measured: &Measured, timings: &Timings) -> Card {
        let curve = |(&(family, dtype), timings): (&(Family, Dtype), &Vec<(Point, f64)>)| {
            let mut start = vec![0.0; timings[0].0.terms.len()];
            start[..2].fill(1e-3);
            for (_, curve) in self.curves(measured.framework, family, dtype) {
                add_scaled(&mut start, &curve.weights, 1.0);
            }
            let weights = Fit::new(&timings.iter().collect::<Vec<_>>(), &start).weights;
            let weights: Vec<_> = weights.into_iter().map(rounded).collect();
            let errors = timings
                .iter()
                .map(|(point, ms)| (ms / dot(&weights, &point.terms)).ln());
            Curve {
                family,
                dtype,
                spread: spread(errors).map(rounded),
                unseen_spread: None,
                weights,
            }
        };
        Card {
            device: measured.device.clone(),
            framework: measured.framework,
            step_scale: 1.0,
            curves: timings.iter().map(curve).collect(),
        }
    }

    fn without(&self, measured: &Measured) -> Self {
        let mut prior = self.clone();
        prior
            .cards
            .retain(|card| !card.device.is_twin_of(&measured.device));
        prior
    }

    fn find_operator_spreads(&mut self, measured: &[&Measured]) -> Result<(), Error> {
        let mut errors = BTreeMap::<_, Vec<f64>>::new();
        for measured in measured {
            let others = self.without(measured);
            let mut timer = Timer::new(&others, &measured.device, measured.framework, None)?;
            for (operator, ms) in measured.operators() {
                let key = (measured.framework, operator.family, operator.dtype);
                // With one card, nothing can be predicted without it.
                if let Ok(predicted) = timer.operator(operator) {
                    errors
                        .entry(key)
                        .or_default()
                        .push((ms / predicted.value).ln());
                }
            }
        }
        for card in &mut self.cards {
            for curve in &mut card.curves {
                let errors = errors.get(&(card.framework, curve.family, curve.dtype));
                curve.unseen_spread = spread(errors.into_iter().flatten().copied()).map(rounded);
            }
        }
        Ok(())
    }

    fn find_step_figures(&mut self, measured: &[&Measured]) -> Result<(), Error> {
        let (mut unseen, mut known, mut learnt) = (Vec::new(), [vec![], vec![]], [vec![], vec![]]);
        for measured in measured {
            let errors_with = |prior: &Self| {
                let mut timer = Timer::new(prior, &measured.device, measured.framework, None)?;
                let mut errors = Vec::new();
                for (subject, ms) in &measured.timings {
                    if let Subject::Step(model, _) = subject {
                        errors.push((*model, (ms / timer.predict(subject)?.value).ln()));
                    }
                }
                Ok::<_, Error>(errors)
            };
            let without_it = errors_with(&self.without(measured)).unwrap_or_default();
            let (with_it, class) = (
                errors_with(self)?,
                usize::from(measured.device.is_low_power()),
            );
            known[class].push(against_other_models(&with_it));
            learnt[class].push(against_other_models(&without_it));
            unseen.push(without_it.iter().map(|(_, error)| *error).collect());
            let is_its_own = |card: &&mut Card| {
                card.device == measured.device && card.framework == measured.framework
            };
            if let Some(card) = self.cards.iter_mut().find(is_its_own) {
                card.step_scale = rounded(median(with_it.iter().map(|(_, error)| *error)).exp());
            }
        }
        self.unseen_step_spread = spread_over_cards(unseen);
        [self.known_step_spread, self.learnt_step_spread] =
            [known, learnt].map(|classes| classes.map(spread_over_cards));
        Ok(())
    }
}

fn by_family(measured: &Measured) -> Timings {
    let mut timings = Timings::new();
    for (operator, ms) in measured.operators() {
        let point = Kernel(operator, &measured.device).point();
        timings
            .entry((operator.family, operator.dtype))
            .or_default()
            .push((point, ms));
    }
    timings
}

/// Each error, less the median of those of the other models.
fn against_other_models(errors: &[(Transformer, f64)]) -> Vec<f64> {
    errors
        .iter()
        .map(|(model, error)| {
            let others = errors
                .iter()
                .filter(|(other, _)| !other.has_the_blocks_of(model));
            error - median(others.map(|(_, error)| *error))
        })
        .collect()
}

/// One card's errors are much alike, so the next card may lie outside those of a few.
fn spread_over_cards(cards: Vec<Vec<f64>>) -> Option<f64> {
    let count = cards.iter().filter(|errors| !errors.is_empty()).count() as f64;
    let errors = cards.concat();
    let worst = errors.iter().map(|error| error.abs()).reduce(f64::max);
    spread(errors)
        .or(worst)
        .map(|spread| rounded(spread * (1.0 + 1.0 / count).sqrt()))
}

/// So that the same timings give the same file on any machine.
fn rounded(figure: f64) -> f64 {
    (figure * 1e4).round() / 1e4
}
