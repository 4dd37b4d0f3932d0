//! Loops as steps and as one kernel, and state that stays where it is.

use hlofuse::{Compilation, Kind, LoopKernels, Override, Teamwork};
use hlofuse_hlo_ir::Computation;
use hlofuse_stream_executor::{Argument, Handlers};

use super::case::{Case, device, is_host};

/// A loop whose counter is `i`, and the instructions that start it from values with the names of its state.
struct Loop {
    computations: String,
    call: String,
}

/// `state` has a name, a type and the name of the next value for each element. The results are `{name}_{element}`.
/// `test` defines `more`; it and `work` see `i`, `zero`, `one` and the state.
fn repeat(name: &str, state: &[[&str; 3]], test: &str, work: &str) -> Loop {
    let column = |at: usize| Vec::from_iter(state.iter().map(|element| element[at])).join(", ");
    let ty = format!("(s32[], {})", column(1));
    let unpack = |from: &str, prefix: &str| {
        let line = |(index, [name, ty, _]): (usize, &[&str; 3])| {
            format!("{prefix}{name} = {ty} get-tuple-element({from}), index={index}\n")
        };
        String::from_iter((1..).zip(state).map(line))
    };
    let head = format!(
        "state = {ty} parameter(0)  i = s32[] get-tuple-element(state), index=0
         zero = s32[] constant(0)  one = s32[] constant(1)\n{}",
        unpack("state", "")
    );
    Loop {
        computations: format!(
            "{name}_test {{ {head} {} }}
             {name}_body {{ {head} {work}\n after = s32[] add(i, one)\n ROOT out = {ty} tuple(after, {}) }}\n",
            test.replace("more =", "ROOT more ="),
            column(2)
        ),
        call: format!(
            "{name}_first = s32[] constant(0)
             {name}_start = {ty} tuple({name}_first, {})
             {name} = {ty} while({name}_start), condition={name}_test, body={name}_body\n{}",
            column(0),
            unpack(name, &format!("{name}_"))
        ),
    }
}

fn times(count: i64) -> String {
    format!("end = s32[] constant({count})  more = pred[] compare(i, end), direction=LT")
}

/// An entry that takes the loop's state, and returns the last one.
fn case(state: &[[&str; 3]], test: &str, work: &str, callees: &str) -> Case {
    let Loop { computations, call } = repeat("last", state, test, work);
    let parameter = |(number, [name, ty, _]): (usize, &[&str; 3])| format!("{name} = {ty} parameter({number})\n");
    let parameters = String::from_iter(state.iter().enumerate().map(parameter));
    Case::calling(&[callees, &computations].concat(), &[parameters, call].concat())
}

fn count(compilation: &Compilation, kind: Kind) -> usize {
    compilation.kernels().iter().filter(|report| report.kind == kind).count()
}

/// The reasons for the copies that are made more than once in a run, or may be.
fn repeated_copies(compilation: &Compilation) -> Vec<&str> {
    let repeated = compilation.kernels().iter().filter(|it| it.launches > 1 || it.launches_depend_on_data);
    repeated.filter(|it| it.kind == Kind::Copy).map(|it| it.reason.as_str()).collect()
}

/// Checks the loop as steps, and as one kernel with each teamwork. Returns the steps.
#[track_caller]
fn check_every_form(case: Case) -> Compilation {
    check_forms(case, &[Teamwork::Independent, Teamwork::Cluster, Teamwork::Grid])
}

#[track_caller]
fn check_forms(mut case: Case, teamworks: &[Teamwork]) -> Compilation {
    let has_clusters = device().description().max_cluster_size > 1;
    let mut compilations = Vec::new();
    for &teamwork in teamworks.iter().filter(|&&it| has_clusters || it != Teamwork::Cluster) {
        case = case.options(|options| options.loop_kernels = LoopKernels::Always(teamwork));
        compilations.push(case.compile());
        assert_eq!(count(compilations.last().unwrap(), Kind::LoopKernel), 1, "{teamwork:?}");
    }
    case = case.options(|options| options.loop_kernels = LoopKernels::Never);
    compilations.push(case.compile());
    case.check_with(&Vec::from_iter(&compilations));
    compilations.pop().unwrap()
}

/// Every element of the next state needs a whole row of the last.
fn recurrence(trips: i64) -> Case {
    let state = [["h", "s32[12,40]", "next"], ["w", "s32[40,40]", "w"], ["log", "s32[8,12,40]", "logged"]];
    let work = "mixed = s32[12,40] dot(h, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        next = s32[12,40] xor(mixed, h)
        row = s32[1,12,40] reshape(next)
        logged = s32[8,12,40] dynamic-update-slice(log, row, i, zero, zero)";
    case(&state, &times(trips), work, "")
}

#[test]
fn a_recurrence_takes_turns_between_two_buffers() {
    for trips in [5, 8] {
        assert_eq!(repeated_copies(&check_every_form(recurrence(trips))), [""; 0]);
    }
}

#[test]
fn a_row_is_scattered_by_the_kernel_that_computes_it() {
    // As in a Runge-Kutta method. The last two stages are out of range, and change no row.
    let state = [["stages", "s32[50,5,24]", "updated"], ["slope", "s32[50,24]", "next"]];
    let work = "mixed = s32[50,24] reduce(stages, zero), dimensions={1}, to_apply=add_s32
        mirrored = s32[50,24] reverse(mixed), dimensions={0,1}
        next = s32[50,24] multiply(mixed, mirrored)
        row = s32[50,24] not(next)
        at = s32[1] reshape(i)
        updated = s32[50,5,24] scatter(stages, at, row), update_window_dims={0,1}, inserted_window_dims={1},
          scatter_dims_to_operand_dims={1}, index_vector_dim=0, unique_indices=true, to_apply=add_s32";
    let case = case(&state, &times(7), work, "")
        .options(|options| _ = options.overrides.insert("mixed".into(), Override::Store));
    let steps = check_every_form(case);
    let is_joint = |(_, body): (_, &Computation)| {
        let stores_slope = body.result_shape().leaves().iter().any(|array| array.dims() == [50, 24]);
        stores_slope && body.iter().any(|(_, it)| it.op.opcode() == "scatter")
    };
    assert!(steps.fused().computations().any(is_joint), "{}", steps.fused());
    assert_eq!(repeated_copies(&steps), [""; 0]);
}

/// Its end depends on a reduction over all the state, which neighbours exchange.
fn relaxation() -> Case {
    let state = [["x", "u32[60,70]", "next"], ["most", "u32[]", "greatest"]];
    let test = "small = u32[] constant(100000)  more = pred[] compare(most, small), direction=GT";
    let work = "none = u32[] constant(0)
        upper = u32[59,70] slice(x), slice={[0:59], [0:70]}
        below = u32[60,70] pad(upper, none), padding=1_0x0_0
        mirrored = u32[60,70] reverse(x), dimensions={0,1}
        both = u32[60,70] or(below, mirrored)
        three = u32[] constant(3)
        threes = u32[60,70] broadcast(three), dimensions={}
        next = u32[60,70] shift-right-logical(both, threes)
        greatest = u32[] reduce(next, none), dimensions={0,1}, to_apply=maximum_u32";
    case(&state, test, work, "").filled("x", |at| at as f64 * 999_983.0)
}

#[test]
fn a_loop_ends_on_a_reduction() {
    check_every_form(relaxation().filled("most", |_| 1e9));
    check_every_form(relaxation().filled("most", |_| 0.0));
}

/// The first two are unrolled, and the length of the last is a prime.
#[test]
fn a_scan_of_scalars_is_one_launch() {
    for (length, at) in [(300, "add(i, zero)"), (256, "subtract(end, i)"), (257, "add(i, zero)")] {
        let array = format!("s32[{length}]");
        let state = [["sum", "s32[]", "next"], ["xs", &array, "xs"], ["ys", &array, "logged"]];
        let work = format!(
            "end = s32[] constant({})  at = s32[] {at}
             cell = s32[1] dynamic-slice(xs, at), dynamic_slice_sizes={{1}}
             x = s32[] reshape(cell)
             twice = s32[] add(sum, sum)
             next = s32[] subtract(x, twice)
             y = s32[1] reshape(next)
             logged = {array} dynamic-update-slice(ys, y, at)",
            length - 1
        );
        let scan = || case(&state, &times(length), &work, "");
        assert!(scan().compile().kernels().iter().all(|report| report.launches == 1));
        let steps = check_forms(scan(), &[Teamwork::Independent]);
        assert_eq!(steps.kernels().iter().any(|report| report.launches > 64), length == 257);
    }
}

/// The inner loop's length and the branch depend on data, and the two arrays change places.
fn nest() -> Case {
    let array = "s32[33,33]";
    let inner = repeat(
        "inner",
        &[["a", array, "b"], ["b", array, "mixed"], ["n", "s32[]", "n"]],
        "more = pred[] compare(i, n), direction=LT",
        "turned = s32[33,33] transpose(a), dimensions={1,0}  mixed = s32[33,33] subtract(turned, b)",
    );
    let branches = "flip { x = s32[33,33] parameter(0)  ROOT y = s32[33,33] reverse(x), dimensions={0} }
        keep { ROOT x = s32[33,33] parameter(0) }\n";
    let work = format!(
        "{} fewer = s32[] subtract(n, one)
         chosen = s32[33,33] conditional(fewer, inner_b, inner_a, b), branch_computations={{flip, keep, flip}}",
        inner.call
    );
    let state = [["a", array, "chosen"], ["b", array, "inner_a"], ["n", "s32[]", "fewer"]];
    case(&state, &times(5), &work, &[branches, &inner.computations].concat()).filled("n", |_| 3.0)
}

#[test]
fn nested_loops_swap_and_share_state() {
    check_every_form(nest());
}

#[test]
fn the_host_does_not_wait_for_a_loop_or_a_branch() {
    let device = device();
    let stream = device.new_stream().unwrap();
    for case in [nest(), relaxation().filled("most", |_| 1e9), recurrence(if is_host() { 3 } else { 20_001 })] {
        let as_kernel = case.execute(&case.compile());
        let case = case.options(|options| options.loop_kernels = LoopKernels::Never);
        let loaded = device.load_shared(case.compile().program(), &Handlers::default()).unwrap();
        // Every run has other buffers, so the graphs are patched.
        let runs = [(); 4].map(|()| {
            let upload = |bytes| Argument::Kept(stream.upload(bytes).unwrap());
            let arguments = Vec::from_iter(case.arguments.iter().map(|argument| upload(argument.bytes())));
            (loaded.execute(&arguments, &stream).unwrap().results, arguments)
        });
        for (result, expected) in runs.iter().flat_map(|(results, _)| results.iter().zip(&as_kernel)) {
            let mut bytes = vec![0; expected.bytes().len()];
            result.download(&mut bytes).unwrap();
            assert!(bytes == expected.bytes());
        }
        assert_eq!((loaded.graph_refusal(), loaded.graph_statistics().host_waits), (None, 0));
    }
}

/// As a scan over layers has it: a layer's cache is sliced out of one stack, updated, and stacked into another.
#[test]
fn a_stacked_cache_is_updated_where_it_lies() {
    let stack = "s32[3,16,50]";
    let layers = repeat(
        "layers",
        &[["cache", stack, "cache"], ["fresh", stack, "stacked"], ["x", "s32[50]", "y"], ["at", "s32[]", "at"]],
        &times(3),
        "slab = s32[1,16,50] dynamic-slice(cache, i, zero, zero), dynamic_slice_sizes={1,16,50}
         old = s32[16,50] reshape(slab)
         row = s32[1,50] reshape(x)
         new = s32[16,50] dynamic-update-slice(old, row, at, zero)
         y = s32[50] reduce(new, zero), dimensions={0}, to_apply=add_s32
         back = s32[1,16,50] reshape(new)
         stacked = s32[3,16,50] dynamic-update-slice(fresh, back, i, zero, zero)",
    );
    let work = format!("fresh = {stack} broadcast(zero), dimensions={{}}  at = s32[] add(i, one)\n{}", layers.call);
    let state = [["cache", stack, "layers_fresh"], ["x", "s32[50]", "layers_x"]];
    let steps = check_every_form(case(&state, &times(4), &work, &layers.computations));
    let moved = steps.kernels().iter().filter(|report| report.launches > 1).map(|report| report.memory_bytes);
    assert!(moved.max() < Some(2 * 16 * 50 * 4), "{:#?}", steps.kernels());
}

#[test]
fn a_row_is_read_before_the_kernel_that_updates_its_array() {
    let work = "two = s32[] add(one, one)  before = s32[] subtract(i, two)
        old = s32[1,600] dynamic-slice(table, before, zero), dynamic_slice_sizes={1,600}
        new = s32[1,600] reverse(old), dimensions={1}
        next = s32[9,600] dynamic-update-slice(table, new, i, zero)";
    let steps = check_forms(case(&[["table", "s32[9,600]", "next"]], &times(7), work, ""), &[Teamwork::Independent]);
    assert_eq!(repeated_copies(&steps), [""; 0]);
}

/// Backwards through time: the gradients of two weights, one of them transposed, and of the inputs.
#[test]
fn thin_products_are_taken_after_the_loop() {
    let (stack, weight) = ("f32[8,2,16]", "f32[16,16]");
    let state = [
        ["h", "f32[2,16]", "g"],
        ["xs", stack, "xs"],
        ["ys", stack, "ys"],
        ["w", weight, "w"],
        ["dw", weight, "more_dw"],
        ["du", weight, "more_du"],
        ["dxs", stack, "more_dxs"],
    ];
    let work = "seven = s32[] constant(7)  t = s32[] subtract(seven, i)
        x_row = f32[1,2,16] dynamic-slice(xs, t, zero, zero), dynamic_slice_sizes={1,2,16}  x = f32[2,16] reshape(x_row)
        y_row = f32[1,2,16] dynamic-slice(ys, t, zero, zero), dynamic_slice_sizes={1,2,16}  y = f32[2,16] reshape(y_row)
        g = f32[2,16] subtract(y, h)  turned = f32[16,2] transpose(g), dimensions={1,0}
        outer = f32[16,16] dot(turned, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        more_dw = f32[16,16] add(dw, outer)
        other = f32[16,16] dot(y, g), lhs_contracting_dims={0}, rhs_contracting_dims={0}
        back = f32[16,16] transpose(other), dimensions={1,0}  more_du = f32[16,16] add(back, du)
        dx = f32[2,16] dot(g, w), lhs_contracting_dims={1}, rhs_contracting_dims={1}  dx_row = f32[1,2,16] reshape(dx)
        more_dxs = f32[8,2,16] dynamic-update-slice(dxs, dx_row, t, zero, zero)";
    for strict in [false, true] {
        let case = case(&state, &times(8), work, "").within(&state.map(|element| element[0]), -3..=3).exact();
        let steps = case.strict(strict).options(|options| options.loop_kernels = LoopKernels::Never).check();
        let mut repeated = steps.kernels().iter().filter(|it| it.launches > 1).flat_map(|it| &it.instructions);
        assert_eq!(repeated.any(|name| ["outer", "other", "dx"].contains(&name.as_str())), strict);
    }
}

/// Momentum, with each result in its argument's buffer, whether the module says which or only that it may.
#[test]
fn donated_state_is_not_copied() {
    let pairs = "input_output_alias={ {0}: (0, {}, may-alias), {1}: (1, {}, may-alias) }";
    for header in [pairs, "buffer_donor={ (0, {}), (1, {}) }"] {
        let compilation = Case::module(&format!(
            "HloModule momentum, {header}
            ENTRY main {{
              weights = f32[300,301] parameter(0)
              speed = f32[300,301] parameter(1)
              gradient = f32[300,301] parameter(2)
              decayed = f32[300,301] multiply(weights, gradient)
              faster = f32[300,301] add(speed, decayed)
              moved = f32[300,301] subtract(weights, faster)
              ROOT out = (f32[300,301], f32[300,301]) tuple(moved, faster)
            }}"
        ))
        .check();
        assert_eq!((compilation.kernels().len(), compilation.peak_memory() / (300 * 301 * 4)), (1, 3), "{header}");
    }
}

/// Every thread reads the count, and the running mean follows a reduction whose result is needed too.
#[test]
fn small_donated_state_is_not_copied() {
    let compilation = Case::module(
        "HloModule counted, input_output_alias={ {0}: (0, {}, may-alias), {1}: (1, {}, may-alias), {2}: (2, {}, may-alias) }
        add { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT c = s32[] add(a, b) }
        ENTRY main {
          weights = s32[300,301] parameter(0)
          count = s32[] parameter(1)
          running = s32[300] parameter(2)
          one = s32[] constant(1)
          later = s32[] add(count, one)
          rates = s32[300,301] broadcast(later), dimensions={}
          moved = s32[300,301] multiply(weights, rates)
          sums = s32[300] reduce(weights, one), dimensions={1}, to_apply=add
          squares = s32[300] multiply(running, running)
          mean = s32[300] subtract(squares, sums)
          ROOT out = (s32[300,301], s32[], s32[300], s32[300]) tuple(moved, later, mean, sums)
        }",
    )
    .check();
    assert_eq!(count(&compilation, Kind::Copy), 0, "{}", compilation.fused());
}

#[test]
fn a_result_in_another_layout_is_copied_into_place_only_if_it_must_be() {
    for (kind, copies) in [("may", 0), ("must", 1)] {
        let compilation = Case::module(&format!(
            "HloModule turned, input_output_alias={{ {{}}: (0, {{}}, {kind}-alias) }}
            ENTRY main {{ x = s32[70,90]{{1,0}} parameter(0)  ROOT y = s32[70,90]{{0,1}} not(x) }}"
        ))
        .check();
        assert_eq!(count(&compilation, Kind::Copy), copies);
    }
}

#[test]
fn copies_that_follow_each_other_share_a_launch() {
    let body = "a = s32[1000] parameter(0)  b = s8[77] parameter(1)  c = f16[] parameter(2)
        all = (s32[1000], s8[77], f16[], s8[77]) tuple(a, b, c, b)";
    let compilation = Case::new(body).any_bits().exact().check();
    assert_eq!((compilation.kernels().len(), count(&compilation, Kind::Copy)), (1, 1));
}

#[test]
fn small_copies_that_wait_for_each_other_share_one_too() {
    let compilation = Case::module(
        "HloModule rotated, input_output_alias={ {0}: (0, {}, must-alias), {1}: (1, {}, must-alias), {2}: (2, {}, must-alias) }
        ENTRY main {
          a = s32[1001] parameter(0)  b = s32[1001] parameter(1)  c = s32[1001] parameter(2)
          ROOT all = (s32[1001], s32[1001], s32[1001]) tuple(b, c, a)
        }",
    )
    .any_bits()
    .check();
    assert_eq!((compilation.kernels().len(), count(&compilation, Kind::Copy)), (1, 1));
}

#[test]
fn costly_invariants_are_computed_before_the_loop() {
    let state = [["x", "s32[12,40]", "next"], ["w", "s32[40,40]", "w"]];
    let work = "square = s32[40,40] dot(w, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        next = s32[12,40] dot(x, square), lhs_contracting_dims={1}, rhs_contracting_dims={0}";
    for trips in [0, 3] {
        let steps = case(&state, &times(trips), work, "").options(|it| it.loop_kernels = LoopKernels::Never).check();
        let mut squaring = steps.kernels().iter().filter(|it| it.instructions.iter().any(|name| name == "square"));
        assert!(squaring.all(|it| it.launches == 1));
    }
}
