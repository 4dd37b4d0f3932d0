//! Operations whose positions are data: dynamic slices, gather, scatter and sort.

use hlofuse_hlo_ir::ElementType::{self, *};

use super::case::Case;
use super::judge::Expect;
use super::values::{Random, from_bits, special_bits, types};

#[test]
fn dynamic_starts_of_every_type_are_clamped() {
    let body = "x = f32[7,300] parameter(0)
        update = f32[2,45] parameter(1)
        row = TYPE[] parameter(2)
        column = TYPE[] parameter(3)
        window = f32[3,70] dynamic-slice(x, row, column), dynamic_slice_sizes={3,70}
        updated = f32[7,300] dynamic-update-slice(x, update, row, column)";
    for ty in types(ElementType::is_integer) {
        let mut case = Case::typed(ty, body).exact();
        let (starts, compilation) = (special_bits(ty), case.compile());
        for (i, &row) in starts.iter().enumerate() {
            case = case
                .with("row", from_bits(ty, &[row]))
                .with("column", from_bits(ty, &[starts[(i + 3) % starts.len()]]));
            case.check_with(&[&compilation]);
        }
    }
}

#[test]
fn dynamic_slices_of_every_storage() {
    let body = "x = TYPE[9,131] parameter(0)
        update = TYPE[3,33]{0,1} parameter(1)
        row = s32[] parameter(2)
        column = s32[] parameter(3)
        window = TYPE[4,64] dynamic-slice(x, row, column), dynamic_slice_sizes={4,64}
        inner = TYPE[2,5] dynamic-slice(window, row, column), dynamic_slice_sizes={2,5}
        first = TYPE[9,131] dynamic-update-slice(x, update, row, column)
        second = TYPE[9,131] dynamic-update-slice(first, window, column, row)";
    for ty in [S4, U2, Pred, F16, C128] {
        Case::typed(ty, body)
            .any_bits()
            .within(&["row"], 1..=1)
            .within(&["column"], 7..=7)
            .expect(Expect::Identical)
            .check();
    }
}

/// Each update reads the array that it overwrites, at other places.
#[test]
fn updates_in_place_read_the_old_values() {
    let text = "HloModule in_place, input_output_alias={ {0}: (0, {}, may-alias), {1}: (1, {}, may-alias), {2}: (2, {}, may-alias) }
        ENTRY main {
          x = s32[40000] parameter(0)
          y = s32[150,150] parameter(1)
          z = s32[9,3000] parameter(2)
          start = s32[] parameter(3)
          zero = s32[] constant(0)
          head = s32[30000] slice(x), slice={[0:30000]}
          inverted = s32[30000] not(head)
          shifted = s32[40000] dynamic-update-slice(x, inverted, start)
          turned = s32[150,150] transpose(y), dimensions={1,0}
          mixed = s32[150,150] subtract(y, turned)
          row = s32[1,3000] dynamic-slice(z, start, zero), dynamic_slice_sizes={1,3000}
          doubled = s32[1,3000] add(row, row)
          stored = s32[9,3000] dynamic-update-slice(z, doubled, start, zero)
          ROOT out = (s32[40000], s32[150,150], s32[9,3000], s32[1,3000]) tuple(shifted, mixed, stored, row)
        }";
    Case::module(text).within(&["start"], 5..=5).check();
}

#[test]
fn gathers() {
    let body = "x = TYPE[23,9,37] parameter(0)
        list = INDEX[50] parameter(1)
        points = INDEX[4,2,11] parameter(2)
        batched = INDEX[23,6,1] parameter(3)
        rows = TYPE[50,9,37] gather(x, list), offset_dims={1,2}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1, slice_sizes={1,9,37}
        columns = TYPE[23,9,50] gather(x, list), offset_dims={0,1}, collapsed_slice_dims={2}, start_index_map={2}, index_vector_dim=1, slice_sizes={23,9,1}
        boxes = TYPE[3,4,2,11,5] gather(x, points), offset_dims={0,2,4}, collapsed_slice_dims={}, start_index_map={2,0}, index_vector_dim=1, slice_sizes={3,2,5}
        along = TYPE[23,6,9] gather(x, batched), offset_dims={2}, collapsed_slice_dims={2}, start_index_map={2}, operand_batching_dims={0}, start_indices_batching_dims={0}, index_vector_dim=2, slice_sizes={1,9,1}";
    for (ty, index) in [(F32, S32), (BF16, S64), (S4, U8), (C64, S8), (Pred, U64)] {
        let case = Case::typed(ty, &body.replace("INDEX", index.name()));
        case.within(&["list", "points", "batched"], -3..=40).expect(Expect::Identical).check();
        if ty.is_float() {
            Case::typed(ty, &body.replace("INDEX", index.name())).expect(Expect::Identical).check();
        }
    }
}

#[test]
fn gathers_among_other_operations() {
    Case::new(
        "table = s32[31,70] parameter(0)
        first = s32[19] parameter(1)
        second = s32[45] parameter(2)
        zero = s32[] constant(0)
        inverted = s32[31,70] not(table)
        chosen = s32[45] gather(first, second), offset_dims={}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1, slice_sizes={1}
        moved = s32[45] subtract(chosen, second)
        rows = s32[45,70] gather(inverted, moved), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1, slice_sizes={1,70}
        bag = s32[70] reduce(rows, zero), dimensions={0}, to_apply=add_s32
        sums = s32[45] reduce(rows, zero), dimensions={1}, to_apply=add_s32",
    )
    .within(&["first", "second"], -3..=40)
    .check();
}

const ROWS: &str =
    "update_window_dims={1}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1";

fn row_scatters(ty: ElementType, combiners: &str, attributes: &str) -> String {
    let line =
        |name| format!("by.{name} = {ty}[29,37] scatter(x, rows, updates), {ROWS}{attributes}, to_apply={name}_{ty}\n");
    let scatters: String = combiners.split(' ').map(line).collect();
    format!("x = {ty}[29,37] parameter(0)\nrows = s32[32] parameter(1)\nupdates = {ty}[32,37] parameter(2)\n{scatters}")
}

/// Small whole numbers make the order of colliding updates immaterial.
#[test]
fn scatters_with_colliding_and_stray_indices() {
    let (arithmetic, bitwise) = ("add multiply maximum minimum", "add multiply maximum minimum and or xor");
    let cases = [
        (S32, bitwise),
        (U64, bitwise),
        (S8, arithmetic),
        (U16, "add maximum"),
        (S4, "add minimum"),
        (Pred, "and or"),
        (F32, arithmetic),
        (F64, "add maximum"),
        (BF16, "add minimum"),
        (F16, "add"),
        (F8E4M3FN, "maximum"),
        (C64, "add"),
    ];
    for (ty, combiners) in cases {
        let case = Case::new(&row_scatters(ty, combiners, "")).within(&["rows"], -3..=32).expect(Expect::Ulps(0));
        if ty.integer_range().is_some() { case } else { case.within(&["x", "updates"], -3..=3) }.check();
    }
}

#[test]
fn scatters_with_unique_indices_take_any_combiner() {
    let combiners = "set_TYPE {\na = TYPE[] parameter(0)\nROOT b = TYPE[] parameter(1)\n}
        keep_TYPE {\nROOT a = TYPE[] parameter(0)\nb = TYPE[] parameter(1)\n}
        less_TYPE {\na = TYPE[] parameter(0)\nb = TYPE[] parameter(1)\nROOT c = TYPE[] subtract(b, a)\n}";
    for (ty, promise) in [(F32, true), (F32, false), (U4, true), (U4, false), (BF16, true), (C128, false)] {
        let order = Random::new(1).permutation(32);
        let body = row_scatters(ty, "set keep less add", &format!(", unique_indices={promise}"));
        let case = Case::calling(&combiners.replace("TYPE", ty.name()), &body);
        case.filled("rows", |i| order[i] as f64 - 1.0).exact().check();
    }
}

#[test]
fn windows_at_unique_indices_may_overlap_in_a_sum() {
    let body = "x = f32[500] parameter(0)
        starts = s32[40,1] parameter(1)
        windows = f32[40,32] parameter(2)
        sums = f32[500] scatter(x, starts, windows), update_window_dims={1}, inserted_window_dims={}, scatter_dims_to_operand_dims={0}, index_vector_dim=1, unique_indices=true, to_apply=add_f32";
    let case = Case::new(body).filled("starts", |i| i as f64).within(&["x", "windows"], -3..=3);
    let compilation = case.expect(Expect::Ulps(0)).options(|options| options.keep_ir = true).check();
    // The host platform would not show the race.
    assert!(compilation.ir()[0].ttir.contains("tt.atomic_rmw"));
}

#[test]
fn scatters_of_windows_points_and_batches() {
    let body = "x = s32[23,9,37] parameter(0)
        corners = INDEX[4,2,11] parameter(1)
        boxes = s32[3,4,2,11,5] parameter(2)
        points = INDEX[700,3] parameter(3)
        values = s32[700] parameter(4)
        batched = INDEX[6,23,1] parameter(5)
        lines = s32[6,23,9]{0,2,1} parameter(6)
        windows = s32[23,9,37] scatter(x, corners, boxes), update_window_dims={0,2,4}, inserted_window_dims={}, scatter_dims_to_operand_dims={2,0}, index_vector_dim=1, to_apply=add_s32
        single = s32[23,9,37]{0,1,2} scatter(x, points, values), update_window_dims={}, inserted_window_dims={0,1,2}, scatter_dims_to_operand_dims={0,1,2}, index_vector_dim=1, to_apply=multiply_s32
        inverted = s32[6,23,9] not(lines)
        along = s32[23,9,37] scatter(x, batched, inverted), update_window_dims={2}, inserted_window_dims={2}, scatter_dims_to_operand_dims={2}, input_batching_dims={0}, scatter_indices_batching_dims={1}, index_vector_dim=2, to_apply=maximum_s32
        after = s32[23,9,37] xor(along, x)";
    for index in ["s32", "u8", "s64"] {
        let case = Case::new(&body.replace("INDEX", index));
        case.within(&["corners", "batched"], -3..=38).within(&["points"], -1..=10).check();
    }
    // An index whose low 32 bits are in range is still outside.
    let case = Case::new(&body.replace("INDEX", "s64")).within(&["points"], 0..=8);
    case.filled("batched", |i| (i % 3) as f64 * 2f64.powi(32) + (i % 37) as f64).check();
}

#[test]
fn a_scatter_into_several_arrays() {
    let combiner = "both {
          a = f32[] parameter(0)
          i = s8[] parameter(1)
          b = f32[] parameter(2)
          j = s8[] parameter(3)
          wins = pred[] compare(a, b), direction=GT
          c = f32[] select(wins, a, b)
          k = s8[] select(wins, i, j)
          ROOT r = (f32[], s8[]) tuple(c, k)
        }";
    let body = format!(
        "x = f32[11,19] parameter(0)
        y = s8[11,19] parameter(1)
        rows = s32[40] parameter(2)
        u = f32[40,19] parameter(3)
        v = s8[40,19] parameter(4)
        best = (f32[11,19], s8[11,19]) scatter(x, y, rows, u, v), {ROWS}, to_apply=both"
    );
    Case::calling(combiner, &body).within(&["rows"], -1..=11).exact().check();
}

#[test]
fn a_deterministic_scatter_gives_the_same_bits_every_time() {
    let body = format!(
        "x = f32[5,33] parameter(0)
        rows = s32[600] parameter(1)
        updates = f32[600,33] parameter(2)
        sums = f32[5,33] scatter(x, rows, updates), {ROWS}, to_apply=add_f32"
    );
    let case = Case::new(&body).within(&["rows"], -1..=5).options(|options| options.deterministic = true);
    let compilation = case.check();
    let first = case.execute(&compilation);
    (0..3).for_each(|_| assert_eq!(case.execute(&compilation), first));
}

#[test]
fn sorts() {
    let comparators = "ascending {
          a = TYPE[] parameter(0)
          b = TYPE[] parameter(1)
          ROOT r = pred[] compare(a, b), direction=LT ORDER
        }
        by_key {
          a = TYPE[] parameter(0)
          b = TYPE[] parameter(1)
          i = s32[] parameter(2)
          j = s32[] parameter(3)
          ROOT r = pred[] compare(a, b), direction=GT ORDER
        }";
    let body = "x = TYPE[5,131] parameter(0)
        long = TYPE[1500] parameter(1)
        rows = TYPE[5,131] sort(x), dimensions={1}, to_apply=ascending
        columns = TYPE[5,131] sort(x), dimensions={0}, to_apply=ascending
        count = s32[1500] iota(), iota_dimension=0
        ranked = (TYPE[1500], s32[1500]) sort(long, count), dimensions={0}, is_stable=true, to_apply=by_key";
    for (ty, order) in [(S8, ""), (F32, ", type=TOTALORDER"), (BF16, "")] {
        let [comparators, body] =
            [comparators, body].map(|text| text.replace("TYPE[", &format!("{ty}[")).replace(" ORDER", order));
        Case::calling(&comparators, &body).within(&["long"], -50..=50).exact().check();
    }
}

/// The updates have the window's dimension first, so their order in memory is not that of the indices.
#[test]
fn of_windows_that_overlap_in_part_the_last_comes_last() {
    let overwrite = "ROOT b = s32[] parameter(1)";
    let subtract = "b = s32[] parameter(1)  ROOT c = s32[] subtract(b, a)";
    for (combine, count, second) in [(overwrite, 3, 10), (overwrite, 100, 10), (subtract, 3, 9), (subtract, 100, 9)] {
        let combiner = format!("combine {{ a = s32[] parameter(0)  {combine} }}");
        let body = format!(
            "x = s32[{size}] parameter(0)  starts = s32[{count}] parameter(1)  windows = s32[2,{count}] parameter(2)
             y = s32[{size}] scatter(x, starts, windows), update_window_dims={{0}}, inserted_window_dims={{}},
               scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply=combine",
            size = count + 1
        );
        let case = Case::calling(&combiner, &body).filled("x", |_| 0.0).filled("starts", |at| at as f64);
        let case = case.filled("windows", |at| if at < count { 10.0 } else { 1.0 }).exact();
        let results = case.execute(&case.check());
        assert_eq!(results[0].get_i64(1), second, "{combine}");
    }
}
