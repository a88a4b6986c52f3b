//! Records a call in Burn's autodiff graph.
//!
//! A node there has one tensor, and a call has three results. So each result is a child of one
//! shared node, and leaves its gradient in an inbox. The shared node runs after its children, and
//! makes one backward pass from the gradients that came.

use super::dispatch::{primitive, with_autodiff};
use super::{Primitive, Runner};
use attnscope::{Attention, Inputs, Stats};
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::{
    BalancedCheckpointing, CheckpointStrategy, NoCheckpointing,
};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::autodiff::{Autodiff, NodeId};
use burn::backend::ops::FloatTensorOps;
use burn::backend::{
    AutodiffBackend, BackendTensor, Cube, DispatchKindConversion, DispatchTensor, TensorMetadata,
};
use burn::tensor::GradientCheckpointingStrategy;
use std::sync::{Arc, Mutex, PoisonError};

/// The inputs that have gradients, in the order of the shared node's parents.
const LEARNED: [&str; PARENTS] = [
    "q",
    "k",
    "v",
    "sink",
    "temperature",
    "bias",
    "alibi",
    "table_0",
    "table_1",
    "table_2",
    "table_3",
];
const PARENTS: usize = 11;
/// The gradients of `out`, `entropy` and `lse`.
const INCOMING: [&str; 3] = ["d_out", "d_entropy", "d_lse"];

/// What the backward pass needs of a forward pass, apart from its inputs.
#[derive(Clone, Debug)]
pub struct Call {
    pub runner: Arc<Runner>,
    pub options: Attention,
    pub saved: Primitive,
}

/// Makes `out`, `entropy` and `lse` depend on `inputs`, of which at least one is tracked.
pub fn track(
    strategy: GradientCheckpointingStrategy,
    call: Call,
    mut inputs: Inputs<DispatchTensor>,
    results: [DispatchTensor; 3],
) -> [DispatchTensor; 3] {
    let learned = LEARNED.map(|name| {
        let tensor = slot(&mut inputs, name).take_if(|tensor| tensor.dtype().is_float())?;
        Some(with_autodiff(tensor, strategy))
    });
    let constants = inputs.map(primitive);
    match strategy {
        GradientCheckpointingStrategy::Disabled => {
            record::<NoCheckpointing>(call, learned, constants, results)
        }
        GradientCheckpointingStrategy::Balanced => {
            record::<BalancedCheckpointing>(call, learned, constants, results)
        }
    }
}

fn record<C: CheckpointStrategy>(
    call: Call,
    learned: [Option<DispatchTensor>; PARENTS],
    constants: Inputs<Primitive>,
    results: [DispatchTensor; 3],
) -> [DispatchTensor; 3]
where
    DispatchTensor: DispatchKindConversion<Autodiff<Cube, C>>,
{
    let learned = learned.map(|tensor| {
        Some(DispatchTensor::try_into_backend(tensor?).expect("the device was checked").float())
    });
    // A node has a fixed number of parents, so a constant stands in for those that are absent.
    let saved = call.saved.clone();
    let absent = Autodiff::<Cube, C>::from_inner(saved.clone());
    let parents = learned.each_ref().map(|tensor| tensor.as_ref().unwrap_or(&absent).node());

    let inbox = Inbox::default();
    let OpsKind::Tracked(mut node) = Shared.prepare::<C>(parents).compute_bound().stateful() else {
        unreachable!("an input is tracked");
    };
    let checkpoints = learned.each_ref().map(|tensor| Some(node.checkpoint(tensor.as_ref()?)));
    let shared = node.finish(State { call, checkpoints, constants, inbox: inbox.clone() }, saved);

    std::array::from_fn(|index| {
        let child = Child { name: INCOMING[index], inbox: inbox.clone() };
        let node = child.prepare::<C>([shared.node()]).compute_bound();
        let result = node.stateless(primitive(&results[index]));
        DispatchTensor::from_backend(BackendTensor::Float(result))
    })
}

type Inbox = Arc<Mutex<Vec<(&'static str, Primitive)>>>;

#[derive(Debug)]
struct Child {
    name: &'static str,
    inbox: Inbox,
}

impl Backward<Cube, 1> for Child {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let gradient = grads.consume::<Cube>(&ops.node);
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner).push((self.name, gradient));
    }
}

#[derive(Debug)]
struct Shared;

#[derive(Clone, Debug)]
struct State {
    call: Call,
    checkpoints: [Option<NodeId>; PARENTS],
    constants: Inputs<Primitive>,
    inbox: Inbox,
}

impl Backward<Cube, PARENTS> for Shared {
    type State = State;

    fn backward(
        self,
        ops: Ops<State, PARENTS>,
        grads: &mut Gradients,
        checkpointer: &mut Checkpointer,
    ) {
        let State { call, checkpoints, constants, inbox } = ops.state;
        let mut inputs = constants.saved(call.saved);
        for (name, checkpoint) in LEARNED.into_iter().zip(checkpoints) {
            // A table of integers is among the constants.
            if let Some(id) = checkpoint {
                *slot(&mut inputs, name) = Some(checkpointer.retrieve_node_output(id));
            }
        }
        for (name, gradient) in inbox.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            *slot(&mut inputs, name) = Some(gradient);
        }

        let plan = call.runner.plan(&call.options.stats(Stats::empty()), &inputs);
        let plan = plan.unwrap_or_else(|error| panic!("attention's backward pass: {error}"));
        let outputs = call.runner.queue(plan, &inputs);

        let gradients = [
            outputs.d_q,
            outputs.d_k,
            outputs.d_v,
            outputs.d_sink,
            outputs.d_temperature,
            outputs.d_bias,
            outputs.d_alibi,
            outputs.d_table_0,
            outputs.d_table_1,
            outputs.d_table_2,
            outputs.d_table_3,
        ];
        for ((name, parent), gradient) in LEARNED.into_iter().zip(ops.parents).zip(gradients) {
            if let (Some(parent), Some(gradient), Some(input)) =
                (parent, gradient, inputs.get(name))
            {
                // All but the first three come in f32.
                grads.register::<Cube>(parent.id, Cube::float_cast(gradient, input.dtype.into()));
            }
        }
    }
}

fn slot<'a, T>(inputs: &'a mut Inputs<T>, name: &str) -> &'a mut Option<T> {
    inputs.field_mut(name).expect("a field of `Inputs`")
}
