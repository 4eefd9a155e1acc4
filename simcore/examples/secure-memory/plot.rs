//! Draws a table as an SVG file: its rows along the x axis, and a series for each column.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::Table;

const SIZE: (u32, u32) = (760, 380);
const FONT: (&str, u32) = ("sans-serif", 15);
/// Okabe and Ito's, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(213, 94, 0),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
];
/// The share of a row's width that its bars take.
const BARS_WIDTH: f64 = 0.8;
/// Leaves room for the legend.
const HEADROOM: f64 = 1.45;

#[derive(Clone, Copy)]
pub enum Style {
    Bars,
    Lines,
}

pub fn draw(table: &Table, style: Style, path: &Path) -> Result<()> {
    let area = SVGBackend::new(path, SIZE).into_drawing_area();
    area.fill(&WHITE)?;
    let values = || table.rows.iter().flat_map(|row| row.1.iter().copied());
    let heights = values().fold(0.0, f64::min)..values().fold(1.0, f64::max) * HEADROOM;
    let mut chart = ChartBuilder::on(&area)
        .caption(table.title, ("sans-serif", 20))
        .margin(10)
        .x_label_area_size(45)
        .y_label_area_size(55)
        .build_cartesian_2d(-0.5..table.rows.len() as f64 - 0.5, heights)?;
    let name_of_row = |x: &f64| match table.rows.get(x.round() as usize) {
        Some(row) if (x - x.round()).abs() < 0.01 => row.0.clone(),
        _ => String::new(),
    };
    (chart.configure_mesh().disable_x_mesh().max_light_lines(0).label_style(FONT))
        .x_labels(table.rows.len() + 1)
        .x_label_formatter(&name_of_row)
        .y_label_formatter(&|y| format!("{y:.0}%"))
        .x_desc(table.rows_are)
        .draw()?;
    let width = BARS_WIDTH / table.columns.len() as f64;
    for (column, (name, colour)) in table.columns.iter().zip(COLOURS.into_iter().cycle()).enumerate() {
        let points = table.rows.iter().enumerate().map(|(x, row)| (x as f64, row.1[column]));
        let bar = |(x, y): (f64, f64)| {
            let left = x - BARS_WIDTH / 2.0 + column as f64 * width;
            Rectangle::new([(left, 0.0), (left + width, y)], colour.filled())
        };
        let series = match style {
            Style::Bars => chart.draw_series(points.map(bar))?,
            Style::Lines => {
                chart.draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3))?
            }
        };
        series
            .label(name)
            .legend(move |(x, y)| Rectangle::new([(x, y - 5), (x + 14, y + 5)], colour.filled()));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperRight).label_font(FONT).background_style(WHITE).draw()?;
    Ok(area.present()?)
}
