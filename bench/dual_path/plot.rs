//! Draws slowdown against nesting depth, with a panel for each workload.

const WIDTH: f64 = 190.0;
const HEIGHT: f64 = 200.0;
const LEFT: f64 = 36.0;
const TOP: f64 = 56.0;
/// The name and the stroke of each line.
const LINES: [(&str, &str); 3] = [
    ("dual-path", r##"stroke="#0b62a4" stroke-width="2""##),
    ("ideal: the sum of all paths", r##"stroke="#222" stroke-dasharray="4 3""##),
    ("branch-free C", r##"stroke="#d55e00" stroke-width="2" stroke-dasharray="9 2""##),
];

/// Each line has the slowdown at depth 1 and on.
#[derive(Default)]
pub struct Panel {
    pub title: &'static str,
    pub hardened: Vec<f64>,
    pub ideal: Vec<f64>,
    pub branch_free: Vec<f64>,
}

impl Panel {
    fn lines(&self) -> [&[f64]; 3] {
        [&self.hardened, &self.ideal, &self.branch_free]
    }
}

fn label(x: f64, y: f64, anchor: &str, text: impl std::fmt::Display) -> String {
    format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}">{text}</text>"#)
}

pub fn draw(panels: &[Panel]) -> String {
    let most = panels.iter().flat_map(Panel::lines).flatten().fold(2.0, |most: f64, &it| most.max(it));
    let octaves = most.log2().ceil();
    let y = |slowdown: f64| TOP + HEIGHT * (1.0 - slowdown.log2() / octaves);
    let (width, height) = (LEFT + WIDTH * panels.len() as f64, TOP + HEIGHT + 40.0);
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="12">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        label(4.0, 18.0, "start", "Cycles, over the original's"),
        label(width / 2.0, height - 6.0, "middle", "Nesting depth"),
    ];
    for (index, (name, stroke)) in LINES.iter().enumerate() {
        let x = 280.0 + 230.0 * index as f64;
        parts.extend([format!(r#"<path d="M{x} 14h28" {stroke}/>"#), label(x + 34.0, 18.0, "start", name)]);
    }
    let marks = || (0..=octaves as i32).map(|octave| 2f64.powi(octave));
    parts.extend(marks().map(|mark| label(LEFT - 4.0, y(mark) + 4.0, "end", format!("{mark}×"))));
    for (index, panel) in panels.iter().enumerate() {
        let x = |depth: usize| LEFT + WIDTH * index as f64 + 18.0 * (depth - 1) as f64;
        parts.push(label((x(1) + x(10)) / 2.0, TOP - 10.0, "middle", panel.title));
        parts.extend(
            marks().map(|mark| format!(r##"<path d="M{} {:.0}H{}" stroke="#ddd"/>"##, x(1), y(mark), x(10))),
        );
        parts.extend([1, 4, 7, 10].map(|depth| label(x(depth), TOP + HEIGHT + 16.0, "middle", depth)));
        for (line, (_, stroke)) in panel.lines().iter().zip(LINES).filter(|(line, _)| !line.is_empty()) {
            let points: Vec<_> =
                line.iter().zip(1..).map(|(&it, depth)| format!("{},{:.1}", x(depth), y(it))).collect();
            parts.push(format!(r#"<polyline points="{}" fill="none" {stroke}/>"#, points.join(" ")));
        }
    }
    parts.join("\n") + "\n</svg>\n"
}
