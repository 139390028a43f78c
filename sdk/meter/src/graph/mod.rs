//! Reads candle's autograd graph as plain data: tensor ids, operators, gradients, and snapshots
//! that say which layer call owns each node. It has no thread-local state, and knows of no meter.

mod custom_op;
mod gradients;
mod ids;
mod observed;
mod operator;
mod owners;
mod parameter;
mod snapshot;
mod snapshot_list;
mod storage;
mod variable_names;

pub(crate) use custom_op::{copy_of_second, copy_storage, zeros_of_shape};
pub(crate) use gradients::{GradientSource, keeps_gradient_graphs};
pub(crate) use ids::{IdSource, next_tensor_id, tensor_id};
pub(crate) use observed::ObservedUses;
pub(crate) use operator::{find_variables, inputs, operator};
pub(crate) use owners::{CallId, TensorOwners};
pub(crate) use parameter::Parameter;
pub(crate) use snapshot::{GraphSnapshot, ProbePoint, VariableUse};
pub(crate) use snapshot_list::{SnapshotList, SnapshotView};
pub(crate) use storage::{bytes, storage_address};
pub(crate) use variable_names::{VariableMaps, VariableNames};
