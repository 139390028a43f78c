//! Tests of the planner, mostly against an exhaustive search.

use candle_meter_analysis::plan::{Cap, Front};
use candle_meter_input::Error;
use candle_meter_record::{Footprint, Memory, Stage};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::chain::ChainRow;
use super::graph::Graph;
use super::*;

fn config() -> ProptestConfig {
    ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// The peak and the cost of every way to split the stages after `done`, straight from the model.
fn every_plan(rows: &[ChainRow], done: usize, resident: u64) -> Vec<(u64, f64)> {
    let mut plans: Vec<_> = (done + 1 == rows.len())
        .then_some((0, 0.0))
        .into_iter()
        .collect();
    for last in done + 1..rows.len() {
        let own = &rows[done + 1..=last];
        let saved: u64 = own.iter().map(|row| row.saved_bytes).sum();
        let pairs = rows[done..=last]
            .windows(2)
            .map(|pair| pair[0].out_bytes + pair[1].out_bytes);
        let peak = resident + saved + pairs.max().unwrap();
        let time = own.iter().map(|row| row.forward_us).sum();
        for (left, cost) in [(saved, 0.0), (rows[last].out_bytes, time)] {
            let rest = every_plan(rows, last, resident + left);
            plans.extend(
                rest.into_iter()
                    .map(|rest| (rest.0.max(peak), rest.1 + cost)),
            );
        }
    }
    plans
}

fn problem(graph: Value) -> Result<Problem, Error> {
    serde_json::from_value::<Graph>(graph)?.into_problem()
}

fn line(sizes: &[(u64, u64, bool)]) -> Value {
    let nodes = sizes.iter().map(
        |(bytes, flops, again)| json!({"bytes_out": bytes, "flops": flops, "recomputable": again}),
    );
    json!({"nodes": nodes.collect::<Vec<_>>(), "edges": (1..sizes.len()).map(|to| [to - 1, to]).collect::<Vec<_>>()})
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_chains_plan_is_that_of_an_exhaustive_search(
        sizes in prop::collection::vec((0..20_u32, 0..30_u64, 0..60_u64), 2..8),
        percent in 30.0..105.0,
    ) {
        let row = |&(us, out_bytes, saved_bytes): &(u32, _, _)| ChainRow { forward_us: us.into(), out_bytes, saved_bytes };
        let rows: Vec<_> = sizes.iter().map(row).collect();
        let (plan, all) = (Problem::from_chain(&rows).plan(Cap::Percent(percent)), every_plan(&rows, 0, rows[0].out_bytes));
        let fitting = all.iter().filter(|(peak, _)| *peak <= plan.mem_cap_bytes);
        prop_assert_eq!(plan.extra_us, fitting.map(|&(_, cost)| cost).reduce(f64::min));
        prop_assert_eq!(Some(plan.smallest_cap_bytes), all.iter().map(|&(peak, _)| peak).min());
        prop_assert_ne!(plan.solver_status, Status::Feasible);
        if let Some(figures) = plan.peak_bytes.zip(plan.extra_us) {
            let recomputed = plan.segments.iter().flat_map(|&[first, last]| &rows[first..=last]);
            prop_assert_eq!(recomputed.map(|row| row.forward_us).sum::<f64>(), figures.1);
            prop_assert!(all.contains(&figures) && figures.0 <= plan.mem_cap_bytes);
        }
    }

    #[test]
    fn a_graph_that_is_a_line_is_planned_as_its_chain(
        sizes in prop::collection::vec((1..30_u64, 0..20_u64, Just(true)), 2..12),
        percent in 30.0..105.0,
    ) {
        let row = |&(bytes, flops, _): &(u64, u64, _)| ChainRow { forward_us: flops as f64, out_bytes: bytes, saved_bytes: bytes };
        let chain = Problem::from_chain(&sizes.iter().map(row).collect::<Vec<_>>()).plan(Cap::Percent(percent));
        let graph = problem(line(&sizes)).unwrap().plan(Cap::Percent(percent));
        prop_assert_eq!((graph.objective_flops, graph.peak_bytes), (chain.extra_us, chain.peak_bytes));
    }

    #[test]
    fn no_segment_of_any_graph_has_a_node_that_must_not_be_recomputed(
        sizes in prop::collection::vec((0..30_u64, 0..20_u64, prop::bool::weighted(0.85)), 2..80),
        skips in prop::collection::vec((0..80_usize, 1..60_usize), 0..10),
    ) {
        let mut graph = line(&sizes);
        let skips = skips.iter().filter(|(from, by)| from + by < sizes.len());
        graph["edges"].as_array_mut().unwrap().extend(skips.map(|(from, by)| json!([from, from + by])));
        let problem = problem(graph).unwrap();
        let smallest = problem.plan(Cap::Bytes(0)).smallest_cap_bytes;
        let plan = problem.plan(Cap::Bytes(smallest));
        let recomputed: Vec<_> = plan.segments.iter().flat_map(|&[first, last]| &sizes[first..=last]).collect();
        prop_assert!(recomputed.iter().all(|node| node.2));
        prop_assert_eq!(plan.objective_flops, Some(recomputed.iter().map(|node| node.1).sum::<u64>() as f64));
        prop_assert_eq!(plan.peak_bytes, Some(smallest));
    }

    #[test]
    fn the_front_of_a_runs_blocks_is_that_of_an_exhaustive_search(
        sizes in prop::collection::vec([0..100_u64, 0..30, 0..80, 0..20, 1..9], 1..8),
    ) {
        let stage = |(index, &[saved_bytes, leftover_bytes, working_bytes, output_bytes, _]): (usize, &[u64; 5])| Stage {
            name: Some(index.to_string()),
            footprint: Footprint { saved_bytes, leftover_bytes, working_bytes, output_bytes, ..Footprint::default() },
            ..Stage::default()
        };
        let memory = Memory { stages: sizes.iter().enumerate().map(stage).collect(), ..Memory::default() };
        let index = |stage: &Stage| stage.name.as_ref().unwrap().parse::<usize>().unwrap();
        let front = Front::new(&memory, |stage| sizes[index(stage)][4] as f64);
        let all: Vec<_> = (0..1 << sizes.len()).map(|bits: u32| {
            let chosen = (0..sizes.len()).filter(|index| bits >> index & 1 == 1);
            (memory.peak_bytes(|stage| bits >> index(stage) & 1 == 1), chosen.map(|index| sizes[index][4]).sum::<u64>())
        }).collect();
        for &(cap, _) in &all {
            let least = all.iter().filter(|&&(peak, _)| peak <= cap).map(|&(_, cost)| cost as f64).reduce(f64::min);
            prop_assert_eq!(front.choices.iter().rfind(|choice| choice.variable_bytes <= cap).map(|choice| choice.cost), least);
        }
    }
}

#[test]
fn a_search_that_was_downsampled_is_not_called_optimal() {
    let mut random = fastrand::Rng::with_seed(1);
    let row = |_| ChainRow {
        forward_us: random.u32(1..1000).into(),
        out_bytes: random.u64(1..100),
        saved_bytes: random.u64(100..1000),
    };
    let problem = Problem::from_chain(&(0..40).map(row).collect::<Vec<_>>());
    let [rough, exact] =
        [5000, 50_000_000].map(|effort| problem.solve(9000, 9000, effort).unwrap());
    assert!(!rough.is_proven && exact.is_proven && rough.cost >= exact.cost);
}

#[test]
fn a_mask_that_every_block_reads_does_not_keep_a_graph_from_being_cut() {
    let mut graph = line(&[(100, 1, true); 200]);
    let reads = (10..200).step_by(10).map(|block| json!([1, block]));
    graph["edges"].as_array_mut().unwrap().extend(reads);
    let plan = problem(graph).unwrap().plan(Cap::Percent(25.0));
    assert_eq!(plan.solver_status, Status::Optimal);
}

#[test]
fn a_cycle_or_a_dangling_edge_is_refused_by_name() {
    let refusal = |edges: Value| {
        let nodes = ["in", "a", "b", "out"].map(|name| json!({"name": name, "bytes_out": 1}));
        problem(json!({"nodes": nodes, "edges": edges}))
            .err()
            .unwrap()
            .to_string()
    };
    let cycle = r#"it has a cycle: node 1 ("a") → node 2 ("b") → node 1 ("a")"#;
    assert_eq!(refusal(json!([[0, 1], [1, 2], [2, 1], [2, 3]])), cycle);
    assert!(refusal(json!([[3, 3]])).ends_with(r#"node 3 ("out") → node 3 ("out")"#));
    assert!(refusal(json!([[0, 1], [1, 9]])).contains("[1, 9] is dangling"));
}

#[test]
fn a_cap_is_read_as_people_type_it() {
    for (text, bytes) in [
        ("8GiB", 8 << 30),
        (" 1.5 gb", 1_500_000_000),
        ("60 %", 600),
        ("949157887", 949_157_887),
    ] {
        assert_eq!(text.parse::<Cap>().unwrap().bytes(1000), bytes);
    }
    for text in ["", "0.6", "-1GiB", "0%", "NaN%", "1,5GiB", "lots"] {
        assert!(text.parse::<Cap>().is_err(), "{text}");
    }
}

#[test]
fn a_downsampled_search_fits_the_smallest_cap_and_comes_near_the_optimum() {
    let mut random = fastrand::Rng::with_seed(0);
    let mut row = |_| ChainRow {
        forward_us: random.u32(50..5000).into(),
        out_bytes: random.u64(100..800),
        saved_bytes: random.u64(400..4000),
    };
    let problem = Problem::from_chain(&(0..120).map(&mut row).collect::<Vec<_>>());
    let plan = problem.plan(Cap::Percent(30.0));
    assert_eq!(plan.solver_status, Status::Optimal);
    let solve = |cap, effort| problem.solve(cap, plan.smallest_cap_bytes, effort);
    let downsampled = solve(plan.mem_cap_bytes, 1_000_000).unwrap();
    let ratio = downsampled.cost / plan.extra_us.unwrap();
    assert!(!downsampled.is_proven && ratio < 1.03, "{ratio}");
    assert!(solve(plan.smallest_cap_bytes, 0).is_some());
    assert!(solve(plan.smallest_cap_bytes - 1, usize::MAX / 2).is_none());
}
