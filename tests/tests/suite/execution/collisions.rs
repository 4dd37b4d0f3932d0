//! Scatters of many updates to few places: by atomics, in bins, and sorted.

use hlofuse_hlo_ir::ElementType::{self, *};

use super::case::Case;
use super::judge::Expect;

/// `count` rows of `width` go to 23 rows, or outside.
fn rows(ty: ElementType, combiner: &str, [count, width]: [i64; 2]) -> Case {
    let combiner = format!("combine {{ a = TYPE[] parameter(0)  b = TYPE[] parameter(1)\n{combiner} }}");
    let body = format!(
        "x = {ty}[23,{width}] parameter(0)  rows = s32[{count}] parameter(1)  u = {ty}[{count},{width}] parameter(2)
         r = {ty}[23,{width}] scatter(x, rows, u), update_window_dims={{1}}, inserted_window_dims={{0}},
           scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply=combine"
    );
    Case::calling(&combiner.replace("TYPE", ty.name()), &body).within(&["rows"], -2..=24)
}

fn applying(op: &str) -> String {
    format!("ROOT r = TYPE[] {op}(a, b)")
}

#[test]
fn extremes_of_floats_order_zeros_and_keep_nans() {
    let special = [0.0, -0.0, -0.0, 0.0, -1.0, -0.0, f64::NEG_INFINITY, 1e-40, -1e-40, 2.0];
    for (ty, op) in [(F32, "maximum"), (F32, "minimum"), (F64, "maximum"), (BF16, "minimum")] {
        let value = |i: usize| match i % 97 {
            0 => f64::NAN,
            50 => -f64::NAN,
            _ => special[i * i / 7 % 10],
        };
        let case = rows(ty, &applying(op), [70, 19]).filled("x", value).filled("u", |i| value(i + 5)).exact();
        assert!(!case.check_as_is().fused().to_string().contains(" sort("));
    }
}

#[test]
fn a_histogram_is_counted_in_each_block() {
    for (ty, op) in [(S32, "add"), (F32, "add"), (U64, "maximum"), (S8, "xor"), (Pred, "or")] {
        let case = rows(ty, &applying(op), [9000, 1]).within(&["x", "u"], 0..=1).expect(Expect::Ulps(0));
        let compilation = case.compile_as_if_large(2);
        case.check_with(&[&compilation]);
        assert!(
            compilation.kernels().iter().any(|kernel| kernel.shared_bytes > 0),
            "{ty}: {:?}",
            compilation.kernels()
        );
    }
}

#[test]
fn combiners_without_an_atomic_scan_the_sorted_updates() {
    rows(S32, &applying("multiply"), [300, 5]).filled("u", |i| (2 * i + 1) as f64).check_as_is();
    rows(F32, &applying("subtract"), [300, 5]).within(&["x", "u"], -9..=9).expect(Expect::Ulps(0)).check_as_is();
}

/// With 23 places the rounds do all the work. With one, most is left for after them.
#[test]
fn any_combiner_sees_the_updates_in_order() {
    let hash = "k = TYPE[] constant(31)  m = TYPE[] multiply(a, k)  ROOT r = TYPE[] xor(m, b)";
    let case = rows(U32, hash, [700, 3]);
    let compilation = case.check_as_is();
    case.within(&["rows"], 7..=7).check_with(&[&compilation]);
}

#[test]
fn windows_that_overlap_in_part_meet_element_by_element() {
    let body = "x = s32[4,9,37] parameter(0)  starts = s8[4,80,2] parameter(1)  u = s32[4,3,80,5] parameter(2)
        r = s32[4,9,37] scatter(x, starts, u), update_window_dims={1,3}, inserted_window_dims={},
          scatter_dims_to_operand_dims={2,1}, input_batching_dims={0}, scatter_indices_batching_dims={0},
          index_vector_dim=2, to_apply=multiply_s32";
    Case::new(body).within(&["starts"], -1..=9).filled("u", |i| (2 * i + 1) as f64).check_as_is();
}

#[test]
fn packed_elements_are_stored_as_whole_bytes() {
    for ty in [S4, U2, F4E2M1FN] {
        let case = Case::typed(ty, "x = TYPE[6,256] parameter(0)  y = TYPE[6,256] reverse(x), dimensions={0}");
        let compilation = case.expect(Expect::Identical).options(|options| options.keep_ir = true).check();
        assert!(compilation.ir().iter().all(|ir| !ir.ttir.contains("atomic")), "{ty}");
    }
}

#[test]
fn packed_rows_that_start_inside_a_byte_leave_their_neighbours_alone() {
    let body = "x = TYPE[37,131] parameter(0)  u = TYPE[5,67] parameter(1)  row = s32[] parameter(2)
        column = s32[] parameter(3)  t = TYPE[131,37] transpose(x), dimensions={1,0}
        updated = TYPE[37,131] dynamic-update-slice(x, u, row, column)
        starts = s32[5,2] constant({{0,0}, {3,64}, {36,33}, {-1,2}, {4,65}})
        scattered = TYPE[37,131] scatter(x, starts, u), update_window_dims={1}, inserted_window_dims={0},
          scatter_dims_to_operand_dims={0,1}, index_vector_dim=1, unique_indices=true, to_apply=second";
    for (ty, column) in [(S4, 1), (S4, 64), (U2, 15), (F4E2M1FN, 7)] {
        let second = format!("second {{ a = {ty}[] parameter(0)  ROOT b = {ty}[] parameter(1) }}");
        let case = Case::calling(&second, &body.replace("TYPE", &ty.to_string())).any_bits();
        case.within(&["row"], 3..=3).within(&["column"], column..=column).expect(Expect::Identical).check();
    }
}

#[test]
fn large_scatters_of_rows_become_gathers() {
    let body = |ty: ElementType, op: &str| {
        format!(
            "x = {ty}[2,6,5,130] parameter(0)  u = {ty}[70,2,130] parameter(1)  points = s64[70,2] parameter(2)
             v = {ty}[2,9,5,130] parameter(3)  batched = u8[2,9] parameter(4)
             w = {ty}[40,6,5,130] parameter(5)  list = s32[40] parameter(6)
             three = {ty}[] constant(3)  fill = {ty}[2,6,5,130] broadcast(three), dimensions={{}}
             inner = {ty}[2,6,5,130] scatter(x, points, u), update_window_dims={{1,2}}, inserted_window_dims={{1,2}},
               scatter_dims_to_operand_dims={{2,1}}, index_vector_dim=1, to_apply={op}_{ty}
             along = {ty}[2,6,5,130] scatter(fill, batched, v), update_window_dims={{2,3}}, inserted_window_dims={{1}},
               scatter_dims_to_operand_dims={{1}}, input_batching_dims={{0}}, scatter_indices_batching_dims={{0}},
               index_vector_dim=2, to_apply={op}_{ty}
             crowded = {ty}[2,6,5,130] scatter(fill, list, w), update_window_dims={{1,2,3}}, inserted_window_dims={{0}},
               scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply={op}_{ty}"
        )
    };
    for (ty, op) in [(F32, "add"), (S32, "minimum")] {
        let case = Case::new(&body(ty, op)).within(&["x", "u", "v", "w"], -9..=9).expect(Expect::Ulps(0));
        let case = case.within(&["points", "batched"], -1..=6).within(&["list"], -1..=2);
        let compilation = case.compile_as_if_large(1);
        case.check_with(&[&compilation]);
        let fused = compilation.fused().to_string();
        assert!(["inner", "along", "crowded"].iter().all(|name| fused.contains(&format!("{name}.winners"))), "{fused}");
    }
}
