//! A function for each reader.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::sync::LazyLock;

use candle_meter_analysis::page;
use candle_meter_analysis::plan::Cap;
use candle_meter_codecarbon as codecarbon;
use candle_meter_codecarbon::{Config, Row};
use candle_meter_energy::{GridChoice, Setting};
use candle_meter_formats::vertex::Jobs;
use candle_meter_formats::{optimum, perfetto, tables};
use candle_meter_predict::{
    Framework, Network, Plan, PredictionRequest, Predictor, Prior, Problem, Search, Table,
    TimeModels,
};
use candle_meter_prices::{PriceSettings, Prices};
use candle_meter_report::listing::Listing;
use candle_meter_report::{CostReport, StoredRun, compare, compare_for_json, html, listing_html};
use candle_meter_trials::Trial;
use candle_meter_trials::gate::{self, Baseline, Rules, formats};
use serde::Serialize;

use crate::{Outcome, in_project};

const CAP: Cap = Cap::Percent(70.0);
const STARTED: &str = "2026-03-01T14:30Z";
const RUN: &str = "tests/released/0.1/every-record.jsonl";

static STORED: LazyLock<StoredRun> =
    LazyLock::new(|| StoredRun::open(&in_project(RUN)).expect("the seed is a run"));
static TRIAL: LazyLock<Trial> =
    LazyLock::new(|| Trial::read(&in_project(RUN)).expect("the seed is a trial"));
static PRICES: LazyLock<Prices> = LazyLock::new(Prices::default);

#[track_caller]
fn show(text: impl Display) {
    let text = text.to_string();
    let drives_a_terminal = |c: char| (c.is_control() && c != '\n') || c == '\u{202e}';
    assert!(!text.contains(drives_a_terminal), "{text:?}");
}

#[track_caller]
fn show_both(answer: &(impl Display + Serialize)) {
    show(answer);
    serde_json::to_string(answer).expect("it is JSON");
}

#[track_caller]
fn show_markup(text: String) {
    assert!(!text.contains("<img"), "{text:?}");
    show(text);
}

fn ask(predictor: &Predictor, question: PredictionRequest) -> Outcome {
    let mut time_models = TimeModels::new(predictor, Prior::built_in());
    show_both(&question.answer(&mut time_models, None)?);
    Ok(())
}

fn on(device: &str) -> PredictionRequest {
    PredictionRequest {
        device: Some(device.to_owned()),
        batch: Some(4),
        steps: Some(100),
        ..PredictionRequest::default()
    }
}

fn judge(trial: &Trial, baseline: Option<&Baseline>, rules: &Rules) -> Outcome {
    let outcome = gate::check(trial, baseline, rules)?;
    show(formats::text(&outcome));
    show_markup(formats::markdown(&outcome));
    show_markup(formats::junit(&outcome));
    Ok(())
}

pub(crate) fn run(path: &Path) -> Outcome {
    let runs = [StoredRun::open(path)?];
    let (run, summary) = (&runs[0], runs[0].summary());
    show_both(&summary);
    show_markup(page(&summary).markdown());
    show(compare([&summary, &STORED.summary()]));
    serde_json::to_writer(io::sink(), &compare_for_json([&STORED.summary(), &summary]))?;
    assert!(!html(&runs).contains("<img"));
    let listing = Listing::of(&runs);
    show(listing.page());
    show_markup(listing.page().markdown());
    assert!(!listing_html(&listing, &[]).contains("<img"));
    perfetto::write(&runs, &mut io::sink())?;
    tables::steps(&runs, &mut io::sink())?;
    tables::layers(&runs, &mut io::sink())?;
    tables::operators(&runs, &mut io::sink())?;
    tables::shapes(&runs, &mut io::sink())?;
    optimum::table(
        &summary.inference.iter().collect::<Vec<_>>(),
        &mut io::sink(),
    )?;
    codecarbon::table(&[Row::new(&run.first().run, &summary)])?;
    if let Some(tariff) = &run.first().run.tariff {
        let mut study = CostReport::default();
        study.add(run, tariff);
        show_both(&study);
    }

    // A sound run may lack what any of the rest needs.
    if let Ok(plan) = Plan::for_run(run.first(), CAP, Some(32), None) {
        show_both(&plan);
    }
    let mut predictor = Predictor::default();
    if predictor.learn_run(run).is_ok() {
        drop([PredictionRequest::default(), on("T4")].map(|question| ask(&predictor, question)));
    }
    if let Ok(trial) = Trial::read(path) {
        drop(judge(
            &trial,
            Some(&Baseline::of(&TRIAL)?),
            &Rules::default(),
        ));
    }
    Ok(())
}

fn of_model(model: Network, device: &str) -> PredictionRequest {
    PredictionRequest {
        model: Some(model),
        seq: Some(16),
        ..on(device)
    }
}

pub(crate) fn model(path: &Path) -> Outcome {
    let (model, predictor) = (Network::read(path)?, Predictor::default());
    let of_images = PredictionRequest {
        seq: None,
        ..of_model(model.clone(), "T4")
    };
    ask(&predictor, of_images).or_else(|_| ask(&predictor, of_model(model, "T4")))
}

pub(crate) fn table(path: &Path) -> Outcome {
    let mut predictor = Predictor::default();
    let table = Table::read(path, &predictor.gpus, Framework::Pytorch)?;
    predictor.learn_timings(&table.timings()?);
    let predictions = table.predict(&mut TimeModels::new(&predictor, Prior::built_in()))?;
    table.to_json(&predictions);
    Ok(table.write_csv(&predictions, &mut io::sink())?)
}

fn described() -> Result<Network, candle_meter_input::Error> {
    Network::read(&in_project("tests/readers/seeds/config.json"))
}

pub(crate) fn gpus(path: &Path) -> Outcome {
    let mut predictor = Predictor::default();
    predictor.gpus.add_file(path)?;
    let name = predictor.gpus.all().next().map(|gpu| gpu.name.clone());
    ask(
        &predictor,
        of_model(described()?, &name.unwrap_or_default()),
    )
}

pub(crate) fn predictor(path: &Path) -> Outcome {
    let mut predictor = Predictor::open(path)?;
    ask(&predictor, PredictionRequest::default())?;
    ask(&predictor, of_model(described()?, "L4"))?;
    ask(&predictor, on("Home"))?;
    Ok(predictor.learn_run(&STORED)?)
}

pub(crate) fn prices(path: &Path) -> Outcome {
    let prices = Prices::with_files(&[path.into()], |_| {})?;
    for machine in [
        "lab:box",
        "gcp:n1-standard-4+1xT4",
        "vertex:n1-standard-4+1xT4",
    ] {
        let terms = PriceSettings {
            machine: Some(machine.into()),
            ..PriceSettings::default()
        };
        if let Ok(Some(tariff)) = terms.tariff(&prices, None) {
            let mut study = CostReport::default();
            study.add(&STORED, &tariff);
            show_both(&study);
        }
    }
    let search = Search {
        question: PredictionRequest {
            device: None,
            ..of_model(described()?, "")
        },
        gpus: vec!["T4".into()],
        regions: vec!["us-central1".into()],
        ..Search::default()
    };
    let predictor = Predictor::default();
    let mut time_models = TimeModels::new(&predictor, Prior::built_in());
    show_both(&search.rank(&prices, &mut time_models, &[], |_| None)?);
    Ok(())
}

pub(crate) fn jobs(path: &Path) -> Outcome {
    let mut jobs = Jobs::read(&[path.into()])?;
    jobs.add_run(&STORED);
    show_both(&jobs.bill(&PRICES, None, Some(STARTED.parse()?)));
    Ok(())
}

pub(crate) fn chain(path: &Path) -> Outcome {
    show_both(&Problem::read_chain(path, None)?.plan(CAP));
    Ok(())
}

pub(crate) fn graph(path: &Path) -> Outcome {
    show_both(&Problem::read_graph(path)?.plan(CAP));
    Ok(())
}

pub(crate) fn plan(path: &Path) -> Outcome {
    Ok(candle_meter_analysis::plan::kept_blocks(path).map(drop)?)
}

pub(crate) fn intensities(path: &Path) -> Outcome {
    let choice = GridChoice {
        intensity: Some(Setting::new("intensity", path.display())),
        ..GridChoice::default()
    };
    Ok(choice.resolve(STARTED.parse()?, None).map(drop)?)
}

pub(crate) fn emissions(path: &Path) -> Outcome {
    let row = Row::new(&STORED.first().run, &STORED.summary());
    Ok(codecarbon::append(path, &[row]).map(drop)?)
}

pub(crate) fn codecarbon(path: &Path) -> Outcome {
    match Config::read(path.parent().map(Path::to_owned), []).problems() {
        [] => Ok(()),
        problems => Err(problems.join("; ").into()),
    }
}

pub(crate) fn baseline(path: &Path) -> Outcome {
    judge(&TRIAL, Some(&Baseline::read(path)?), &Rules::default())
}

pub(crate) fn rules(path: &Path) -> Outcome {
    judge(&TRIAL, None, &Rules::read(path)?)
}
