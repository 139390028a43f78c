//! Measures the regret of `choose` on timed steps: how much more the chosen machine costs than the
//! one that is truly cheapest. Each GPU is ranked with a prior that was fitted without it. Run it
//! with `cargo run --release -p candle-meter-predict --example regret -- FILE...`.

use std::collections::BTreeMap;
use std::io::Write;

use candle_meter_input::Error;
use candle_meter_predict::{
    Framework, Pass, PredictionRequest, Predictor, Prior, Search, Subject, Table, TimeModels,
    Timing,
};
use candle_meter_prices::Prices;

/// For each measured GPU, by the start of its name: its machine on Google's cloud, and the cheapest
/// anywhere that has it alone, on demand.
const MACHINES: [(&str, [&str; 2]); 7] = [
    ("L4", ["gcp:g2-standard-8", "gcp:g2-standard-4"]),
    ("P4", ["gcp:n1-standard-8+P4", "gcp:n1-highmem-2+P4"]),
    ("P100", ["gcp:n1-standard-8+P100", "gcp:n1-highmem-2+P100"]),
    ("T4", ["gcp:n1-standard-8+T4", "aws:g5g.xlarge"]),
    ("V100", ["gcp:n1-standard-8+V100", "gcp:n1-highmem-2+V100"]),
    (
        "A100-PCIE-80",
        ["gcp:a2-ultragpu-1g", "azure:Standard_NC24ads_A100_v4"],
    ),
    ("A100", ["gcp:a2-highgpu-1g", "gcp:a2-highgpu-1g"]),
];

fn main() -> Result<(), Error> {
    let mut timings = Vec::new();
    for path in std::env::args_os().skip(1) {
        timings.extend(
            Table::read(path.as_ref(), &Default::default(), Framework::Pytorch)?.timings()?,
        );
    }
    // For each list of prices and each step: every GPU's predicted and true cost, its name, and whether it is suspect.
    let (mut priors, mut costs) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for timing in timings
        .iter()
        .filter(|timing| matches!(timing.case.subject, Subject::Step(..)))
    {
        let gpu = &timing.case.device;
        let Some((_, machines)) = MACHINES.iter().find(|(name, _)| gpu.name.starts_with(name))
        else {
            println!("SKIPPED, as no machine has it: {}", gpu.name);
            continue;
        };
        if !priors.contains_key(&gpu.name) {
            let mut others = Predictor::default();
            others.learn_timings(
                timings
                    .iter()
                    .filter(|other| !other.case.device.has_same_speed(gpu)),
            );
            priors.insert(gpu.name.clone(), Prior::fit(&others)?);
        }
        for (list, machine) in machines.iter().enumerate() {
            let [predicted, truth] = cost(timing, machine, &priors[&gpu.name])?;
            let step = format!("{:?}", timing.case.subject);
            costs.entry((list, step)).or_default().push((
                predicted,
                truth,
                &gpu.name,
                timing.is_suspect,
            ));
        }
    }
    for (list, with_suspects) in [(0, true), (1, true), (0, false), (1, false)] {
        let mut regrets = Vec::new();
        for (_, gpus) in costs.iter().filter(|((own, _), _)| *own == list) {
            let gpus: Vec<_> = gpus.iter().filter(|gpu| with_suspects || !gpu.3).collect();
            if gpus.len() < 2 {
                continue;
            }
            let chosen = gpus
                .iter()
                .min_by(|a, b| a.0.total_cmp(&b.0))
                .unwrap_or(&gpus[0]);
            let cheapest = gpus
                .iter()
                .min_by(|a, b| a.1.total_cmp(&b.1))
                .unwrap_or(&gpus[0]);
            let regret = 100.0 * (chosen.1 / cheapest.1 - 1.0);
            println!(
                "of {} GPUs, chose {:<13} for {:<13} {regret:5.1}% more",
                gpus.len(),
                chosen.2,
                cheapest.2
            );
            regrets.push(regret);
        }
        let (mean, worst) = (
            regrets.iter().sum::<f64>() / regrets.len() as f64,
            regrets.iter().copied().fold(0.0, f64::max),
        );
        println!(
            "Prices {}, {} suspect timings: {} steps, {mean:.1}% more on average and {worst:.1}% at worst\n",
            list + 1,
            if with_suspects { "with" } else { "without" },
            regrets.len()
        );
    }
    Ok(())
}

/// The predicted and the true cost of one step. The predicted one is infinite if the GPU is left
/// out.
fn cost(timing: &Timing, machine: &str, prior: &Prior) -> Result<[f64; 2], Error> {
    let Subject::Step(model, workload) = timing.case.subject else {
        return Err(Error::Invalid(
            "the timing is not of a whole step".to_owned(),
        ));
    };
    let (prices, mut list) = (Prices::default(), tempfile::NamedTempFile::new()?);
    let usd = prices
        .quote(&prices.find(machine, None, false)?)?
        .usd_per_hour();
    write!(
        list,
        "machine,gpu,price\nmeasured,{},{usd}",
        timing.case.device.name
    )?;
    let prices = Prices::with_files(&[list.path().into()], |_| {})?;
    let request = PredictionRequest {
        model: Some(model.into()),
        batch: Some(workload.batch as u64),
        seq: Some(workload.seq as u64),
        dtype: Some(workload.dtype),
        framework: Some(workload.framework),
        optimizer: Some(workload.optimizer),
        is_forward_only: workload.pass == Pass::Forward,
        steps: Some(1),
        ..PredictionRequest::default()
    };
    let search = Search {
        question: request,
        providers: vec!["own".to_owned()],
        ..Search::default()
    };
    let ranking = search.rank(
        &prices,
        &mut TimeModels::new(&Predictor::default(), prior),
        &[],
        |_| None,
    )?;
    for group in &ranking.left_out {
        println!(
            "{} is left out, as {}",
            timing.case.device.name, group.reason
        );
    }
    Ok([
        ranking
            .shapes
            .first()
            .map_or(f64::INFINITY, |best| best.cost_usd.value),
        timing.ms / 3.6e6 * usd,
    ])
}
