//! What the fusion pass decides, and that the evaluator gets the same results after it.

use hlofuse_hlo_ir::{Alias, Module, Op, eval, verify};
use hlofuse_stream_executor::DeviceDescription;
use hlofuse_tiling::fusion::{Boundary, FusionOptions, Override, Unmet, fuse};

use crate::{module, sinkhorn, softmax};

/// The opcodes inside each fusion that fusing `module` gives, and why it ends.
fn fusions(module: &Module, strict: bool) -> Vec<(Vec<&'static str>, Boundary)> {
    let mut options = FusionOptions::default();
    options.numerics.strict = strict;
    let fused = fuse(module, &DeviceDescription::h100(), &options);
    verify(&fused.module).unwrap();
    let bodies = fused.module.entry().iter().filter_map(|(_, instruction)| match instruction.op {
        Op::Fusion { body, .. } => Some(body),
        _ => None,
    });
    bodies
        .map(|body| (fused.module[body].iter().map(|it| it.1.op.opcode()).collect(), fused.boundary(body).clone()))
        .collect()
}

fn count(module: &Module, strict: bool, opcode: &str) -> usize {
    fusions(module, strict).iter().flat_map(|fusion| &fusion.0).filter(|&&found| found == opcode).count()
}

fn column_sum(rows: i64, columns: i64) -> Module {
    module(&format!(
        "x = f32[{rows},{columns}] parameter(0)  init = f32[] constant(1000)
         ROOT y = f32[{columns}] reduce(x, init), dimensions={{0}}, to_apply=sum"
    ))
}

#[test]
fn a_softmax_is_one_kernel_that_computes_each_instruction_once() {
    let softmax = softmax(4096, 1000);
    assert_eq!((fusions(&softmax, false).len(), count(&softmax, false, "exponential")), (1, 1));
}

#[test]
fn overrides_outrank_the_cost_model() {
    let outcome = |module: &Module, name: &str, wish| {
        let mut options = FusionOptions::default();
        options.overrides.insert(name.into(), wish);
        let fused = fuse(module, &DeviceDescription::h100(), &options);
        verify(&fused.module).unwrap();
        (fused.module.entry().iter().filter(|(_, it)| matches!(it.op, Op::Fusion { .. })).count(), fused.unmet)
    };
    // Every block of the second kernel would have to sum the whole of `x`.
    let scaled = module(
        "x = f32[4096,512] parameter(0)  y = f32[65536,512] parameter(1)  zero = f32[] constant(0)
         sums = f32[512] reduce(x, zero), dimensions={0}, to_apply=sum
         wide = f32[65536,512] broadcast(sums), dimensions={1}  ROOT z = f32[65536,512] multiply(y, wide)",
    );
    let (usual, unknown) = outcome(&scaled, "other", Override::Fuse);
    assert_eq!(unknown, [Unmet::Unknown("other".into())]);
    assert_eq!(outcome(&scaled, "sums", Override::Fuse), (usual - 1, vec![]));
    assert_eq!(outcome(&scaled, "wide", Override::Store), (usual + 1, vec![]));
    let parameter = Unmet::Stored("y".into(), Boundary::Unfusible { opcode: "parameter".into() });
    assert_eq!(outcome(&scaled, "y", Override::Fuse), (usual, vec![parameter]));
}

#[test]
fn a_long_softmax_finds_its_maximum_and_sum_in_one_pass_unless_strict() {
    let (long, held) = (softmax(4096, 400_000), softmax(4096, 200_000));
    assert_eq!((count(&long, false, "reduce"), count(&long, true, "reduce")), (1, 2));
    assert_eq!(count(&held, false, "reduce"), 2, "a cluster holds the row");
}

#[test]
fn a_reduction_is_split_only_when_it_would_leave_the_device_idle() {
    let few = fusions(&column_sum(1 << 20, 64), false);
    assert!(matches!(few[..], [(_, Boundary::Slower { .. }), (_, Boundary::Result)]), "{few:?}");
    assert_eq!(fusions(&column_sum(64, 1 << 20), false).len(), 1);
}

#[test]
fn sums_along_rows_and_down_columns_read_their_array_once() {
    for columns in [1024, 5120, 8192] {
        let (whole, rows) = (format!("f32[8192,{columns}]"), "f32[8192]");
        let backward = module(&format!(
            "x = {whole} parameter(0)  zero = f32[] constant(0)
             total = {rows} reduce(x, zero), dimensions={{1}}, to_apply=sum
             totals = {whole} broadcast(total), dimensions={{0}}
             scaled = {whole} multiply(x, totals)
             down = f32[{columns}] reduce(scaled, zero), dimensions={{0}}, to_apply=sum
             ROOT both = ({whole}, f32[{columns}]) tuple(scaled, down)"
        ));
        let kernels = fusions(&backward, false);
        let reductions = |kernel: &[&str]| kernel.iter().filter(|&&opcode| opcode == "reduce").count();
        assert_eq!(kernels.iter().map(|kernel| reductions(&kernel.0)).collect::<Vec<_>>(), [2, 1], "{columns}");
    }
}

#[test]
fn row_and_column_sums_that_both_go_back_share_their_pass() {
    for (rows, columns) in [(4096, 16384), (8192, 8192), (16384, 4096)] {
        let whole = format!("f32[{rows},{columns}]");
        let factored = module(&format!(
            "x = {whole} parameter(0)  zero = f32[] constant(0)
             along = f32[{rows}] reduce(x, zero), dimensions={{1}}, to_apply=sum
             down = f32[{columns}] reduce(x, zero), dimensions={{0}}, to_apply=sum
             alongs = {whole} broadcast(along), dimensions={{0}}
             downs = {whole} broadcast(down), dimensions={{1}}
             both = {whole} multiply(alongs, downs)
             ROOT y = {whole} divide(x, both)"
        ));
        let fused = fuse(&factored, &DeviceDescription::h100(), &FusionOptions::default()).module;
        let x = fused.entry().parameters()[0];
        assert_eq!(fused.entry().iter().filter(|(_, it)| it.operands.contains(&x)).count(), 2, "{fused}");
    }
}

#[test]
fn many_turns_of_row_and_column_sums_of_small_matrices_are_one_kernel() {
    assert_eq!(fusions(&sinkhorn(4096, 4, 40), false).len(), 1);
}

#[test]
fn siblings_that_read_one_array_share_a_kernel() {
    let siblings = module(
        "x = f32[4096,4096] parameter(0)  a = f32[4096,4096] abs(x)  b = f32[4096,4096] negate(x)  ROOT t = tuple(a, b)",
    );
    assert_eq!(fusions(&siblings, false).len(), 1);
}

#[test]
fn groups_with_something_unfusible_between_them_stay_apart() {
    let diamond = module(
        "x = f32[64,64] parameter(0)  a = f32[64,64] abs(x)  c = f32[64,64] cholesky(a), lower=true
         ROOT y = f32[64,64] add(a, c)",
    );
    let boundaries: Vec<Boundary> = fusions(&diamond, false).into_iter().map(|fusion| fusion.1).collect();
    assert_eq!(boundaries, [Boundary::UsedBy { opcode: "cholesky".into() }, Boundary::Result]);
}

#[test]
fn a_counter_advances_in_the_last_kernel_that_it_can() {
    let state = "(s32[], f32[512,512], f32[4,512,512])";
    let mut body = module(&format!(
        "state = {state} parameter(0)
         i = s32[] get-tuple-element(state), index=0
         x = f32[512,512] get-tuple-element(state), index=1
         stack = f32[4,512,512] get-tuple-element(state), index=2
         one = s32[] constant(1)
         next = s32[] add(i, one)
         slab = f32[1,512,512] dynamic-slice(stack, i, one, one), dynamic_slice_sizes={{1,512,512}}
         layer = f32[512,512] reshape(slab)
         root = f32[512,512] cholesky(layer), lower=true
         y = f32[512,512] multiply(x, root)
         ROOT result = {state} tuple(next, y, stack)"
    ));
    let part = |index: usize| [index].into_iter().collect();
    let alias = |it| Alias { output_index: part(it), parameter: 0, parameter_index: part(it), must_alias: true };
    body.input_output_alias = (0..3).map(alias).collect();
    let kernels = fusions(&body, false);
    assert!(
        matches!(&kernels[..], [_, (last, _)] if last.contains(&"add") && last.contains(&"multiply")),
        "{kernels:?}"
    );
}

#[test]
fn a_reshape_that_moves_nothing_is_no_kernel() {
    assert_eq!(fusions(&module("x = f32[6,8] parameter(0)  ROOT y = f32[48,1] reshape(x)"), false), []);
}

#[test]
fn rewritten_reductions_keep_their_results() {
    for module in [softmax(2, 40_001), column_sum(40_001, 3)] {
        let arguments = eval::random_arguments(&module, 7).unwrap();
        let fused = fuse(&module, &DeviceDescription::a100(), &FusionOptions::default()).module;
        let [want, got] = [&module, &fused].map(|module| eval::evaluate(module, &arguments).unwrap());
        let [want, got] = [&want, &got].map(|result| result.as_array().unwrap());
        assert!((0..want.len()).all(|i| (got.get_f64(i) / want.get_f64(i) - 1.0).abs() < 1e-5));
    }
}

/// The shapes of the arrays that the entry's fusions store.
fn stored(module: &Module) -> Vec<String> {
    let fused = fuse(module, &DeviceDescription::h100(), &FusionOptions::default()).module;
    verify(&fused).unwrap();
    let fusions = fused.entry().iter().filter(|(_, it)| matches!(it.op, Op::Fusion { .. }));
    fusions
        .flat_map(|(_, it)| it.shape.leaves())
        .map(|array| format!("{}{:?}", array.element_type(), array.dims()))
        .collect()
}

#[test]
fn a_value_is_stored_before_it_is_widened() {
    let widened = module(
        "x = bf16[4096,1024] parameter(0)  w = bf16[1024,1024] parameter(1)  picks = s32[8192] parameter(2)
         y = bf16[4096,1024] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
         wide = f32[4096,1024] convert(y)
         ROOT z = f32[8192,1024] gather(wide, picks), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0},
           index_vector_dim=1, slice_sizes={1,1024}",
    );
    assert_eq!(stored(&widened), ["bf16[4096, 1024]", "f32[8192, 1024]"]);
}

#[test]
fn terms_that_one_block_would_be_slow_to_compute_are_stored() {
    let sum_of = |terms: &str| {
        stored(&module(&format!(
            "x = f32[16384] parameter(0)  zero = f32[] constant(0)  {terms}
             ROOT total = f32[] reduce(terms, zero), dimensions={{0}}, to_apply=sum"
        )))
    };
    assert_eq!(sum_of("terms = f32[16384] multiply(x, x)"), ["f32[]"]);
    let powers = "a = f32[16384] power(x, x)  b = f32[16384] atan2(a, x)  c = f32[16384] power(b, x)
        d = f32[16384] atan2(c, x)  e = f32[16384] power(d, x)  terms = f32[16384] atan2(e, x)";
    assert_eq!(sum_of(powers), ["f32[16384]", "f32[]"]);
}

/// Calls of a library that end in `last`, and hold four arrays at once. A product gives the program some time.
fn peak_after(early: &str) -> String {
    let call =
        |(name, operands)| format!("{name} = f32[2048,2048] custom-call({operands}), custom_call_target=\"f\"\n");
    let calls = String::from_iter([("c", early), ("d", "c"), ("e", "c, d"), ("f", "c, d, e")].map(call));
    calls
        + "late = f32[2048,2048] dot(f, f), lhs_contracting_dims={1}, rhs_contracting_dims={0},
        operand_precision={highest,highest}\n"
        + &call(("last", "late"))
}

#[test]
fn arrays_that_would_wait_across_the_peak_are_combined_before_it() {
    let stages = module(&format!(
        "x = f32[2048,2048] parameter(0)  a = f32[2048,2048] custom-call(x), custom_call_target=\"f\"
         b = f32[2048,2048] custom-call(a), custom_call_target=\"f\"  next = f32[2048,2048] multiply(a, b)
         {}  both = f32[2048,2048] add(a, b)  ROOT y = f32[2048,2048] subtract(both, last)",
        peak_after("next")
    ));
    let kernels = fusions(&stages, false);
    let adds = Vec::from_iter(kernels.iter().map(|kernel| kernel.0.contains(&"add")));
    assert_eq!(adds, [true, false, false], "{kernels:?}");
}

#[test]
fn an_array_that_would_wait_across_the_peak_is_computed_again() {
    let body = format!(
        "x = f32[2048,2048] parameter(0)  kept = f32[2048,2048] exponential(x)
         {}  ROOT y = f32[2048,2048] subtract(kept, last)",
        peak_after("kept")
    );
    let exponentials = |size| count(&module(&body.replace("2048", size)), false, "exponential");
    assert_eq!(["2048", "512"].map(exponentials), [2, 1]);
}
