//! A graph of nodes and edges, cut into a chain.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::path::Path;

use candle_meter_input::{Error, excerpt, in_file, invalid, read_file, require};
use candle_meter_prices::Whole;
use serde::Deserialize;

use super::stages::{Problem, Stage};

const MAX_MIB: u64 = 64;
const MAX_NODES: usize = 100_000;
const MAX_BYTES: f64 = 1e13;
/// A stage is cut further if it has more nodes than both of these allow.
const LONG_STAGE_NODES: usize = 32;
const LONG_STAGE_SHARE: usize = 16;

#[derive(Deserialize)]
pub(super) struct Graph {
    nodes: Vec<Node>,
    edges: Vec<[Whole; 2]>,
}

#[derive(Deserialize)]
struct Node {
    name: Option<String>,
    idx: Option<Whole>,
    bytes_out: Option<f64>,
    flops: Option<f64>,
    recomputable: Option<bool>,
}

/// The nodes that have inputs, in an order in which they can run.
struct Schedule<'a> {
    nodes: &'a [Node],
    order: Vec<usize>,
    /// By place in that order: the last place that needs its result.
    last_use: Vec<usize>,
}

impl Problem {
    /// Reads a graph.
    pub fn read_graph(path: &Path) -> Result<Self, Error> {
        in_file(path, || {
            serde_json::from_str::<Graph>(&read_file(path, MAX_MIB)?)?.into_problem()
        })
    }
}

impl Node {
    fn bytes(&self) -> u64 {
        self.bytes_out.unwrap_or(0.0) as u64
    }

    fn is_recomputable(&self) -> bool {
        self.recomputable != Some(false)
    }

    fn label(&self) -> String {
        let name = self
            .name
            .as_ref()
            .map(|name| format!(" ({:?})", excerpt(name)));
        format!(
            "node {}{}",
            self.idx.unwrap_or_default().0,
            name.unwrap_or_default()
        )
    }
}

impl Graph {
    pub(super) fn into_problem(mut self) -> Result<Problem, Error> {
        self.number()?;
        let inputs = self.inputs()?;
        let schedule = Schedule::new(&self.nodes, &inputs)?;
        let has_flops = self.nodes.iter().any(|it| it.flops.is_some());
        require!(has_flops || self.nodes.is_empty(), "no node has flops");
        let is_source = |node: &usize| inputs[*node].is_empty();
        let bytes = |node: usize| self.nodes[node].bytes();
        let mut stages = schedule.stages();
        if let Some(first) = stages.first_mut() {
            let read: BTreeSet<_> = first
                .nodes
                .iter()
                .flat_map(|&node| &inputs[node])
                .copied()
                .collect();
            first.pair_bytes += read
                .into_iter()
                .filter(is_source)
                .map(bytes)
                .max()
                .unwrap_or(0);
        }
        let problem = Problem {
            input_bytes: (0..inputs.len()).filter(is_source).map(bytes).sum(),
            stages,
            counts_flops: true,
            nodes: self.nodes.len(),
        };
        problem.checked()
    }

    /// Puts each node at its `idx`.
    fn number(&mut self) -> Result<(), Error> {
        let count = self.nodes.len();
        require!(
            count <= MAX_NODES,
            "it has {count} nodes, and the limit is {MAX_NODES}"
        );
        for (place, node) in self.nodes.iter_mut().enumerate() {
            node.idx.get_or_insert(Whole(place as i64));
            let fits =
                |figure: Option<f64>, most| figure.is_none_or(|it| (0.0..=most).contains(&it));
            require!(
                fits(node.bytes_out, MAX_BYTES),
                "{} must have a bytes_out from 0 to 1e13",
                node.label()
            );
            require!(
                fits(node.flops, 1e30),
                "{} must have flops from 0 to 1e30",
                node.label()
            );
        }
        require!(
            count == 0 || self.nodes.iter().any(|it| it.bytes_out.is_some()),
            "no node has a bytes_out"
        );
        self.nodes.sort_by_key(|node| node.idx);
        match self
            .nodes
            .iter()
            .zip(0..)
            .find(|(node, place)| node.idx != Some(Whole(*place)))
        {
            Some((node, place)) => Err(invalid!(
                "{} should have the idx {place}: they must count from 0, each once",
                node.label()
            )),
            None => Ok(()),
        }
    }

    fn inputs(&self) -> Result<Vec<Vec<usize>>, Error> {
        let mut inputs = vec![Vec::new(); self.nodes.len()];
        for edge in self.edges.iter().map(|ends| ends.map(|end| end.0)) {
            let known = |end: i64| {
                let index = usize::try_from(end)
                    .ok()
                    .filter(|&index| index < self.nodes.len());
                index.ok_or_else(|| {
                    invalid!("the edge {edge:?} is dangling, as there is no node {end}")
                })
            };
            let (from, to) = (known(edge[0])?, known(edge[1])?);
            inputs[to].push(from);
        }
        Ok(inputs)
    }
}

impl<'a> Schedule<'a> {
    /// As near to the file's order as the edges allow.
    fn new(nodes: &'a [Node], inputs: &[Vec<usize>]) -> Result<Self, Error> {
        let (mut users, mut missing) = (
            vec![Vec::new(); nodes.len()],
            inputs.iter().map(Vec::len).collect::<Vec<_>>(),
        );
        for (node, inputs) in inputs.iter().enumerate() {
            inputs.iter().for_each(|&input| users[input].push(node));
        }
        // Those with no inputs go first, so that none holds another back.
        let turn = |node: usize| (!inputs[node].is_empty(), node);
        let mut ready: BTreeSet<_> = (0..nodes.len())
            .filter(|&node| missing[node] == 0)
            .map(turn)
            .collect();
        let (mut order, mut places) = (Vec::new(), vec![0; nodes.len()]);
        while let Some((has_inputs, node)) = ready.pop_first() {
            places[node] = order.len();
            order.extend(has_inputs.then_some(node));
            for &user in &users[node] {
                missing[user] -= 1;
                ready.extend((missing[user] == 0).then(|| turn(user)));
            }
        }
        if let Some(stuck) = missing.iter().position(|&count| count > 0) {
            return Err(invalid!(
                "it has a cycle: {}",
                cycle(nodes, inputs, &missing, stuck)
            ));
        }
        let last_use = order.iter().enumerate().map(|(place, &node)| {
            // The last result is needed after the end.
            let own = if place + 1 == order.len() {
                order.len()
            } else {
                place
            };
            users[node]
                .iter()
                .map(|&user| places[user])
                .fold(own, usize::max)
        });
        Ok(Self {
            last_use: last_use.collect(),
            nodes,
            order,
        })
    }

    fn node(&self, place: usize) -> &Node {
        &self.nodes[self.order[place]]
    }

    /// The sum of `weight` over the results that are live just before each place, and at the end.
    fn live(&self, weight: impl Fn(&Node) -> u64) -> Vec<u64> {
        let (mut live, mut dying) = (vec![0], vec![0; self.order.len() + 1]);
        for (place, &last) in self.last_use.iter().enumerate() {
            dying[last] += weight(self.node(place));
            live.push(live[place] + weight(self.node(place)) - dying[place]);
        }
        live
    }

    /// Cuts wherever one tensor is live, and around each node that must not be recomputed. A stage
    /// that is still long, as under a mask that every block reads, is cut wherever fewest are.
    fn cuts(&self) -> Vec<usize> {
        let (count, live) = (
            self.order.len(),
            self.live(|node| u64::from(node.bytes() > 0)),
        );
        let is_cut = |&place: &usize| {
            live[place] <= 1
                || !self.node(place - 1).is_recomputable()
                || !self.node(place).is_recomputable()
        };
        let mut cuts: BTreeSet<_> = (1..count).filter(is_cut).chain([0, count]).collect();
        let longest = LONG_STAGE_NODES.max(count / LONG_STAGE_SHARE);
        // Each round takes the next higher number of live tensors, so this many are plenty.
        for _ in 0..64 {
            let pairs = cuts.iter().zip(cuts.iter().skip(1));
            let long = pairs.filter(|(start, end)| *end - *start > longest);
            for inside in long.map(|(start, &end)| start + 1..end).collect::<Vec<_>>() {
                let fewest = live[inside.clone()].iter().min();
                cuts.extend(inside.filter(|&place| Some(&live[place]) == fewest));
            }
        }
        cuts.into_iter().collect()
    }

    fn stages(&self) -> Vec<Stage> {
        let (cuts, live_bytes) = (self.cuts(), self.live(Node::bytes));
        let stage_at = |place: usize| cuts.partition_point(|&cut| cut <= place) - 1;
        let stage = |places: Range<usize>| {
            let nodes = || places.clone().map(|place| self.node(place));
            let leaving = places
                .clone()
                .filter(|&place| self.last_use[place] >= places.end);
            Stage {
                cost: nodes()
                    .filter_map(|node| node.flops)
                    .fold(0.0, |sum, flops| sum + flops),
                saved_bytes: nodes().map(Node::bytes).sum(),
                pair_bytes: live_bytes[places.start] + live_bytes[places.end],
                outputs: leaving
                    .map(|place| (stage_at(self.last_use[place]), self.node(place).bytes()))
                    .collect(),
                is_recomputable: nodes().all(Node::is_recomputable),
                nodes: self.order[places.clone()].to_vec(),
            }
        };
        cuts.windows(2)
            .map(|pair| stage(pair[0]..pair[1]))
            .collect()
    }
}

/// Every node that is `stuck` has an input that is too, so following those must come round.
fn cycle(nodes: &[Node], inputs: &[Vec<usize>], missing: &[usize], mut stuck: usize) -> String {
    const MOST_SHOWN: usize = 8;
    let (mut trail, mut seen) = (Vec::new(), HashMap::new());
    while *seen.entry(stuck).or_insert(trail.len()) == trail.len() {
        trail.push(stuck);
        stuck = inputs[stuck]
            .iter()
            .copied()
            .find(|&input| missing[input] > 0)
            .unwrap_or(stuck);
    }
    let round = std::iter::once(&stuck).chain(trail[seen[&stuck]..].iter().rev());
    let more = if trail.len() - seen[&stuck] >= MOST_SHOWN {
        " → …"
    } else {
        ""
    };
    round
        .take(MOST_SHOWN)
        .map(|&node| nodes[node].label())
        .collect::<Vec<_>>()
        .join(" → ")
        + more
}
