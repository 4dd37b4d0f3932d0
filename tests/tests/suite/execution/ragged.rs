//! Ragged dots, and their gradients.

use hlofuse_stream_executor::DeviceDescription;

use super::case::Case;

/// A ragged dot of `m` rows in `g` groups, and the gradients of its two factors.
fn with_gradients(ty: &str, [m, g, k, n]: [usize; 4]) -> Case {
    Case::new(&format!(
        "x = {ty}[{m},{k}] parameter(0)
        w = {ty}[{g},{k},{n}] parameter(1)
        dy = {ty}[{m},{n}] parameter(2)
        sizes = s32[{g}] parameter(3)
        y = {ty}[{m},{n}] ragged-dot(x, w, sizes), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}},
          lhs_ragged_dims={{0}}, rhs_group_dims={{0}}
        dx = {ty}[{m},{k}] ragged-dot(dy, w, sizes), lhs_contracting_dims={{1}}, rhs_contracting_dims={{2}},
          lhs_ragged_dims={{0}}, rhs_group_dims={{0}}
        dw = {ty}[{g},{k},{n}] ragged-dot(x, dy, sizes), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}},
          lhs_ragged_dims={{0}}"
    ))
}

#[test]
fn groups_of_any_sizes() {
    let mut case = with_gradients("bf16", [75, 4, 16, 24]);
    let compilation = case.compile();
    for sizes in [[20, 0, 54, 1], [0, 0, 0, 75], [1, 1, 1, 1], [0; 4], [70, -3, 70, i32::MAX]] {
        case = case.filled("sizes", |group| sizes[group].into());
        case.check_with(&[&compilation]);
    }
}

#[test]
fn tiles_scatter_a_result_that_goes_to_memory() {
    let mut case = Case::new(
        "x = s32[2,2048,2] parameter(0)
        w = s32[4,2,3] parameter(1)
        sizes = s32[2,4] parameter(2)
        y = s32[2,2048,3] ragged-dot(x, w, sizes), lhs_contracting_dims={2}, rhs_contracting_dims={1},
          lhs_ragged_dims={1}, rhs_group_dims={0}",
    );
    let compilation = case.compile();
    assert!(compilation.fused().to_string().contains(" scatter("));
    for sizes in [[130, 3, 123, 1792, 0, 2040, 0, 5], [2048, 9, 9, 9, 1, 0, 1, 300]] {
        case = case.filled("sizes", |group| sizes[group].into());
        case.check_with(&[&compilation]);
    }
}

#[test]
fn more_groups_than_rows() {
    let case = with_gradients("s32", [30, 40, 3, 2]).within(&["sizes"], 0..=2);
    case.check_with(&[&case.compile()]);
}

#[test]
fn a_nan_stays_in_its_group() {
    let case = with_gradients("f32", [20, 3, 4, 5]).filled("sizes", |group| [7.0, 6.0, 4.0][group]);
    let case = case.filled("x", |at| if matches!(at / 4, 7 | 19) { f64::NAN } else { at as f64 % 5.0 });
    case.check_with(&[&case.compile()]);
}

#[test]
fn batches_and_further_dimensions() {
    let case = Case::new(
        "x = s32[2,3,9,2,4] parameter(0)
        w = s32[4,5,2,3] parameter(1)
        y = s32[9,2,5,3,2] parameter(2)
        each = s32[2,3,3] parameter(3)
        all = u8[3] parameter(4)
        rows = s32[2,3,9,2,5] ragged-dot(x, w, each), lhs_batch_dims={0}, rhs_batch_dims={2},
          lhs_contracting_dims={4}, rhs_contracting_dims={0}, lhs_ragged_dims={2}, rhs_group_dims={3}
        depth = s32[3,2,4,5] ragged-dot(x, y, each), lhs_batch_dims={0}, rhs_batch_dims={1},
          lhs_contracting_dims={1,2,3}, rhs_contracting_dims={3,0,4}, lhs_ragged_dims={2}
        batch = s32[2,3,9,2,5,3] ragged-dot(x, w, all), lhs_batch_dims={0}, rhs_batch_dims={2},
          lhs_contracting_dims={4}, rhs_contracting_dims={0}, lhs_ragged_dims={0}",
    );
    let case = case.within(&["each", "all"], 0..=5);
    case.check_with(&[&case.compile()]);
}

#[test]
fn the_work_grows_with_the_rows_and_not_with_the_groups() {
    let [m, g, k, n] = [16_384, 16, 1024, 2048];
    let case = with_gradients("bf16", [m, g, k, n]);
    let compilation = case.compile_for(&case.module, &DeviceDescription::h100());
    let operations: u64 = compilation.kernels().iter().map(|kernel| kernel.operations).sum();
    // The gradient of the matrices may take twice the plain product's work.
    assert!(operations < (4.5 * (2 * m * k * n) as f64) as u64, "{operations}");
    assert!(compilation.peak_memory() < 1 << 30, "{}", compilation.peak_memory());
}
