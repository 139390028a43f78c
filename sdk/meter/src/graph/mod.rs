//! Reads candle's autograd graph as plain data: tensor ids, operators, gradients, and snapshots
//! that say which layer call owns each node. It has no thread-local state, and knows of no meter.

mod custom_op;
mod gradients;
mod ids;
mod observed;
mod op_check;
mod op_reader;
mod operator;
mod owners;
mod parameter;
mod rerun;
mod snapshot;
mod snapshot_list;
mod storage;
mod variable_names;
mod variables;
mod weak;

pub(crate) use custom_op::{
    PLACEHOLDER, RECOMPUTATION, copy_of_second, copy_storage, zeros_of_shape,
};
pub(crate) use gradients::{Dims, GradientSource, keeps_gradient_graphs};
pub(crate) use ids::{IdSource, next_tensor_id, tensor_id};
pub(crate) use observed::{ObservedUses, VariableUse};
pub(crate) use op_reader::{can_read_operators, operator};
pub(crate) use operator::inputs;
pub(crate) use owners::{CallId, TensorOwners};
pub(crate) use parameter::{Parameter, is_statistic};
pub(crate) use rerun::{apply, can_rerun, rerun};
pub(crate) use snapshot::{GraphSnapshot, Node, Role, SnapshotView};
pub(crate) use snapshot_list::SnapshotList;
pub(crate) use storage::bytes;
pub(crate) use variable_names::{VariableMaps, VariableNames};
pub(crate) use variables::find_variables;
pub(crate) use weak::WeakTensor;
