//! Lowers the optimizer's update of the weights, and counts the state that it keeps.

use candle_meter_record::{Function, Kernel};

use super::cost::Operators;
use crate::network::{Framework, Optimizer, Pass, Workload};

/// The number of state tensors that an optimizer keeps for each parameter.
pub(crate) fn state_tensors(optimizer: Optimizer) -> f64 {
    match optimizer {
        Optimizer::None | Optimizer::Sgd => 0.0,
        Optimizer::RmsProp | Optimizer::Adagrad => 1.0,
        Optimizer::Adam | Optimizer::AdamW | Optimizer::Adadelta => 2.0,
    }
}

/// The most tensors of a variable's size that candle has at once to update it. The state is made of
/// variables, so a graph keeps each step of the formula but for the gradient's square.
pub(crate) fn update_tensors(optimizer: Optimizer) -> f64 {
    let [unary, binary, ..] = update_counts(optimizer);
    unary + binary - state_tensors(optimizer).min(1.0)
}

/// candle's unary and binary operators, and then PyTorch's kernels and their total passes over memory.
fn update_counts(optimizer: Optimizer) -> [f64; 4] {
    match optimizer {
        Optimizer::None => [0.0; 4],
        Optimizer::Sgd => [1.0, 1.0, 1.0, 3.0],
        Optimizer::Adam => [10.0, 4.0, 7.0, 18.0],
        Optimizer::AdamW => [11.0, 4.0, 8.0, 20.0],
        Optimizer::RmsProp => [6.0, 3.0, 5.0, 13.0],
        Optimizer::Adagrad => [4.0, 3.0, 4.0, 11.0],
        Optimizer::Adadelta => [11.0, 5.0, 11.0, 27.0],
    }
}

/// The operators of one update. Each of `parameters` is a tensor's size and the number of such
/// tensors.
pub(crate) fn optimizer_step(parameters: &[(f64, f64)], workload: &Workload) -> Operators {
    let (mut operators, dtype) = (Operators::default(), workload.weight_dtype());
    if workload.pass != Pass::Step || workload.optimizer == Optimizer::None {
        return operators;
    }
    let [unary, binary, kernels, passes] = update_counts(workload.optimizer);
    match workload.framework {
        // candle updates one variable at a time, and copies each result into place.
        Framework::Candle => {
            let copies = 1.0 + state_tensors(workload.optimizer);
            for &(size, tensors) in parameters {
                for (function, count) in [
                    (Function::Affine, unary),
                    (Function::Binary, binary),
                    (Function::Copy, copies),
                ] {
                    let mut kernel = Kernel::map(function, size, dtype.bytes());
                    // A copy into a variable allocates nothing.
                    if function == Function::Copy {
                        kernel.read_bytes += std::mem::take(&mut kernel.written_bytes);
                    }
                    operators.candle.push((kernel, count * tensors));
                }
            }
        }
        // Each of PyTorch's kernels goes over all the variables.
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
