//! The benchmark's results as an SVG chart: for each workload, each side's time over the floor.

use crate::table::Row;

const WIDTH: f64 = 760.0;
const LEFT: f64 = 140.0;
const TOP: f64 = 56.0;
const ROW_HEIGHT: f64 = 18.0;
/// The axis is logarithmic, and runs from a little under the floor to this many times it.
const MOST: f64 = 20.0;
const LEAST: f64 = 0.9;
const TICKS: [f64; 7] = [1.0, 1.5, 2.0, 3.0, 5.0, 10.0, 20.0];

/// A side's name in `peers.py`, its label, its colour, and its mark as a path from its centre.
const SIDES: [(&str, &str, &str, &str); 3] = [
    ("xla", "XLA", "#d55e00", "m-4 -4h8v8h-8z"),
    ("torch", "torch.compile", "#009e73", "m0 -5l5 9h-10z"),
    ("", "hlofuse", "#0050a0", "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0 -8 0"),
];

fn x_of(ratio: f64) -> f64 {
    LEFT + (WIDTH - LEFT - 20.0) * (ratio.clamp(LEAST, MOST) / LEAST).log(MOST / LEAST)
}

/// Rows with no floor are left out.
pub fn render(rows: &[Row]) -> String {
    let rows: Vec<_> = rows.iter().filter_map(|row| Some((row, row.floor_us?))).collect();
    let bottom = TOP + ROW_HEIGHT * rows.len() as f64;
    let height = bottom + 44.0;
    let text = |x: f64, y: f64, anchor, words: &str| {
        format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
    };
    let mark = |x: f64, y: f64, colour, path| format!(r#"<path d="M{x:.1} {y:.1}{path}" fill="{colour}"/>"#);
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">"#
        ),
        format!(r#"<rect width="{WIDTH}" height="{height}" fill="white"/>"#),
        text((LEFT + WIDTH) / 2.0, bottom + 34.0, "middle", "Time over the hardware's floor (less is better)"),
    ];
    for (place, (_, label, colour, path)) in SIDES.iter().rev().enumerate() {
        let x = LEFT + 110.0 * place as f64;
        parts.extend([mark(x, 24.0, colour, path), text(x + 10.0, 28.0, "start", label)]);
    }
    for tick in TICKS {
        parts.push(format!(r#"<path d="M{:.1} {TOP}V{bottom}" stroke="silver"/>"#, x_of(tick)));
        parts.push(text(x_of(tick), bottom + 15.0, "middle", &format!("{tick}×")));
    }
    for (place, (row, floor_us)) in rows.into_iter().enumerate() {
        let y = TOP + ROW_HEIGHT * (place as f64 + 0.5);
        parts.push(text(LEFT - 8.0, y + 4.0, "end", row.name));
        parts.push(format!(r#"<path d="M{LEFT} {y}H{}" stroke="whitesmoke"/>"#, x_of(MOST)));
        for (peer, _, colour, path) in &SIDES {
            let time = if peer.is_empty() { row.shown().map(|it| it.device_us) } else { row.best_of(&[peer]) };
            parts.extend(time.map(|time| mark(x_of(time / floor_us), y, colour, path)));
        }
    }
    parts.join("\n") + "\n</svg>\n"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::PeerTime;

    #[test]
    fn a_time_is_marked_at_its_ratio_to_the_floor() {
        let peers = vec![PeerTime { peer: "xla".into(), device_us: 30.0, compile_s: 1.0 }];
        let chart = render(&[Row { floor_us: Some(10.0), peers, ..Row::new("timed", "g") }, Row::new("absent", "g")]);
        let [tick, mark] = ["56V", "65.0m-4 -4"].map(|rest| format!("M{:.1} {rest}", x_of(3.0)));
        assert!(chart.contains(&tick) && chart.contains(&mark) && !chart.contains("absent"), "{chart}");
    }
}
