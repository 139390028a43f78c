//! The update of the weights.

use super::Operators;
use crate::{Family, Framework, Operator, Optimizer, Pass, Workload};

/// The tensors that it keeps beside each parameter.
pub(crate) fn state_tensors(optimizer: Optimizer) -> f64 {
    match optimizer {
        Optimizer::None | Optimizer::Sgd => 0.0,
        Optimizer::RmsProp | Optimizer::Adagrad => 1.0,
        Optimizer::Adam | Optimizer::AdamW | Optimizer::Adadelta => 2.0,
    }
}

/// Each of `parameters` is a size, and how many tensors have it.
pub(crate) fn update(parameters: &[(f64, f64)], workload: &Workload) -> Operators {
    let (mut operators, dtype) = (Operators::default(), workload.weight_dtype());
    // Operations on one tensor and on two in candle, and PyTorch's kernels and their passes.
    let (unary, binary, kernels, passes) = match workload.optimizer {
        _ if workload.pass != Pass::Step => return operators,
        Optimizer::None => return operators,
        Optimizer::Sgd => (1.0, 1.0, 1.0, 3.0),
        Optimizer::Adam => (10.0, 4.0, 7.0, 18.0),
        Optimizer::AdamW => (11.0, 4.0, 8.0, 20.0),
        Optimizer::RmsProp => (6.0, 3.0, 5.0, 13.0),
        Optimizer::Adagrad => (4.0, 3.0, 4.0, 11.0),
        Optimizer::Adadelta => (11.0, 5.0, 11.0, 27.0),
    };
    match workload.framework {
        // One variable at a time, and each result is copied into place.
        Framework::Candle => {
            let copies = 1.0 + state_tensors(workload.optimizer);
            // Sorted, as `Operators::add` would search all the earlier sizes for each.
            let mut sorted = parameters.to_vec();
            sorted.sort_by(|a, b| a.0.total_cmp(&b.0));
            for alike in sorted.chunk_by(|a, b| a.0 == b.0) {
                let (size, tensors) = (
                    alike[0].0,
                    alike.iter().map(|(_, tensors)| tensors).sum::<f64>(),
                );
                for (family, count) in [
                    (Family::AddScalar, unary),
                    (Family::Add, binary),
                    (Family::Copy, copies),
                ] {
                    let operator = Operator::over(family, dtype, [1.0, size]);
                    operators
                        .0
                        .extend((tensors > 0.0).then_some((operator, count * tensors)));
                }
            }
        }
        // Each kernel goes over all the variables.
        Framework::Pytorch => {
            let size = parameters
                .iter()
                .map(|(size, tensors)| size * tensors)
                .sum();
            operators.add_traffic(dtype, [1.0, size], passes / kernels, kernels);
        }
    }
    operators
}
