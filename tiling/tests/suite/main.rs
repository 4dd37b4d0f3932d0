//! Tiling and fusion, through the public interface.

mod calibration;
mod fusion;
mod graphs;
mod schedules;

use hlofuse_hlo_ir::Module;
use hlofuse_tiling::{Region, TiledComputation, TilingOptions};

/// A module of the reducers `sum` and `max` and an entry with this body.
fn module(body: &str) -> Module {
    let reducer =
        |name, op| format!("{name} {{ a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] {op}(a, b) }}");
    let text = format!("{}\n{}\nENTRY main {{ {body} }}", reducer("sum", "add"), reducer("max", "maximum"));
    text.parse().unwrap_or_else(|error| panic!("{error}"))
}

fn tiled(module: &Module) -> TiledComputation {
    TiledComputation::new(&Region::of(module, module.entry_id()), &TilingOptions::default()).unwrap()
}

fn softmax(rows: i64, columns: i64) -> Module {
    let (all, row) = (format!("f32[{rows},{columns}]"), format!("f32[{rows}]"));
    module(&format!(
        "x = {all} parameter(0)
         lowest = f32[] constant(-inf)
         zero = f32[] constant(0)
         peak = {row} reduce(x, lowest), dimensions={{1}}, to_apply=max
         peaks = {all} broadcast(peak), dimensions={{0}}
         shifted = {all} subtract(x, peaks)
         e = {all} exponential(shifted)
         total = {row} reduce(e, zero), dimensions={{1}}, to_apply=sum
         totals = {all} broadcast(total), dimensions={{0}}
         ROOT y = {all} divide(e, totals)"
    ))
}

/// Makes the rows of each matrix sum to one, then its columns, and so on in turns.
fn sinkhorn(batch: i64, side: i64, turns: usize) -> Module {
    let all = format!("f32[{batch},{side},{side}]");
    let turn = |i: usize| {
        let (summed, kept, next) = (2 - i % 2, 1 + i % 2, i + 1);
        format!(
            "s{i} = f32[{batch},{side}] reduce(x{i}, zero), dimensions={{{summed}}}, to_apply=sum
             b{i} = {all} broadcast(s{i}), dimensions={{0,{kept}}}
             x{next} = {all} divide(x{i}, b{i})\n"
        )
    };
    module(&format!("x0 = {all} parameter(0)  zero = f32[] constant(0)\n{}", (0..turns).map(turn).collect::<String>()))
}
