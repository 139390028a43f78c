//! A run file may hold any graph, also one that candle could not have made.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::{DtypeChange, Memory, MemoryResizer, Pass, Stage};

fn sizes() -> impl Strategy<Value = usize> {
    prop_oneof![4 => 0..5_usize, 1 => Just(usize::MAX)]
}

/// One of each kind that the table treats in its own way.
fn operators() -> impl Strategy<Value = Operator> {
    use Operator::*;
    (sizes(), sizes(), sizes()).prop_flat_map(|(dim, start, stride)| {
        let settings = Convolution {
            padding: dim,
            stride,
            dilation: start,
        };
        let kernel = [dim, start];
        select(vec![
            Variable,
            Mul,
            Affine,
            WhereCond,
            Sum,
            Max,
            Matmul,
            Conv1d(settings),
            Conv2d(settings),
            ConvTranspose1d(settings),
            ConvTranspose2d(settings),
            AvgPool2d { kernel },
            MaxPool2d { kernel },
            UpsampleNearest2d,
            UpsampleBilinear2d,
            IndexSelect { dim },
            ScatterAdd { dim },
            IndexAdd { dim },
            SliceScatter0,
            Cat { dim },
            Narrow { dim, start },
            Copy,
            Add,
            Constant,
            Reshape,
            Transpose,
            Broadcast,
            ToDtype,
            Recompute,
            Unknown,
        ])
    })
}

fn indices() -> impl Strategy<Value = u32> {
    prop_oneof![9 => 0..6_u32, 1 => Just(u32::MAX)]
}

fn nodes() -> impl Strategy<Value = Node> {
    let layout = (vec(sizes(), 0..5), vec(sizes(), 0..3));
    let dtypes = select(vec!["f32", "bf16", "u8", "later"]);
    (operators(), vec(indices(), 0..4), layout, dtypes, indices()).prop_map(
        |(op, inputs, (dims, strides), dtype, storage)| Node {
            op,
            inputs,
            dims,
            strides,
            dtype: dtype.into(),
            storage,
            layer: LayerId::UNOWNED,
        },
    )
}

proptest! {
    #![proptest_config(Config {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_graph_has_work_for_each_node_that_can_be_summed(
        nodes in vec(nodes(), 0..7),
        backward in vec(indices(), 0..8),
    ) {
        let graph = Graph { id: 0, nodes, backward };
        let (work, mut sum) = (graph.work(), Work::default());
        prop_assert_eq!(work.len(), graph.nodes.len());
        for pass in work.iter().flat_map(|work| [work.forward, work.backward]) {
            prop_assert!(pass.flops >= 0.0 && pass.bytes >= pass.allocated_bytes);
            prop_assert!(pass.allocated_bytes >= 0.0);
            sum += pass;
        }
        prop_assert!(sum.flops.is_finite() && sum.bytes.is_finite());
    }

    #[test]
    fn any_graph_has_an_account_at_any_size(
        nodes in vec(nodes(), 0..7),
        backward in vec(indices(), 0..8),
        stages in vec(indices(), 0..7),
        (batch, length) in (0..5_u64, 0..5_u64),
    ) {
        let graph = Graph { id: 0, nodes, backward };
        let pass = Pass { graph, stages, backend: Backend::Cpu(2) };
        let mut memory = Memory {
            samples: Some(batch),
            tokens: Some(batch * length),
            stages: vec![Stage::default(); 4],
            ..Memory::default()
        };
        pass.measure(&mut memory.stages);
        let retained_bytes = memory.level(|_| false).retained_bytes;
        prop_assert!(pass.levels(&memory.stages).len() <= pass.graph.nodes.len() + 8);
        memory.pass = Some(pass.into());
        let larger = MemoryResizer::new(&memory).resize(Some(1 << 24), Some(1 << 24));
        prop_assert!(larger.own_peak_bytes() >= retained_bytes);

        let nodes = |memory: &Memory| memory.pass.as_ref().unwrap().graph.nodes.len();
        let (mut halved, weights) = (memory.clone(), ["f32"; 2]);
        halved.change_dtype(DtypeChange { weights, activations: ["f32", "bf16"] });
        prop_assert!(nodes(&halved) <= 2 * nodes(&memory));
    }
}
