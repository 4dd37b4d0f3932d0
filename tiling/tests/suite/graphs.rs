//! What becomes of indices.

use hlofuse_tiling::graph::Node;
use hlofuse_tiling::{Region, TiledComputation, TilingError, TilingOptions};

use crate::{module, softmax, tiled};

fn extents(tiled: &TiledComputation) -> Vec<Vec<i64>> {
    let indexers = tiled.parts().iter().map(|part| part.indexer());
    indexers.map(|indexer| indexer.all_axes().iter().map(|axis| indexer.extent(axis)).collect()).collect()
}

fn count(tiled: &TiledComputation, is_counted: fn(&Node) -> bool) -> usize {
    tiled.parts().iter().map(|part| part.ids().filter(|&id| is_counted(part.node(id))).count()).sum()
}

fn loads(tiled: &TiledComputation) -> usize {
    count(tiled, |node| matches!(node, Node::Load { .. }))
}

#[test]
fn a_softmax_loads_its_row_once() {
    for (rows, columns) in [(24, 100), (64, 64)] {
        let tiled = tiled(&softmax(rows, columns));
        assert_eq!((extents(&tiled), loads(&tiled)), (vec![vec![rows, columns]], 1), "{tiled}");
    }
}

#[test]
fn dimensions_that_lie_end_to_end_are_one_axis() {
    let tiled = tiled(&module("x = f32[3,33,65]{0,2,1} parameter(0)  ROOT y = f32[3,33,65]{0,2,1} negate(x)"));
    assert_eq!(extents(&tiled), [[3 * 33 * 65]]);
}

#[test]
fn a_reshape_splits_axes_rather_than_dividing() {
    let tiled = tiled(&module(
        "x = f32[16,48] parameter(0)  t = f32[48,16] transpose(x), dimensions={1,0}  ROOT y = f32[768] reshape(t)",
    ));
    assert!(tiled.to_string().contains("load in0[a0 + 48 * a1]"), "{tiled}");
}

#[test]
fn an_array_and_its_transpose_stay_apart() {
    let tiled = tiled(&module(
        "x = f32[32,32] parameter(0)  t = f32[32,32] transpose(x), dimensions={1,0}  ROOT y = f32[32,32] add(x, t)",
    ));
    assert_eq!(loads(&tiled), 2);
    assert!(!tiled.may_overwrite(0, 0));
}

#[test]
fn the_halves_of_a_concatenation_share_their_loads() {
    let tiled = tiled(&module(
        "x = f32[8,64] parameter(0)
         a = f32[8,32] slice(x), slice={[0:8], [0:32]}
         b = f32[8,32] slice(x), slice={[0:8], [32:64]}
         plus = f32[8,32] add(a, b)
         minus = f32[8,32] subtract(a, b)
         ROOT y = f32[8,64] concatenate(plus, minus), dimensions={1}",
    ));
    let choices = count(&tiled, |node| matches!(node, Node::Choose { .. }));
    assert_eq!((tiled.parts().len(), tiled.parts()[0].stores().len(), loads(&tiled), choices), (1, 2, 2, 0), "{tiled}");
}

#[test]
fn unrelated_outputs_are_separate_parts() {
    let tiled = tiled(&module(
        "x = f32[100] parameter(0)  y = f32[7] parameter(1)  a = f32[100] abs(x)  b = f32[7] abs(y)  ROOT t = tuple(a, b)",
    ));
    assert_eq!(extents(&tiled), [[100], [7]]);
}

#[test]
fn an_update_writes_only_its_slice() {
    let tiled = tiled(&module(
        "cache = f32[1000,16] parameter(0)  row = f32[1,16] parameter(1)  i = s32[] parameter(2)
         ROOT y = f32[1000,16] dynamic-update-slice(cache, row, i, i)",
    ));
    assert_eq!((extents(&tiled), tiled.updated_input(0), tiled.reads(0)), (vec![vec![16]], Some(0), false));
}

#[test]
fn an_elementwise_result_may_replace_its_operand_but_a_reversed_one_may_not() {
    let overwrites = |operation| {
        tiled(&module(&format!("x = f32[99] parameter(0)  ROOT y = f32[99] {operation}"))).may_overwrite(0, 0)
    };
    assert!(overwrites("negate(x)"));
    assert!(!overwrites("reverse(x), dimensions={0}"));
}

#[test]
fn beside_another_result_only_one_that_needs_the_operand_may_replace_it() {
    let overwrites = |operation| {
        let body = format!(
            "x = f32[9,7] parameter(0)  y = f32[9,7] {operation}(x)  t = f32[7,9] transpose(x), dimensions={{1,0}}
             ROOT both = (f32[9,7], f32[7,9]) tuple(y, t)"
        );
        tiled(&module(&body)).may_overwrite(0, 0)
    };
    assert_eq!(["negate", "real", "imag"].map(overwrites), [true, true, false]);
}

#[test]
fn each_component_of_a_complex_result_must_need_the_one_that_it_replaces() {
    let overwrites = |operation, root| {
        let body = format!(
            "z = c64[99] parameter(0)  w = f32[99] parameter(1)  re = f32[99] real(z)  im = f32[99] imag(z)
             minus = f32[99] negate(im)  y = c64[99] {operation}  ROOT r = {root}"
        );
        tiled(&module(&body)).may_overwrite(0, 0)
    };
    let operations = ["multiply(z, z)", "complex(re, minus)", "complex(re, w)", "complex(im, re)", "convert(im)"];
    assert_eq!(operations.map(|it| overwrites(it, "(c64[99]) tuple(y)")), [true, true, true, false, false]);
    assert_eq!(
        operations.map(|it| overwrites(it, "(c64[99], f32[99]) tuple(y, im)")),
        [true, true, false, false, false]
    );
}

#[test]
fn an_operation_that_no_kernel_holds_is_named() {
    let module = module("x = f32[8,8] parameter(0)  ROOT factor = f32[8,8] cholesky(x), lower=true");
    let error = TiledComputation::new(&Region::of(&module, module.entry_id()), &TilingOptions::default()).unwrap_err();
    assert!(matches!(error, TilingError::Unsupported { instruction, .. } if instruction == "factor"));
}

#[test]
fn a_very_long_chain_does_not_overflow_the_stack() {
    let chain: String = (1..15_000).map(|i| format!("v{i} = f32[9] negate(v{})\n", i - 1)).collect();
    let tiled = tiled(&module(&format!("v0 = f32[9] parameter(0)\n{chain}")));
    assert_eq!(tiled.parts()[0].steps(Default::default()).unwrap().len(), 15_001);
}

#[test]
fn padding_a_reshaped_array_divides_no_dimension_that_the_reshape_keeps() {
    let module = module(
        "x = f32[4,6,10] parameter(0)  wide = f32[2,2,1,6,10] reshape(x)  zero = f32[] constant(0)
         ROOT y = f32[2,2,1,6,10] pad(wide, zero), padding=0_0x0_0x0_0x1_-1x-3_3",
    );
    let text = tiled(&module).to_string();
    assert!(text.contains("load in0[a0 - 7]"), "{text}");
}
