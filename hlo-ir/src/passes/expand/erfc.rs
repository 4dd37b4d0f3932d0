//! A short `erfc` for 16-bit floats.
//!
//! HLO has none, so the exact GELU arrives as some sixty operations in `f32`, which take longer than the product before
//! them. A function from 16 bits to 16 bits can be tried at every argument, so it is known by what it gives, whichever
//! way it is spelled.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::numerics::StepInputs;
use crate::passes::graph::Graph;
use crate::passes::rewrite::rewrite_computations;
use crate::{
    ArrayLiteral, ArrayShape, BinaryOp, Computation, Direction, ElementType, InstrId, Module, Op, Shape, UnaryOp, eval,
};

/// The lengths, in operations, of what may be an `erfc` that is worth replacing.
const OPERATIONS: std::ops::RangeInclusive<usize> = 36..=96;
/// `ln erfc(a)` is within 1.2e-4 of `a` times this polynomial, constant first. From the limit on, `erfc` underflows.
const COEFFICIENTS: [f64; 9] = [
    -1.128_349_3,
    -0.635_949_13,
    -0.105_721_63,
    0.023_925_452,
    -0.003_949_234_7,
    4.502_280_8e-4,
    -3.318_424e-5,
    1.412_566_6e-6,
    -2.625_319_5e-8,
];
const LIMIT: f64 = 10.25;

/// Replaces each long function of one 16-bit float that a short `erfc` gives to 1 ulp. `None` if there is none.
pub fn shorten_erfc(module: &Module) -> Option<Module> {
    let (mut steps, mut verdicts, mut found) = (None, FxHashMap::default(), FxHashMap::default());
    for (at, computation) in module.computations() {
        for (result, argument, inside) in computation.ids().filter_map(|id| function_ending_at(computation, id)) {
            let steps = steps.get_or_insert_with(|| StepInputs::of_module(module));
            let function = alone(computation, argument, &inside);
            let text = function
                .iter()
                .map(|(_, it)| (it.op.clone(), it.operands.clone(), it.shape.clone()))
                .collect::<Vec<_>>();
            if !steps.feeds_step(at, result) && *verdicts.entry(text).or_insert_with(|| is_erfc(function)) {
                found.insert((at, result), argument);
            }
        }
    }
    found.iter().next()?;
    Some(rewrite_computations(module, |draft, at| {
        let mut values = Vec::new();
        let computation = draft.rebuild(at, |graph, _, instruction| {
            let argument = found.get(&(at, InstrId::new(values.len()))).map(|argument| values[argument.index()]);
            values.push(argument.map(|x| erfc(graph, x)).unwrap_or_else(|| graph.push(instruction)));
            values[values.len() - 1]
        });
        draft.add(computation)
    }))
}

/// If `result` narrows a long elementwise function of one array of its own type: it, that array, and what lies between.
fn function_ending_at(computation: &Computation, result: InstrId) -> Option<(InstrId, InstrId, BTreeSet<InstrId>)> {
    let type_of = |id: InstrId| computation[id].shape.as_array().map(ArrayShape::element_type);
    let ty = type_of(result)
        .filter(|ty| matches!(ty, ElementType::BF16 | ElementType::F16) && computation[result].op == Op::Convert)?;
    let (mut inside, mut argument, mut operations) = (BTreeSet::from([result]), None, 0);
    let mut pending = computation[result].operands.to_vec();
    while let Some(id) = pending.pop() {
        let instruction = &computation[id];
        match &instruction.op {
            _ if type_of(id) == Some(ty) && *argument.get_or_insert(id) == id => continue,
            _ if !inside.insert(id) => continue,
            Op::Constant(_) if instruction.shape.as_array()?.is_scalar() => {}
            Op::Broadcast { dims } if dims.is_empty() => {}
            Op::Unary(_) | Op::Binary(_) | Op::Compare { .. } | Op::Select | Op::Convert
                if operations < *OPERATIONS.end() =>
            {
                operations += 1
            }
            _ => return None,
        }
        pending.extend(&instruction.operands);
    }
    let has_exponential = inside.iter().any(|&id| computation[id].op == Op::Unary(UnaryOp::Exp));
    let argument = argument.filter(|&x| computation[x].shape.compatible(&computation[result].shape))?;
    (OPERATIONS.contains(&operations) && has_exponential).then_some((result, argument, inside))
}

const ARGUMENTS: i64 = 1 << 16;

/// The function as a computation on a vector of all its arguments.
fn alone(computation: &Computation, argument: InstrId, inside: &BTreeSet<InstrId>) -> Computation {
    let resized = |id: InstrId| {
        let is_constant = matches!(computation[id].op, Op::Constant(_));
        Shape::array(computation[id].shape.leaves()[0].element_type(), if is_constant { &[][..] } else { &[ARGUMENTS] })
    };
    let mut graph = Graph::default();
    let mut last = graph.parameter(0, resized(argument));
    let mut values = FxHashMap::from_iter([(argument, last)]);
    for &id in inside {
        last = graph.add(
            computation[id].op.clone(),
            resized(id),
            computation[id].operands.iter().map(|operand| values[operand]),
        );
        values.insert(id, last);
    }
    graph.finish("function", last, |_| false)
}

fn is_erfc(function: Computation) -> bool {
    let (shape, mut graph) = (function.result_shape().clone(), Graph::default());
    let (ty, x) = (shape.leaves()[0].element_type(), graph.parameter(0, shape));
    let short = erfc(&mut graph, x);
    let bytes = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let arguments = [ArrayLiteral::from_bytes(ty, [ARGUMENTS], bytes).expect("there are that many").into()];
    let results = [function, graph.finish("erfc", short, |_| false)].map(|computation| {
        let mut module = Module::new("trial");
        let entry = module.add_computation(computation);
        module.set_entry(entry);
        crate::verify(&module).ok()?;
        eval::evaluate(&module, &arguments).ok()?.as_array().cloned()
    });
    let [Some(long), Some(short)] = results else { return false };
    let bits = |array: &ArrayLiteral, at: usize| u16::from_le_bytes([array.element(at)[0], array.element(at)[1]]);
    (0..long.len()).all(|at| {
        let [a, b] = [long.get_f64(at), short.get_f64(at)];
        // The usual spelling gives up where its exponential would be subnormal.
        let is_negligible = a.abs().max(b.abs()) < f32::MIN_POSITIVE.into();
        a.is_nan() == b.is_nan() && (a.is_nan() || is_negligible || bits(&long, at).abs_diff(bits(&short, at)) <= 1)
    })
}

fn erfc(graph: &mut Graph, narrow: InstrId) -> InstrId {
    let (x, dims) = (graph.convert(narrow, ElementType::F32), graph.dims(narrow).to_vec());
    let filled = |graph: &mut Graph, value: f64| {
        let scalar = graph.constant(ArrayLiteral::scalar_f64(ElementType::F32, value));
        graph.broadcast(scalar, &dims, [])
    };
    let (size, limit) = (graph.unary(UnaryOp::Abs, x), filled(graph, LIMIT));
    let (a, mut logarithm) = (graph.binary(BinaryOp::Minimum, size, limit), None);
    for &coefficient in COEFFICIENTS.iter().rev() {
        let coefficient = filled(graph, coefficient);
        let sum = logarithm.map_or(coefficient, |so_far| graph.binary(BinaryOp::Add, so_far, coefficient));
        logarithm = Some(graph.binary(BinaryOp::Multiply, sum, a));
    }
    let tail = graph.unary(UnaryOp::Exp, logarithm.expect("there are coefficients"));
    let [zero, two] = [0.0, 2.0].map(|value| filled(graph, value));
    // A comparison in the total order would take several instructions.
    let below = Op::Compare { direction: Direction::Lt, total_order: false };
    let is_negative = graph.add(below, Shape::array(ElementType::Pred, &dims[..]), [x, zero]);
    let rest = graph.binary(BinaryOp::Subtract, two, tail);
    let result = graph.select(is_negative, rest, tail);
    graph.convert(result, graph.element_type(narrow))
}
